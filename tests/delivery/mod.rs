//! The delivery guarantees, under concurrent writers, crashes and operators' commands.

mod dead_letters;
mod end_to_end;
mod failover;
mod feed;
mod identity;
mod isolation;
mod leadership;
mod models;
mod panics;
mod replay;
mod reshard;
mod restore;
mod standing_by;
mod wal;
