//! Acting on dead letters that a command or a timer has made due.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;

use super::{Delivery, Goal, RELEASE_TURNS};
use crate::config::OnReject;
use crate::leadership::Parked;

/// How long a shard's own messages wait while other shards have their turn at the letters.
const TURN_PATIENCE: Duration = Duration::from_millis(50);

impl Delivery<'_> {
    /// Handles one batch of due letters, between two batches of the stream.
    pub(crate) async fn release(&mut self) -> Result<()> {
        let post = self.post;
        let (letters, rows) = (post.letters(), post.sources.settings.batch_size);
        // Without a turn, the next heartbeat brings us here again.
        let take_turn =
            |turns| tokio::time::timeout(TURN_PATIENCE, post.sink.releasing.acquire_many(turns));
        let Ok(mut _turn) = take_turn(1).await else { return Ok(()) };
        // A letter that the stored cursor does not cover would be read and parked again.
        self.term.flush().await?;
        let mut discarded = letters.discarded(rows).await?;
        discarded.retain(|seq| self.cursor.covers(*seq));
        if !discarded.is_empty() {
            self.term.settle(&discarded, &[], false).await?;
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
        due.retain(|(message, _)| self.cursor.covers(message.seq));
        if !due.is_empty() || !discarded.is_empty() {
            post.lock.letters_due.notify_one();
        }
        let holding: HashSet<_> =
            due.iter().filter(|(_, holds)| *holds).map(|(message, _)| message.seq).collect();
        let mut messages: Vec<_> = due.into_iter().map(|(message, _)| message).collect();
        messages.iter_mut().for_each(|message| self.address(message));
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
            self.term.settle(&gone, &failed, copied).await?;
        }
        self.has_letters = letters.any().await?;
        Ok(())
    }
}
