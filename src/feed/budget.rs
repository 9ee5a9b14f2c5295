//! How much one sink may hold in memory, over all its shards.
//!
//! Each sink has its own budget. A sink that is down keeps its batches in memory, and must not leave
//! the others with none.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Divided evenly among the sinks, within the two bounds below.
const ALL_SINKS: usize = 16 << 20;
const MIN_PER_SINK: usize = 2 << 20;
const MAX_PER_SINK: usize = 5 << 20;
/// How many full batches fit in a budget. Fewer and larger batches cost less for each message.
const BATCHES: usize = 5;

#[derive(Clone)]
pub(crate) struct Budget {
    /// The usual size of a read.
    pub(crate) batch_bytes: usize,
    total: usize,
    polled: Arc<Semaphore>,
    /// Rows from the WAL are counted separately. During a handover they wait in a queue for a poll
    /// to finish, and that poll could never start if they had taken its memory.
    streamed: Arc<Semaphore>,
}

impl Budget {
    pub(crate) fn for_one_of(sinks: usize) -> Self {
        let total = (ALL_SINKS / sinks).clamp(MIN_PER_SINK, MAX_PER_SINK);
        let semaphore = || Arc::new(Semaphore::new(total));
        Self { batch_bytes: total / BATCHES, total, polled: semaphore(), streamed: semaphore() }
    }

    /// A row that is larger than the budget counts as just over half of it. So only one such row is
    /// in memory at a time, and small batches still flow beside it.
    pub(super) async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        Ok(self.polled.clone().acquire_many_owned(bytes.min(self.total / 2 + 1) as u32).await?)
    }

    pub(super) fn try_queue(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.streamed.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}
