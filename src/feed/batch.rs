//! What a feed gives to delivery.

use anyhow::Result;
use async_trait::async_trait;
use pgcourier_sinks::Message;
use tokio::sync::OwnedSemaphorePermit;

use super::large_rows::LargePermit;
use crate::cursor::{FeedMode, Seq};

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

/// One shard's batches, from some cursor on.
#[async_trait]
pub(crate) trait Batches: Send {
    /// Waits for the next batch. It has no messages if it only reports that gaps were closed, that
    /// the mode has changed, or that a backlog has ended or a large row follows.
    async fn next(&mut self) -> Result<Batch>;
}
