//! The hold stage, and what becomes of rejected messages.
//!
//! A channel is *held* while it has a dead letter with `holds` set. Its later messages are then
//! parked behind that one rather than sent, so the cursor can move on and other channels are not
//! delayed. Holds are looked up in the database just before sending and are never cached, so any
//! number of channels can be held at no cost in memory.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use pgcourier_sinks::{Message, Rejection};

use super::context::{SUPERSEDED, ShardContext};
use crate::config::OnReject;
use crate::cursor::{SHARD_MAP_SHIFT, Seq};
use crate::store::cursors::{DeadLetterCounts, Term};
use crate::store::dead_letters::DeadLetter;

/// A shard's dead letters, during one term.
pub(super) struct DeadLetters<'a> {
    shard: &'a ShardContext,
    term: Term,
    counts: DeadLetterCounts,
    /// Whether there may be any. While there are none, a batch costs no lookup.
    any: bool,
    /// The shard-map version of the latest batch.
    shard_map_version: Seq,
    /// The message that last stopped the shard under `on_reject = "stop"`. It outlives the term.
    stopped_by: &'a mut Option<Seq>,
}

/// An erasure may have removed something that the sink needs, such as a header. Such a message can never be
/// delivered, so it must not hold its channel.
pub(super) fn may_hold(message: &Message, rejection: &Rejection) -> bool {
    !message.erased || rejection.is_transient()
}

impl<'a> DeadLetters<'a> {
    pub(super) async fn load(
        shard: &'a ShardContext,
        term: Term,
        counts: DeadLetterCounts,
        stopped_by: &'a mut Option<Seq>,
    ) -> Result<Self> {
        let any = shard.dead_letters.any().await?;
        Ok(Self { shard, term, counts, any, shard_map_version: 0, stopped_by })
    }

    pub(super) fn any(&self) -> bool {
        self.any
    }

    pub(super) fn counts(&self) -> DeadLetterCounts {
        self.counts
    }

    pub(super) fn stopped_by(&self) -> Option<Seq> {
        *self.stopped_by
    }

    pub(super) async fn refresh(&mut self) -> Result<()> {
        self.any = self.shard.dead_letters.any().await?;
        Ok(())
    }

    /// Takes out of `messages` those that are dead letters already, and parks those that must wait
    /// behind one.
    pub(super) async fn hold(&mut self, messages: &mut Vec<Message>) -> Result<()> {
        let Some(version) = messages.iter().map(|message| message.seq >> SHARD_MAP_SHIFT).max()
        else {
            return Ok(());
        };
        // A channel that a reshard has moved here may be held in its old shard. The feed gives us
        // rows of the new version only after that shard's leader has parked all that it ever will.
        if std::mem::replace(&mut self.shard_map_version, version) != version {
            self.refresh().await?;
        }
        if !self.any {
            return Ok(());
        }
        // A leader may have parked them, and then died before its checkpoint.
        let parked = self.shard.dead_letters.parked(messages).await?;
        messages.retain(|message| !parked.contains(&message.seq));
        let held = self.shard.dead_letters.holds(messages).await?;
        self.park(Vec::new(), &held, messages).await
    }

    /// Handles `rejected` according to `on_reject`. `rest` are the other unsent messages of their batch.
    /// Those that must now wait behind a dead letter are taken out of it and parked.
    pub(super) async fn reject(
        &mut self,
        rejected: Vec<(Message, Rejection)>,
        rest: &mut Vec<Message>,
    ) -> Result<()> {
        let policy = self.shard.sink.config.on_reject;
        let (mut parked, mut held) = (Vec::new(), HashMap::new());
        for (message, rejection) in rejected {
            let Message { shard, seq, id, channel, .. } = &message;
            let reason = &rejection.reason;
            if policy == OnReject::Stop {
                // The error ends the term, which frees the batch's memory until the next attempt.
                *self.stopped_by = Some(*seq);
                bail!(
                    "shard {shard} is stopped by message {id} on channel {channel:?}: {reason}; fix the cause, or \
                     set on_reject to \"hold\" or \"skip\""
                );
            }
            let holds = policy == OnReject::Hold && may_hold(&message, &rejection);
            // Only a held channel's first message shows as rejected. The others just wait.
            let is_first = !held.contains_key(channel);
            if is_first && holds {
                held.insert(channel.clone(), *seq);
            }
            parked.push(DeadLetter {
                message,
                holds: holds || !is_first,
                rejection: is_first.then_some(rejection),
            });
        }
        self.park(parked, &held, rest).await
    }

    /// Stores `parked`, together with those of `messages` that are behind a hold, which it takes out.
    async fn park(
        &mut self,
        mut parked: Vec<DeadLetter>,
        held: &HashMap<String, Seq>,
        messages: &mut Vec<Message>,
    ) -> Result<()> {
        // A batch can also have messages from before a channel's first dead letter, as after a crash
        // or in a replay. Those do not wait.
        let waits = |message: &mut Message| {
            held.get(&message.channel).is_some_and(|first| message.seq >= *first)
        };
        let mut waiting = Vec::from_iter(messages.extract_if(.., waits));
        // The filter runs after this stage. What it would omit should not pile up behind a dead letter.
        if let Some(programs) =
            self.shard.sink.config.programs.as_ref().filter(|_| parked.is_empty())
        {
            programs.drop_unselected(&mut waiting).await?;
        }
        parked.extend(waiting.into_iter().map(|message| DeadLetter {
            message,
            holds: true,
            rejection: None,
        }));
        if !parked.is_empty() {
            let parkings = self.shard.dead_letters.park(self.term.number, &parked).await?;
            self.counts.parkings = parkings.context(SUPERSEDED)?;
            self.shard.sink.meters.parked.inc_by(parked.len() as u64);
            self.any = true;
            let rejected = parked
                .iter()
                .filter_map(|one| Some((&one.message, &*one.rejection.as_ref()?.reason)));
            self.shard.sink.dead_letter_log.parked(&Vec::from_iter(rejected));
        }
        Ok(())
    }

    /// Deletes the dead letters that the sink now has, and records the new errors of those that `failed`.
    pub(super) async fn record_redelivery(
        &mut self,
        delivered: &[Seq],
        failed: &[DeadLetter],
    ) -> Result<()> {
        let committed = !delivered.is_empty() && self.term.copied_since.is_some();
        self.settle(delivered, committed, failed).await
    }

    /// Deletes the dead letters that the sink's filter has `omitted`, and records the new errors of those that
    /// a step has rejected.
    pub(super) async fn record_unsent(
        &mut self,
        omitted: &[Seq],
        failed: &[DeadLetter],
    ) -> Result<()> {
        self.settle(omitted, false, failed).await
    }

    /// Deletes dead letters that an operator has discarded.
    pub(super) async fn discard(&mut self, discarded: &[Seq]) -> Result<()> {
        self.settle(discarded, false, &[]).await?;
        self.shard.sink.dead_letter_log.discarded(discarded.len());
        Ok(())
    }

    async fn settle(&mut self, gone: &[Seq], committed: bool, failed: &[DeadLetter]) -> Result<()> {
        let releases =
            self.shard.dead_letters.settle(self.term.number, gone, committed, failed).await?;
        self.counts.releases = releases.context(SUPERSEDED)?;
        Ok(())
    }
}
