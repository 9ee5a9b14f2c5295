//! How much one sink may hold in memory, over all its shards.
//!
//! Each sink has its own budget, so one that is down and keeps its batches starves no other.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Shared out evenly among the sinks, within the bounds below.
const ALL_SINKS: usize = 16 << 20;
const LEAST_PER_SINK: usize = 2 << 20;
const MOST_PER_SINK: usize = 5 << 20;
/// So many shards can be read or in flight at once. Fewer and larger batches cost less.
const BATCHES: usize = 5;

#[derive(Clone)]
pub(crate) struct Budget {
    /// The usual size of a read.
    pub(crate) batch_bytes: usize,
    total: usize,
    polled: Arc<Semaphore>,
    /// Rows from the WAL count apart: a queue may have to wait for a poll, which needs memory too.
    streamed: Arc<Semaphore>,
}

impl Budget {
    pub(crate) fn for_one_of(sinks: usize) -> Self {
        let total = (ALL_SINKS / sinks).clamp(LEAST_PER_SINK, MOST_PER_SINK);
        let semaphore = || Arc::new(Semaphore::new(total));
        Self { batch_bytes: total / BATCHES, total, polled: semaphore(), streamed: semaphore() }
    }

    /// A row larger than the budget takes just over half, so one such is in memory at a time and
    /// small batches still flow.
    pub(super) async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        Ok(self.polled.clone().acquire_many_owned(bytes.min(self.total / 2 + 1) as u32).await?)
    }

    pub(super) fn try_queue(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.streamed.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}
