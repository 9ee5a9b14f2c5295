//! The filter stage: which of the rows that were read are meant for the sink.

use anyhow::Result;
use pgcourier_sinks::Message;

use super::context::ShardContext;
use crate::config::Pattern;
use crate::cursor::Seq;
use crate::store::replay::Replay;

pub(super) struct Filter<'a> {
    shard: &'a ShardContext,
    replay: Replay,
    replay_channels: Option<Pattern>,
    /// As of the start of the term. A message that is discarded later stays a dead letter until the
    /// cursor covers it, and no row is read again after that within a term.
    highest_discarded: Seq,
}

impl<'a> Filter<'a> {
    pub(super) async fn load(shard: &'a ShardContext, replay: Replay) -> Result<Self> {
        let replay_channels = replay.pattern.as_deref().map(Pattern::new);
        let highest_discarded = shard.store.highest_discarded().await?;
        Ok(Self { shard, replay, replay_channels, highest_discarded })
    }

    /// Drops the messages that the sink or a replay does not select, and those that were discarded.
    pub(super) async fn apply(&self, messages: &mut Vec<Message>) -> Result<()> {
        messages.retain(|message| {
            self.shard.sink.config.route.selects(message)
                && (!self.replay.remaining.contains(message.seq) || self.replay_selects(message))
        });
        if messages.iter().any(|message| message.seq <= self.highest_discarded) {
            let discarded = self.shard.store.discarded_among(messages).await?;
            messages.retain(|message| !discarded.contains(&message.seq));
        }
        Ok(())
    }

    /// Whether the row at `seq` is in the range of the latest replay.
    pub(super) fn is_replayed(&self, seq: Seq) -> bool {
        self.replay.span.contains(seq)
    }

    fn replay_selects(&self, message: &Message) -> bool {
        let Replay { since, until, .. } = &self.replay;
        since.is_none_or(|since| message.time >= since)
            && until.is_none_or(|until| message.time < until)
            && self.replay_channels.as_ref().is_none_or(|pattern| pattern.matches(&message.channel))
    }
}
