//! Who delivers which shard of which sink.
//!
//! The database is the authority. A session advisory lock for each sink and shard says who leads,
//! and one connection holds all of a process's locks. A shard goes through three states:
//!
//! - **Free.** A relay with less than its even share takes the lock at its next heartbeat.
//! - **Led.** The leader begins a [`Term`], which loads the cursor. Checkpoints and dead letters are
//!   written on the lock connection and name the term; with an old term they change nothing.
//! - **Draining.** A relay that is stopping, or has more than its share, finishes the batch in
//!   flight, checkpoints and unlocks.
//!
//! A killed leader's socket closes, which frees its locks at once. A frozen or cut-off one sends no
//! heartbeat, and the server ends its session after the lease; by its own clock it stops sending
//! before that. Either way the next leader repeats only what was not checkpointed.

mod election;
mod locks;
mod term;

pub(crate) use election::{Job, Shards, elect};
pub(crate) use locks::{Lock, Locks};
pub(crate) use term::{Parked, Term};
