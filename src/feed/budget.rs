//! How much one sink may hold in memory, over all its shards.
//!
//! Each sink has its own budget. A sink that is down keeps its batches in memory, and must not leave
//! the others with none.
//!
//! Nor may a few shards leave the sink's other shards with none, as when they are stuck on one node
//! of a cluster. So each shard also has a small reserve of its own, which it uses when it has waited
//! too long for the budget.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::large_rows::{LargeRows, LargeShare};

/// Divided evenly among the sinks, within the two bounds below.
const ALL_SINKS: usize = 16 << 20;
const MIN_PER_SINK: usize = 2 << 20;
const MAX_PER_SINK: usize = 5 << 20;
/// How many full batches fit in a budget. Fewer and larger batches cost less for each message.
const BATCHES: usize = 5;
/// The bounds of a shard's reserve. Within them, the reserves add up to another budget.
const MIN_RESERVE: usize = 16 << 10;
const MAX_RESERVE: usize = 128 << 10;
/// Longer than a shard waits while a healthy sink drains a backlog, where small reads would be slower.
const RESERVE_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Budget {
    /// The usual size of a read.
    pub(crate) batch_bytes: usize,
    total: usize,
    polled: Arc<Semaphore>,
    pub(crate) large: Arc<LargeShare>,
    /// Rows from the WAL are counted separately. During a handover they wait in a queue for a poll
    /// to finish, and that poll could never start if they had taken its memory.
    streamed: Arc<Semaphore>,
}

/// The memory that only one shard may use.
pub(super) struct Reserve {
    bytes: usize,
    free: Arc<Semaphore>,
}

impl Budget {
    pub(crate) fn new(large_rows: &Arc<LargeRows>) -> Self {
        let total = (ALL_SINKS / large_rows.sinks()).clamp(MIN_PER_SINK, MAX_PER_SINK);
        let semaphore = || Arc::new(Semaphore::new(total));
        Self {
            batch_bytes: total / BATCHES,
            total,
            polled: semaphore(),
            large: Arc::new(large_rows.share()),
            streamed: semaphore(),
        }
    }

    pub(super) fn reserve_for_one_of(&self, shards: usize) -> Reserve {
        let bytes = (self.total / shards).clamp(MIN_RESERVE, MAX_RESERVE);
        Reserve { bytes, free: Arc::new(Semaphore::new(bytes)) }
    }

    /// Memory for a usual read. It has a permit for each byte that may be read.
    pub(super) async fn for_batch(&self, reserve: &Reserve) -> Result<OwnedSemaphorePermit> {
        let own = async {
            tokio::time::sleep(RESERVE_AFTER).await;
            reserve.free.clone().acquire_many_owned(reserve.bytes as u32).await
        };
        tokio::select! {
            biased;
            shared = self.polled.clone().acquire_many_owned(self.batch_bytes as u32) => Ok(shared?),
            own = own => Ok(own?),
        }
    }

    /// Whether a row of this many `bytes` needs [`large`](Self::large) memory. If a row of more than
    /// half the budget queued for the budget, every other read would have to wait behind it.
    pub(crate) fn is_large(&self, bytes: usize) -> bool {
        bytes > self.total / 2
    }

    /// Memory for a row that did not fit in the last read, but is not large.
    pub(super) async fn for_row(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        Ok(self.polled.clone().acquire_many_owned(bytes as u32).await?)
    }

    pub(super) fn try_queue(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.streamed.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_shard_can_read_while_others_hold_the_whole_budget() {
        let budget = Budget::new(&LargeRows::for_sinks(1));
        let (stuck, healthy) = (budget.reserve_for_one_of(8), budget.reserve_for_one_of(8));
        let mut held = Vec::new();
        for _ in 0..BATCHES {
            held.push(budget.for_batch(&stuck).await.unwrap());
        }
        assert!(held.iter().all(|memory| memory.num_permits() == budget.batch_bytes));
        let own = timeout(2 * RESERVE_AFTER, budget.for_batch(&healthy)).await.unwrap().unwrap();
        assert_eq!(own.num_permits(), MAX_RESERVE);
        assert!(timeout(2 * RESERVE_AFTER, budget.for_batch(&healthy)).await.is_err());
    }
}
