//! Deciding which relay delivers which shard of which sink.
//!
//! The database is the authority. Each sink and shard has a session advisory lock, whose holder is
//! its leader, and one connection holds all of a process's locks. A shard is in one of three states:
//!
//! - **Free.** A relay that has less than its even share takes the lock at its next heartbeat.
//! - **Led.** The leader begins a *term*, which raises a number in the shard's cursor and loads that
//!   cursor. Checkpoints and changes to dead letters name their term. If that is not the current
//!   term, they change nothing.
//! - **Draining.** A relay that is stopping, or has more than its share, finishes the batch in
//!   flight, writes its checkpoint and unlocks.
//!
//! If a leader is killed, its socket closes, which frees its locks at once. If it is frozen or cut
//! off, it sends no heartbeat, and the server ends its session when the lease runs out. By its own
//! clock it has stopped sending a little before that. Either way, the next leader repeats only the
//! messages that were not checkpointed.
//!
//! The shards are divided among a sink's *members*, which hold its member lock in shared mode. A relay
//! that cannot deliver to the sink gives up that lock and *stands by*, unless no other can deliver
//! either. [`health`] gathers the evidence, and [`standing`] decides.
//!
//! One slow statement on the lock connection would cost every sink its lease. So dead letters, of
//! which there can be any number and size, are read and written only through the pool.

mod election;
mod health;
mod locks;
mod membership;
mod redeliveries;
mod standing;

pub(crate) use election::{Job, elect};
pub(crate) use locks::{Lock, Locks, Signals, Trouble};
