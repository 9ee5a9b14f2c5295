//! Calling the sink until something is settled.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use pgcourier_sinks::{Claim, Commit, Failure, Message, Report, Sink};

use super::round::SendResult;
use super::{Delivery, Goal, ShardContext, once};
use crate::cursor::Cursor;
use crate::leadership::Term;
use crate::registry::Destination;

pub(super) enum Writer {
    AtLeastOnce(Arc<dyn Sink>),
    Once(Box<dyn Claim>),
}

impl Writer {
    pub(super) async fn open(post: &ShardContext) -> Result<(Term, Cursor, Self)> {
        match &post.sink.config.destination {
            Destination::AtLeastOnce(sink) => {
                let (term, cursor) = Term::begin(&post.lock, 0, false).await?;
                Ok((term, cursor, Self::AtLeastOnce(sink.clone())))
            }
            Destination::Once(sink) => {
                let (term, cursor, claim) = once::claim(post, &**sink).await?;
                Ok((term, cursor, Self::Once(claim)))
            }
        }
    }
}

impl Delivery<'_> {
    /// Offers `messages` until some are delivered or rejected, and takes those out.
    ///
    /// A once-only sink that fails is not asked again: the error ends the term, and the next one
    /// learns from the broker what was stored.
    pub(super) async fn offer(
        &mut self,
        messages: &mut Vec<Message>,
        goal: Goal,
    ) -> Result<SendResult> {
        loop {
            self.term.require_lease()?;
            let (round, trouble) = self.call(messages, goal).await?;
            if !round.is_empty() || messages.is_empty() {
                if trouble.is_none() && round.rejected.is_empty() {
                    self.working();
                }
                self.count(round.delivered.len());
                self.observe(&round.delivered);
                return Ok(round);
            }
            let cause = trouble.unwrap_or_else(|| "the sink settled no message".into());
            self.post.lock.report(Some(&cause));
            self.post.sink.meters.retries.inc();
            let pause = tokio::time::sleep(self.retry.failed(&cause));
            ensure!(self.post.drain.run_until_cancelled(pause).await.is_some(), cause);
        }
    }

    async fn call(
        &mut self,
        messages: &mut Vec<Message>,
        goal: Goal,
    ) -> Result<(SendResult, Option<String>)> {
        self.note_at_stake(messages);
        match &mut self.outlet {
            Writer::AtLeastOnce(_) if messages.is_empty() => Ok((SendResult::default(), None)),
            Writer::AtLeastOnce(sink) => {
                let mut report = Report::new(messages.len());
                let trouble = match sink.send(messages, &mut report).await {
                    Ok(()) => None,
                    Err(closed @ Failure::Closed(_)) => bail!(closed),
                    Err(failure) => Some(failure.to_string()),
                };
                Ok((SendResult::in_order(messages, report.into_outcomes()), trouble))
            }
            Writer::Once(claim) => {
                let position = once::position(&self.term, &self.cursor, messages, goal)?;
                let round = match claim.commit(messages, &position).await? {
                    Commit::Stored => {
                        let staged = self.take_staged();
                        self.count(staged);
                        SendResult::all(messages)
                    }
                    Commit::Rejected(rejections) => SendResult::refused(messages, rejections),
                };
                Ok((round, None))
            }
        }
    }

    fn count(&self, delivered: usize) {
        self.post.sink.meters.delivered.inc_by(delivered as u64);
        self.term.count_delivered(delivered);
    }

    /// Records the delay of each, and its span.
    pub(super) fn observe(&self, delivered: &[Message]) {
        let (sink, now) = (&self.post.sink, jiff::Timestamp::now());
        for message in delivered.iter().filter(|message| message.generation == 0) {
            sink.meters.delay.observe(now.duration_since(message.time).as_secs_f64().max(0.0));
            sink.telemetry
                .iter()
                .for_each(|telemetry| telemetry.delivered(&sink.config.name, message));
        }
    }

    /// Called when the shard has been idle for a while.
    pub(crate) async fn verify(&mut self) -> Result<()> {
        if let Writer::Once(claim) = &mut self.outlet {
            claim.verify().await?;
        }
        self.working();
        Ok(())
    }

    fn working(&mut self) {
        self.retry.worked();
        self.post.lock.report(None);
    }
}
