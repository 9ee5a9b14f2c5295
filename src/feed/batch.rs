//! What a feed gives to delivery.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use pgcourier_sinks::Message;
use tokio::sync::OwnedSemaphorePermit;

use super::large_rows::LargePermit;
use crate::cursor::{FeedMode, Seq};

/// A batch with more bytes than this is neither added to nor added to another.
const SMALL: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Batch {
    /// In the order in which they are to be delivered.
    pub(crate) messages: Vec<Message>,
    /// Once these messages are delivered, the gaps up to this `seq` are known to stay empty.
    pub(crate) settled: Seq,
    pub(crate) mode: FeedMode,
    /// Whether the read was full, so that another batch follows at once.
    pub(crate) more: bool,
    /// The messages' share of the sink's memory budget.
    pub(crate) memory: Option<OwnedSemaphorePermit>,
    /// Their share of the memory for large rows, if they are too large for that budget.
    pub(crate) large: Option<LargePermit>,
    /// Whether the next batch will need such a share.
    pub(crate) precedes_large_row: bool,
}

impl Batch {
    /// Whether it is a few messages from a feed that has caught up.
    pub(crate) fn can_merge(&self) -> bool {
        !self.more
            && !self.precedes_large_row
            && self.large.is_none()
            && self.memory.as_ref().is_none_or(|memory| memory.num_permits() <= SMALL)
    }

    /// Adds the feed's `next` batch to this one, if both are small and together have at most `limit` messages.
    /// Otherwise returns it.
    pub(crate) fn append(&mut self, mut next: Self, limit: usize) -> Option<Self> {
        let memories = self.memory.as_ref().zip(next.memory.as_ref());
        let fits = self.can_merge()
            && next.can_merge()
            && self.messages.len() + next.messages.len() <= limit
            && memories.is_none_or(|(own, other)| Arc::ptr_eq(own.semaphore(), other.semaphore()))
            // Our `settled` says nothing of the gaps that `next` leaves, so it must not be needed.
            && self.settled <= next.settled;
        if !fits {
            return Some(next);
        }
        self.messages.append(&mut next.messages);
        (self.settled, self.mode) = (next.settled, next.mode);
        match (&mut self.memory, next.memory) {
            (Some(own), Some(other)) => own.merge(other),
            (own, other) => *own = own.take().or(other),
        }
        None
    }
}

/// One shard's batches, from some cursor on.
#[async_trait]
pub(crate) trait Batches: Send {
    /// Waits for the next batch. It has no messages if it only reports that gaps were closed, that
    /// the mode has changed, or that a backlog has ended or a large row follows.
    async fn next(&mut self) -> Result<Batch>;
}
