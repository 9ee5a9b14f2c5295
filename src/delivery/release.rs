//! Acting on dead letters that a command or a timer has made due.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use pgcourier_sinks::Message;

use super::{Delivery, Goal, RELEASE_TURNS};
use crate::config::OnReject;
use crate::cursor::Cursor;
use crate::leadership::Parked;

/// How long a shard's own messages wait while other shards have their turn at the letters.
const TURN_TIMEOUT: Duration = Duration::from_millis(50);

impl Delivery<'_> {
    /// Handles one batch of due letters, between two batches of the stream.
    pub(crate) async fn release(&mut self) -> Result<()> {
        let post = self.post;
        let (letters, rows) = (post.letters(), post.feeds.settings.batch_size);
        // Without a turn, the next heartbeat brings us here again.
        let take_turn =
            |turns| tokio::time::timeout(TURN_TIMEOUT, post.sink.releasing.acquire_many(turns));
        let Ok(mut _turn) = take_turn(1).await else { return Ok(()) };
        // A letter that the stored cursor does not cover would be read and parked again.
        self.term.flush().await?;
        let mut discarded = letters.discarded(rows).await?;
        discarded.retain(|seq| self.cursor.covers(*seq));
        if !discarded.is_empty() {
            self.term.record_releases(&discarded, &[], false).await?;
            tracing::warn!(
                sink = letters.sink,
                shard = letters.shard,
                count = discarded.len(),
                "discarded dead letters"
            );
        }
        let mut due = letters.due(rows, post.sink.budget.batch_bytes, false).await?;
        if due.is_empty() && letters.any_due().await? {
            drop(_turn);
            let Ok(all) = take_turn(RELEASE_TURNS).await else { return Ok(()) };
            (_turn, due) = (all, letters.due(rows, post.sink.budget.batch_bytes, true).await?);
        }
        keep_releasable(&mut due, &self.cursor);
        if !due.is_empty() || !discarded.is_empty() {
            post.lock.redelivery_due.notify_one();
        }
        let holding: HashSet<_> =
            due.iter().filter(|(_, holds)| *holds).map(|(message, _)| message.seq).collect();
        let mut messages: Vec<_> = due.into_iter().map(|(message, _)| message).collect();
        messages.iter_mut().for_each(|message| self.decorate(message));
        while !messages.is_empty() {
            let round = self.offer(&mut messages, Goal::Release).await?;
            let (mut failed, mut held) = (Vec::new(), HashMap::new());
            for (message, rejection) in round.rejected {
                let holds =
                    holding.contains(&message.seq) && post.sink.config.on_reject != OnReject::Skip;
                if !holds || *held.entry(message.channel).or_insert(message.seq) == message.seq {
                    failed.push(Parked { seq: message.seq, holds, rejection: Some(rejection) });
                }
            }
            // A once-only sink has yet to store what came before the rejected one.
            messages.retain(|message| {
                held.get(&message.channel).is_none_or(|first| message.seq < *first)
            });
            let gone: Vec<_> = round.delivered.iter().map(|message| message.seq).collect();
            let copied = !gone.is_empty() && self.term.copied_since.is_some();
            self.term.record_releases(&gone, &failed, copied).await?;
        }
        self.has_letters = letters.any().await?;
        Ok(())
    }
}

/// A letter that the cursor does not cover, as during a replay, has to wait until it does. If it
/// holds its channel, so do those behind it.
fn keep_releasable(due: &mut Vec<(Message, bool)>, cursor: &Cursor) {
    let mut waiting = HashSet::new();
    due.retain(|(message, holds)| {
        let covered = cursor.covers(message.seq);
        if *holds && !covered {
            waiting.insert(message.channel.clone());
        }
        covered && !(*holds && waiting.contains(&message.channel))
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_held_letter_passes_one_that_a_replay_has_yet_to_reach() {
        let letter = |(seq, channel, holds): (i64, &str, bool)| {
            let mut message = Message::default();
            (message.seq, message.channel) = (seq, channel.into());
            (message, holds)
        };
        let letters =
            [(2, "a", true), (5, "a", true), (6, "b", false), (20, "a", true), (21, "b", true)];
        let mut due = Vec::from(letters.map(letter));
        keep_releasable(&mut due, &Cursor::new(30, None, [(4, 10)]));
        assert_eq!(Vec::from_iter(due.iter().map(|(message, _)| message.seq)), [2, 21]);
    }
}
