//! The delivery guarantees, under concurrent writers, crashes and operators' commands.

mod dead_letters;
mod end_to_end;
pub mod erasure;
mod failover;
mod feed;
mod identity;
mod isolation;
mod leadership;
mod models;
mod panics;
mod programs;
mod rename;
mod replay;
mod reshard;
mod restore;
mod standing_by;
mod visibility;
mod wal;
