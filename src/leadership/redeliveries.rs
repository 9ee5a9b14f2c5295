//! Waking the leaders whose dead letters are due.
//!
//! The heartbeat does not look for them itself. Each retry leaves a dead entry in the index, and
//! while a long transaction keeps those from being vacuumed, one lookup can take longer than the
//! lease.

use std::sync::Arc;

use tokio::sync::watch;

use super::locks::{Lock, Locks};
use crate::store::dead_letters::are_due;

/// Looks, on one pooled connection, each time that a heartbeat sends the shards which have ever
/// parked a message.
pub(super) async fn wake_leaders(locks: Arc<Locks>, mut shards: watch::Receiver<Vec<Arc<Lock>>>) {
    while shards.changed().await.is_ok() {
        let held = shards.borrow_and_update().clone();
        let Some(pool) = locks.pool.get() else { continue };
        let asked = Vec::from_iter(held.iter().map(|lock| (lock.sink.as_str(), lock.shard)));
        // After an error, each leader looks for itself, and reports the error if it gets one too.
        let due = are_due(pool, &asked).await.unwrap_or_else(|_| vec![true; held.len()]);
        for (lock, _) in held.iter().zip(due).filter(|(_, is_due)| *is_due) {
            lock.signals.redelivery_due.notify_one();
        }
    }
}
