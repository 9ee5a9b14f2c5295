//! The delivery guarantees, under concurrent writers, crashes and operators' commands.

mod dead_letters;
mod end_to_end;
mod failover;
mod feed;
mod leadership;
mod models;
mod panics;
mod replay;
mod reshard;
mod wal;
