//! What the pipeline asks of a writer, and what it gets back.

use std::collections::BTreeMap;

use anyhow::Result;
use async_trait::async_trait;
use pgcourier_sinks::{Message, Rejection};
use tokio::time::Instant;

use crate::cursor::Seq;
use crate::delivery::progress::Progress;
use crate::store::cursors::DeadLetterCounts;

/// Sends messages to one sink, during one term.
#[async_trait]
pub(crate) trait Writer: Send + Sync {
    /// Makes one attempt to send `messages`, and takes out those that were sent or rejected. An error
    /// ends the term.
    async fn write(
        &mut self,
        messages: &mut Vec<Message>,
        request: Request<'_>,
    ) -> Result<SendResult>;

    /// If messages have been sent but not committed, the time by which to call `write` again.
    fn commit_deadline(&self) -> Option<Instant> {
        None
    }

    /// Fails if the sink has lost something that it had stored.
    async fn verify(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What a writer needs in order to store the cursor together with the messages.
pub(crate) struct Request<'a> {
    pub(crate) origin: Origin<'a>,
    pub(crate) progress: &'a Progress,
    pub(crate) counts: DeadLetterCounts,
}

/// Where the messages come from.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Stream {
        /// The rows of the batch that will still be pending when these messages have been stored.
        pending: &'a [Seq],
        /// Whether another batch follows at once, and the commit may be left until then.
        may_stage: bool,
    },
    /// The cursor covers these already.
    DeadLetters,
}

/// The outcome of one attempt.
#[derive(Default)]
pub(crate) struct SendResult {
    /// The messages that the sink has acknowledged, or has taken into an open transaction.
    pub(crate) sent: Vec<Message>,
    /// In the order of the batch.
    pub(crate) rejected: Vec<(Message, Rejection)>,
    /// How many messages this attempt made durable, including any that earlier ones had staged.
    pub(crate) stored: usize,
    /// Whether the cursor may now be checkpointed.
    pub(crate) is_durable: bool,
    /// Why the remaining messages were not sent, if the sink said.
    pub(crate) failure: Option<String>,
}

impl SendResult {
    /// The cause to report if the attempt has neither sent nor rejected anything.
    pub(crate) fn why_unsent(&self) -> &str {
        self.failure.as_deref().unwrap_or("the sink neither acknowledged nor rejected any message")
    }
}

/// Takes out of `messages` the ones at these indexes, which may be in any order and may repeat.
pub(crate) fn take_rejected(
    messages: &mut Vec<Message>,
    rejections: Vec<(usize, Rejection)>,
) -> Vec<(Message, Rejection)> {
    if rejections.is_empty() {
        return Vec::new();
    }
    // Reversed, so that the first reason for a message is the one that is kept.
    let mut rejections: BTreeMap<_, _> = rejections.into_iter().rev().collect();
    let mut rejected = Vec::new();
    for (index, message) in std::mem::take(messages).into_iter().enumerate() {
        match rejections.remove(&index) {
            Some(rejection) => rejected.push((message, rejection)),
            None => messages.push(message),
        }
    }
    rejected
}
