//! A feed while it reads the table.

use anyhow::Result;
use tokio::time::Instant;

use super::batch::Batch;
use super::feeds::Feeds;
use super::handover::Handover;
use super::reader::Reader;
use super::wal::Subscription;
use super::watcher::Poller;
use crate::cursor::Seq;
use crate::store::cursors::has_pending_before;
use crate::store::read::{Limits, Rows};

/// How often a read may find that one more writer has ended, before it searches every gap instead.
const SKIP_ATTEMPTS: usize = 4;
/// With more gaps than this, a feed does not ask the watcher to read for it.
const FEW_GAPS: usize = 16;

pub(super) struct Polling {
    poller: Poller,
    handover: Handover,
    /// Whether the last read got every visible row.
    caught_up: bool,
    limits: Limits,
    /// How many bytes of memory the next row needs, if it did not fit in the last read.
    oversized: Option<usize>,
    /// Whether delivery has taken a batch since that row was found.
    has_yielded: bool,
}

impl Polling {
    pub(super) fn new(reader: &Reader) -> Self {
        Self {
            poller: reader.feeds.watcher.poller(reader.shard),
            handover: Handover::default(),
            caught_up: false,
            limits: usual_limits(reader),
            oversized: None,
            has_yielded: false,
        }
    }

    /// Reads once. Also returns a subscription to the WAL, if the feed can now move there.
    pub(super) async fn step(
        &mut self,
        reader: &mut Reader,
    ) -> Result<(Batch, Option<Subscription>)> {
        // Memory for large rows is shared with other sinks, so a large row is never read ahead: it would
        // hold that memory for as long as the sink is stuck on the batch before it. Return an empty batch
        // first. `more` keeps it from being merged into a waiting batch, so we are called again only when
        // delivery has finished the earlier batches and taken this one.
        if self.oversized.is_some_and(|bytes| reader.budget.is_large(bytes)) && !self.has_yielded {
            self.has_yielded = true;
            return Ok((Batch { more: true, precedes_large_row: true, ..Batch::default() }, None));
        }
        self.has_yielded = false;
        if self.caught_up {
            if self.limits.expects_small_rows()
                && reader.cursor.gap_count() <= FEW_GAPS
                && reader.skip().is_none()
            {
                reader.feeds.shared[reader.shard as usize].request(&reader.cursor);
            }
            tokio::select! {
                () = self.poller.changed(reader.has_gaps()) => {}
                () = self.handover.due(&reader.feeds.wal) => {}
            }
        }
        reader
            .gate
            .wait(|version| has_pending_before(&reader.feeds.pool, &reader.sink, version))
            .await?;
        // Only a read that begins after we have looked at `pg_locks` can close gaps. A shared read began
        // earlier, so after each look the feed reads for itself. Otherwise an idle feed, which always finds
        // a shared read ready, would keep its gaps for ever.
        let has_observed = reader.observe_in_flight_if_due(self.caught_up).await?;
        let may_hand_over = self.caught_up
            && self.handover.advance(&reader.feeds, &reader.budget, reader.shard).await?;
        let budget = &reader.budget;
        let (mut memory, large) = match self.oversized {
            Some(bytes) if budget.is_large(bytes) => {
                (None, Some(budget.large.acquire(bytes).await?))
            }
            Some(bytes) => (Some(budget.for_row(bytes).await?), None),
            None => (Some(budget.for_batch(&reader.reserve).await?), None),
        };
        let permitted = memory.as_ref().map_or(0, |memory| memory.num_permits());
        self.limits.bytes = self.oversized.unwrap_or(permitted);
        self.poller.mark_unchanged();
        let (mut rows, began) = self.read(reader, may_hand_over || has_observed).await?;
        drop(memory.as_mut().map(|memory| memory.split(permitted.saturating_sub(rows.bytes))));
        self.limits = usual_limits(reader).after(&rows);
        self.oversized = rows.oversized;
        if let Some(last) = reader.gate.cut(&mut rows.messages) {
            rows.reached = last;
        }
        self.caught_up = rows.reached == Seq::MAX;
        let settled = reader.read_through(rows.reached, began);
        let batch =
            Batch { more: !self.caught_up, large, ..reader.batch(rows.messages, settled, memory) };
        Ok((batch, if may_hand_over && self.caught_up { self.handover.finish() } else { None }))
    }

    /// Also returns when the read began. Unless it must be `fresh`, another sink's read may be used.
    async fn read(&self, reader: &mut Reader, fresh: bool) -> Result<(Rows, Instant)> {
        for _attempt in 0..SKIP_ATTEMPTS {
            let Some(skip) = reader.skip() else { break };
            let (Feeds { pool, source, .. }, began) = (&*reader.feeds, Instant::now());
            match source
                .read_skipping(pool, reader.shard, &reader.cursor, self.limits, &skip)
                .await?
            {
                Some(rows) => return Ok((rows, began)),
                None => reader.observe_in_flight().await?,
            }
        }
        let Reader { feeds, shard, cursor, .. } = &*reader;
        let Feeds { pool, source, watcher, shared, .. } = &**feeds;
        let (began, others) = (Instant::now(), watcher.pollers(*shard).saturating_sub(1));
        let read = source.read(pool, *shard, cursor, self.limits);
        match self.caught_up && !fresh {
            true => {
                shared[*shard as usize].get(cursor, || watcher.announcements(), others, read).await
            }
            false => Ok((read.await?, began)),
        }
    }
}

fn usual_limits(reader: &Reader) -> Limits {
    Limits::new(reader.feeds.settings.batch_size, reader.budget.batch_bytes)
}
