//! The writer for an exactly-once sink, which commits messages and the cursor together.
//!
//! A commit is expensive for Kafka. So during a backlog, batches are *staged*: they are sent inside
//! an open transaction, which a later batch commits.
//!
//! ```text
//!              stage               stage, until the deadline
//!   closed ───────────► open ◄───────────┐
//!     ▲  ▲     commit    │ │ └───────────┘
//!     │  └───────────────┘ │ error
//!     └──── next term ◄────┘
//! ```
//!
//! After an error we cannot know whether a commit happened, so the sink is not called again. The
//! error ends the term, and the next term reads the cursor from the broker.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use pgcourier_sinks::{Claim, Commit, Message, Rejection, Stage};
use tokio::time::Instant;

use super::broker_cursor::BrokerCursor;
use super::interface::{Origin, Request, SendResult, Writer, take_rejected};
use crate::cursor::{Seq, SeqSet};
use crate::store::cursors::Term;

/// While a transaction is open, consumers see nothing that follows it in its partitions, even from
/// other shards.
const MAX_OPEN: Duration = Duration::from_millis(500);

pub(super) struct Transactional<'a> {
    claim: Box<dyn Claim>,
    term: Term,
    /// The rows that a replay had yet to pass when the term began.
    replay_remaining: SeqSet,
    open: Option<OpenTransaction>,
    /// Rows up to this `seq` are not staged, because one of them may have aborted a transaction in
    /// an earlier term.
    ///
    /// Say that rows 1 to 100 are staged, and the broker rejects row 150 of the next batch. That
    /// aborts the transaction, and the sink can report only a failure. If the next term staged 1 to
    /// 100 again, the same would happen for ever. Instead it commits each batch up to row 200 by
    /// itself. The rejection of 150 then loses nothing else, so it is reported, and 150 is parked.
    aborted_through: &'a mut Seq,
}

#[derive(Clone, Copy)]
struct OpenTransaction {
    deadline: Instant,
    /// How many messages are staged.
    staged: usize,
    /// The highest `seq` in it. That may be in the first batch, since a row can commit after a higher one.
    highest_added: Seq,
}

impl<'a> Transactional<'a> {
    pub(super) fn new(
        claim: Box<dyn Claim>,
        term: Term,
        replay_remaining: SeqSet,
        aborted_through: &'a mut Seq,
    ) -> Self {
        Self { claim, term, replay_remaining, open: None, aborted_through }
    }

    fn may_stage(&self, messages: &[Message]) -> bool {
        let is_past_aborted_rows = match messages.iter().map(|message| message.seq).min() {
            Some(first) => first > *self.aborted_through,
            // A batch that the filter has emptied may lie below `aborted_through`, so it opens no transaction.
            None => self.open.is_some(),
        };
        is_past_aborted_rows && self.open.is_none_or(|open| Instant::now() < open.deadline)
    }

    /// Returns `None` if the sink declines.
    async fn stage(&mut self, messages: &mut Vec<Message>) -> Result<Option<SendResult>> {
        let deadline = Instant::now() + MAX_OPEN;
        Ok(match self.claim.stage(messages).await? {
            Stage::Staged => {
                let open = self.open.get_or_insert(OpenTransaction {
                    deadline,
                    staged: 0,
                    highest_added: messages.iter().map(|message| message.seq).fold(0, Seq::max),
                });
                open.staged += messages.len();
                Some(SendResult { sent: std::mem::take(messages), ..SendResult::default() })
            }
            // Return the rejections now. A second attempt, by a commit, could fail because of the
            // transaction that this one aborted before it reached these messages, and they would
            // never be parked.
            Stage::Rejected(rejections) => Some(rejected(messages, rejections)),
            Stage::Declined => None,
        })
    }

    async fn commit(
        &mut self,
        messages: &mut Vec<Message>,
        request: Request<'_>,
    ) -> Result<SendResult> {
        let cursor =
            BrokerCursor::after_storing(messages, self.term, &self.replay_remaining, request);
        match self.claim.commit(messages, &serde_json::to_string(&cursor)?).await? {
            Commit::Stored => {
                let mut stored = messages.len();
                if let Some(open) = self.open.take() {
                    stored += open.staged;
                    // Staging works again, so a later replay of those rows may use it too.
                    *self.aborted_through = 0;
                }
                let sent = std::mem::take(messages);
                Ok(SendResult { sent, stored, is_durable: true, ..SendResult::default() })
            }
            Commit::Rejected(rejections) => Ok(rejected(messages, rejections)),
        }
    }
}

fn rejected(messages: &mut Vec<Message>, rejections: Vec<(usize, Rejection)>) -> SendResult {
    SendResult { rejected: take_rejected(messages, rejections), ..SendResult::default() }
}

#[async_trait]
impl Writer for Transactional<'_> {
    async fn write(
        &mut self,
        messages: &mut Vec<Message>,
        request: Request<'_>,
    ) -> Result<SendResult> {
        if let Some(open) = &mut self.open {
            open.highest_added =
                messages.iter().map(|message| message.seq).fold(open.highest_added, Seq::max);
        }
        if matches!(request.origin, Origin::Stream { may_stage: true, .. })
            && self.may_stage(messages)
            && let Some(result) = self.stage(messages).await?
        {
            return Ok(result);
        }
        self.commit(messages, request).await
    }

    fn commit_deadline(&self) -> Option<Instant> {
        self.open.map(|open| open.deadline)
    }

    async fn verify(&mut self) -> Result<()> {
        Ok(self.claim.verify().await?)
    }
}

/// Dropping the claim aborts its transaction.
impl Drop for Transactional<'_> {
    fn drop(&mut self) {
        if let Some(open) = self.open {
            *self.aborted_through = open.highest_added.max(*self.aborted_through);
        }
    }
}
