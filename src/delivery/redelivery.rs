//! Choosing the dead letters to send again, when a command or a timer has made them due.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use pgcourier_sinks::{Message, Rejection};
use tokio::sync::SemaphorePermit;

use super::context::ShardContext;
use super::dead_letters::{DeadLetters, may_hold};
use super::deferred::Deferred;
use super::progress::Progress;
use super::sink_state::REDELIVERY_PERMITS;
use crate::config::{Destination, OnReject};
use crate::cursor::{Cursor, Seq};
use crate::feed::LargePermit;
use crate::store::dead_letters::{DeadLetter, Due};

/// How long a shard waits for a permit, with its new messages waiting too. If it gets none, it tries
/// again at the next heartbeat.
const PERMIT_TIMEOUT: Duration = Duration::from_millis(50);

/// Takes this many of the sink's permits for messages that are read again, if they are free soon.
pub(super) async fn acquire_memory(
    shard: &ShardContext,
    permits: u32,
) -> Option<SemaphorePermit<'_>> {
    let acquired = shard.sink.redelivery_permits.acquire_many(permits);
    tokio::time::timeout(PERMIT_TIMEOUT, acquired).await.ok()?.ok()
}

/// One batch of dead letters that are being sent again.
pub(super) struct Redelivery<'a> {
    /// Those that will go on holding their channel if they are rejected again.
    holding: HashSet<Seq>,
    _permit: SemaphorePermit<'a>,
    _large: Option<LargePermit>,
}

impl<'a> Redelivery<'a> {
    /// Deletes some discarded dead letters, and loads some that are due.
    pub(super) async fn load(
        shard: &'a ShardContext,
        dead_letters: &mut DeadLetters<'_>,
        progress: &Progress,
        deferred: &Deferred<'_>,
    ) -> Result<Option<(Self, Vec<Message>)>> {
        let cursor = &*progress.cursor();
        let (store, rows, bytes) =
            (&shard.dead_letters, shard.batch_size, shard.sink.budget.batch_bytes);
        let Some(mut permit) = acquire_memory(shard, 1).await else { return Ok(None) };
        // A dead letter may be deleted only once the stored cursor covers it. Otherwise, after a
        // crash, the next leader would read it from the stream and send or park it again.
        shard.store.flush().await?;
        let mut discarded = store.discarded(rows).await?;
        discarded.retain(|seq| cursor.covers(*seq));
        if !discarded.is_empty() {
            dead_letters.discard(&discarded).await?;
        }
        let mut due = store.due(rows, bytes, false).await?;
        let mut _large = None;
        if due.is_empty() && store.any_due().await? {
            drop(permit);
            let Some(all) = acquire_memory(shard, REDELIVERY_PERMITS).await else {
                return Ok(None);
            };
            // Its size is not known until it has been read.
            let Some(large) = shard.sink.budget.large.acquire_soon(usize::MAX).await else {
                return Ok(None);
            };
            _large = Some(large);
            (permit, due) = (all, store.due(rows, bytes, true).await?);
        }
        keep_deliverable(&mut due, cursor);
        due.retain(|Due { message, holds, .. }| match holds {
            true => !deferred.blocks(message),
            false => !deferred.is_in_call(&message.channel),
        });
        // Say that offset 1 of a held channel was redelivered to an exactly-once sink, which
        // then lost it. It is now a gap in the cursor, and the dead letter with offset 2 must wait
        // until it has been read again.
        if matches!(shard.sink.config.destination, Destination::Once(_))
            && progress.passed().has_gaps()
            && !due.is_empty()
            && let Some((unread, _)) = shard.store.first_pending(progress.passed()).await?
        {
            due.retain(|due| !due.holds || due.message.seq < unread);
        }
        if !due.is_empty() || !discarded.is_empty() {
            // There may be more, which should not have to wait for a heartbeat.
            shard.store.signals().redelivery_due.notify_one();
        }
        let is_holding = shard.sink.config.on_reject != OnReject::Skip;
        let holding = due.iter().filter(|due| due.holds && is_holding).map(|due| due.message.seq);
        let redelivery = Self { holding: holding.collect(), _permit: permit, _large };
        due.iter_mut().for_each(|due| due.message.is_dead_letter = true);
        Ok(Some((redelivery, due.into_iter().map(|due| due.message).collect())))
    }

    /// Returns those of `rejected` whose new errors are to be recorded, and takes out of `rest` the
    /// messages that stay parked behind them.
    pub(super) fn rejected_again(
        &self,
        rejected: Vec<(Message, Rejection)>,
        rest: &mut Vec<Message>,
    ) -> Vec<DeadLetter> {
        let (mut failed, mut held) = (Vec::new(), HashMap::new());
        for (message, rejection) in rejected {
            let holds = self.holding.contains(&message.seq) && may_hold(&message, &rejection);
            let is_first = !holds
                || *held.entry(message.channel.clone()).or_insert(message.seq) == message.seq;
            // One that is pending stays due, and so is offered again.
            if is_first && !rejection.is_pending() {
                failed.push(DeadLetter { message, holds, rejection: Some(rejection) });
            }
        }
        // A channel's messages from before the rejected one may still be unsent, and do not wait.
        rest.retain(|message| held.get(&message.channel).is_none_or(|first| message.seq < *first));
        failed
    }
}

/// Leaves out the dead letters that must wait for a later batch. If one of those holds its channel,
/// the ones behind it wait too. There are two reasons to wait:
///
/// - The cursor does not cover it, as during a replay.
/// - It has been rejected before, and others of its channel come before it. Say that offsets 1 and 2
///   are sent in one transaction, and Kafka refuses 2. The producer can then be unusable, so the
///   attempt to send 1 alone fails and ends the term. If the next term sent both again, 1 would
///   never be delivered.
fn keep_deliverable(due: &mut Vec<Due>, cursor: &Cursor) {
    let mut is_blocked = HashMap::new();
    due.retain(|Due { message, holds, was_rejected }| {
        let covered = cursor.covers(message.seq);
        if !holds {
            return covered;
        }
        let channel = is_blocked.entry(message.channel.clone());
        !*channel.and_modify(|blocked| *blocked |= *was_rejected || !covered).or_insert(!covered)
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_held_dead_letter_passes_one_that_a_replay_has_yet_to_reach() {
        let entry = |(seq, channel, holds): (i64, &str, bool)| {
            let mut message = Message::default();
            (message.seq, message.channel) = (seq, channel.into());
            Due { message, holds, was_rejected: false }
        };
        let parked =
            [(2, "a", true), (5, "a", true), (6, "b", false), (20, "a", true), (21, "b", true)];
        let mut due = Vec::from(parked.map(entry));
        keep_deliverable(&mut due, &Cursor::new(30, None, [(4, 10)]));
        assert_eq!(Vec::from_iter(due.iter().map(|due| due.message.seq)), [2, 21]);
    }
}
