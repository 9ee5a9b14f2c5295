//! The copy of the cursor that an exactly-once sink keeps, and when to trust it over the database's.
//!
//! The broker stores its copy in the same commit as the messages, and the database's follows up to
//! 100 ms later. Say that a relay commits rows up to 50 and is killed, with the database still at 40.
//! The next leader must continue from the broker's 50, or ten messages would be stored twice.
//!
//! The copy wins even when it is behind. If the database says 50 and the broker 40, the broker has
//! lost its latest writes, as in a Redis failover, and rows 41 to 50 are sent again.

use anyhow::{Context, Result};
use pgcourier_sinks::{CheckpointKey, Claim, Message, OnceSink};
use serde::{Deserialize, Serialize};

use super::interface::{Origin, Request};
use crate::cursor::{Cursor, FeedMode, Seq, SeqSet};
use crate::delivery::context::{SUPERSEDED, ShardContext};
use crate::delivery::progress::Progress;
use crate::delivery::visibility::query_until_visible;
use crate::store::cursors::{DeadLetterCounts, Term, TermStart};
use crate::store::replay::Replay;

/// Stored in brokers as JSON, so fields may be added but never changed.
#[derive(Serialize, Deserialize)]
pub(super) struct BrokerCursor {
    term: i64,
    generation: i64,
    parkings: i64,
    releases: i64,
    cursor: Cursor,
    /// The dead letters that this commit delivered. The cursor covered them already, so it cannot
    /// show that.
    released: Vec<Seq>,
    /// The gaps that only a replay has opened, and to which its selection applies. Absent if there
    /// has been no replay, and in a copy from the first release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaying: Option<Vec<(Seq, Seq)>>,
}

impl BrokerCursor {
    /// The copy to commit together with `messages`.
    pub(super) fn after_storing(
        messages: &[Message],
        term: Term,
        replay_remaining: &SeqSet,
        request: Request<'_>,
    ) -> Self {
        let Request { origin, progress, counts: DeadLetterCounts { parkings, releases } } = request;
        let (cursor, released) = match origin {
            Origin::Stream { pending, .. } => (progress.preview(pending), Vec::new()),
            Origin::DeadLetters => (
                progress.cursor().into_owned(),
                messages.iter().map(|message| message.seq).collect(),
            ),
        };
        let releases = releases + i64::from(!released.is_empty());
        let replaying = (term.generation > 0)
            .then(|| replay_remaining.within(cursor.gaps()).ranges().collect());
        Self {
            replaying,
            term: term.number,
            generation: term.generation,
            parkings,
            releases,
            cursor,
            released,
        }
    }

    /// After a restore or a failover of the database, the copy may cover rows that now hold other
    /// messages, or count on dead letters that no longer exist. Trusting it would lose those.
    ///
    /// This database began no term from `first_foreign` on. If a copy from such a term is behind, the
    /// broker has lost nothing: a clone of the database wrote it. Trusting it would repeat every
    /// message since the clone was made.
    async fn is_trusted(
        &self,
        shard: &ShardContext,
        own: &TermStart,
        first_foreign: i64,
    ) -> Result<bool> {
        let is_current = own.term.copied_since.is_some_and(|since| self.term >= since);
        if self.generation != own.term.generation
            || self.parkings > own.counts.parkings
            || !is_current
            || (self.term >= first_foreign && self.cursor.highest() < own.cursor.highest())
        {
            return Ok(false);
        }
        let (highest, id) = (self.cursor.highest(), self.cursor.highest_id());
        // Retention may have deleted that row, but then the database's own cursor has its id.
        if (highest, id) == (own.cursor.highest(), own.cursor.highest_id()) {
            return Ok(true);
        }
        let Some(id) = id else { return Ok(false) };
        let from_there = Cursor::new(highest - 1, None, []);
        let is_there = |row: &Option<(Seq, _)>| row.is_some_and(|(seq, _)| seq == highest);
        let row = query_until_visible(|| shard.store.first_pending(&from_there), is_there).await?;
        Ok(row == Some((highest, id)))
    }

    /// Makes this copy the cursor of `start`, and brings the dead letters and the replay into line with it.
    async fn adopt(
        mut self,
        shard: &ShardContext,
        start: &mut TermStart,
        replay: &mut Replay,
    ) -> Result<()> {
        let replaying = self.replaying.take().map_or(replay.span.clone(), SeqSet::from_iter);
        let mut remaining = replay.span.within(replaying.within(self.cursor.gaps()).ranges());
        if self.releases > start.counts.releases {
            // The last leader committed these dead letters, and died before it could delete them.
            let settled = shard.dead_letters.settle(start.term.number, &self.released, true, &[]);
            start.counts.releases = settled.await?.context(SUPERSEDED)?;
        } else if self.releases < start.counts.releases {
            let lost = shard.dead_letters.redelivered_after(self.releases).await?;
            tracing::warn!(
                sink = shard.sink_name(),
                shard = shard.shard,
                count = lost.len(),
                "the broker has lost redelivered dead letters; reading them from the stream again"
            );
            for seq in lost {
                self.cursor.reopen(seq);
                remaining.remove(seq);
            }
        }
        // Store the copy even if its highest row is the same, because it may have fewer gaps. After a
        // reshard, every shard waits until the stored cursors have no gap over an older row, and
        // this shard may have no further batch that would cause a checkpoint.
        let replay_differs = remaining != replay.remaining;
        if replay_differs || self.cursor.highest() >= start.cursor.highest() {
            shard.store.checkpoint(&self.cursor, FeedMode::Polling);
        }
        if replay_differs {
            // The cursor goes first, because a checkpoint cuts `remaining` down to the cursor's gaps.
            shard.store.flush().await?;
            shard.store.rewind_replay(start.term.number, &remaining).await?;
            replay.remaining = remaining;
        }
        start.cursor = self.cursor;
        Ok(())
    }
}

/// Begins a term that is higher than both the database's and the broker's, which shuts out earlier
/// leaders, and chooses the cursor to continue from.
pub(super) async fn claim(
    shard: &ShardContext,
    sink: &dyn OnceSink,
) -> Result<(Box<dyn Claim>, TermStart, Replay)> {
    let name = shard.sink.first_name.lock().clone();
    let key = CheckpointKey::new(shard.installation, name, shard.shard as u16);
    let (mut above, mut first_foreign) = (0, i64::MAX);
    let (mut start, mut claim, stored) = loop {
        let start = shard.store.begin_term(above, true).await?;
        shard.store.require_lease()?;
        let (claim, stored) = sink.claim(&key, start.term.number).await?;
        if stored.term < start.term.number {
            break (start, claim, stored);
        }
        (above, first_foreign) = (stored.term, first_foreign.min(start.term.number));
    };
    // An attempt that failed after its claim has left a term in the broker, but no position.
    if shard.store.note_claim(&key.to_string(), stored.position.is_none()).await? {
        tracing::error!(
            sink = shard.sink_name(),
            shard = key.shard,
            "the broker has lost the relay's cursor, and perhaps messages; see pgcourier status"
        );
    }
    let mut replay = shard.store.replay().await?;
    match stored.position.as_deref().map(serde_json::from_str::<BrokerCursor>) {
        None => {}
        Some(Ok(copy)) if copy.is_trusted(shard, &start, first_foreign).await? => {
            copy.adopt(shard, &mut start, &mut replay).await?
        }
        // A replay has moved the database's cursor on purpose.
        Some(Ok(copy)) if copy.generation < start.term.generation => {}
        Some(_) => {
            tracing::warn!(
                sink = shard.sink_name(),
                shard = key.shard,
                "the broker's cursor does not fit this database; using the database's"
            );
            // Overwrite the untrusted copy first. Say that it counts 6 parkings and the restored database
            // 5, which is why we distrust it. If we parked a message and then died, both would count 6, and
            // the next leader would trust the copy.
            let (progress, counts) = (&Progress::new(start.cursor.clone()), start.counts);
            let origin = Origin::Stream { pending: &[], may_stage: false };
            let request = Request { origin, progress, counts };
            let own = BrokerCursor::after_storing(&[], start.term, &replay.remaining, request);
            shard.store.require_lease()?;
            claim.commit(&[], &serde_json::to_string(&own)?).await?;
        }
    }
    Ok((claim, start, replay))
}
