//! Letting one commit of a once-only sink cover several batches of a backlog.
//!
//! The cursor in memory takes in staged messages, but is not checkpointed until their commit. So
//! until then the leader does nothing but deliver, and after a failure they are read again.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use pgcourier_sinks::{Message, Stage};
use tokio::time::Instant;

use super::Delivery;
use super::outlet::Writer;
use super::round::SendResult;
use crate::cursor::FeedMode;

/// Consumers see nothing that follows an open transaction, even from other shards.
const LONGEST: Duration = Duration::from_millis(500);

/// What the next commit will store besides its own batch.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    due: Instant,
    count: usize,
    mode: FeedMode,
}

impl Delivery<'_> {
    /// When what is staged must be committed, if anything is.
    pub(crate) fn commit_due(&self) -> Option<Instant> {
        self.staged.map(|staged| staged.due)
    }

    pub(crate) async fn commit_staged(&mut self) -> Result<()> {
        match self.staged {
            Some(staged) => self.send_all(Vec::new(), 0, staged.mode).await,
            None => Ok(()),
        }
    }

    /// Call after a commit. Returns how many staged messages it stored.
    pub(super) fn take_staged(&mut self) -> usize {
        self.staged.take().map_or(0, |staged| {
            self.post.at_stake.store(0, Ordering::Relaxed);
            staged.count
        })
    }

    /// Returns whether `messages` are staged. If not, those left in it are still to be sent.
    pub(super) async fn stage(
        &mut self,
        messages: &mut Vec<Message>,
        mode: FeedMode,
    ) -> Result<bool> {
        let Staged { due, count, .. } =
            self.staged.unwrap_or(Staged { due: Instant::now() + LONGEST, count: 0, mode });
        // One of the rows that an earlier term sent may be why it failed, and can only be parked
        // while nothing is staged. A batch that a filter has emptied could lie before that row.
        let is_past_doubt = match messages.iter().map(|message| message.seq).min() {
            Some(first) => first > self.staged_in_vain,
            None => self.staged.is_some(),
        };
        if self.has_letters || due <= Instant::now() || !is_past_doubt {
            return Ok(false);
        }
        self.note_at_stake(messages);
        let Writer::Once(claim) = &mut self.outlet else { return Ok(false) };
        self.term.require_lease()?;
        match claim.stage(messages).await? {
            Stage::Staged => {}
            Stage::Declined => return Ok(false),
            // A second try could fail for the first one's sake, and never tell of these again.
            Stage::Rejected(rejections) => {
                let SendResult { rejected, .. } = SendResult::refused(messages, rejections);
                return self.reject(messages, rejected).await.map(|()| false);
            }
        }
        self.staged = Some(Staged { due, count: count + messages.len(), mode });
        self.observe(messages);
        Ok(true)
    }

    /// Call before sending `messages`: their rejection could cost what is staged.
    pub(super) fn note_at_stake(&self, messages: &[Message]) {
        for message in self.staged.map_or(&[][..], |_| messages) {
            self.post.at_stake.fetch_max(message.seq, Ordering::Relaxed);
        }
    }
}
