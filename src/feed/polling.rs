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

pub(super) struct Polling {
    poller: Poller,
    handover: Handover,
    /// Whether the last read got every visible row.
    caught_up: bool,
    limits: Limits,
    /// What the next row counts for, if it did not fit in the last read.
    oversized: Option<usize>,
}

impl Polling {
    pub(super) fn new(reader: &Reader) -> Self {
        Self {
            poller: reader.feeds.watcher.poller(reader.shard),
            handover: Handover::default(),
            caught_up: false,
            limits: usual_limits(reader),
            oversized: None,
        }
    }

    /// Reads once. Also returns a subscription to the WAL, if the feed can now move there.
    pub(super) async fn step(
        &mut self,
        reader: &mut Reader,
    ) -> Result<(Batch, Option<Subscription>)> {
        if self.caught_up {
            tokio::select! {
                () = self.poller.changed(reader.cursor.has_gaps()) => {}
                () = self.handover.due(&reader.feeds.wal) => {}
            }
        }
        reader
            .gate
            .wait(|version| has_pending_before(&reader.feeds.pool, &reader.sink, version))
            .await?;
        reader.observe_in_flight().await?;
        let may_hand_over = self.caught_up
            && self.handover.advance(&reader.feeds, &reader.budget, reader.shard).await?;
        let mut memory = match self.oversized {
            Some(bytes) => reader.budget.for_large_row(bytes).await?,
            None => reader.budget.for_batch(&reader.reserve).await?,
        };
        self.limits.bytes = self.oversized.unwrap_or(memory.num_permits());
        self.poller.mark_unchanged();
        let (mut rows, began) = self.read(reader, may_hand_over).await?;
        drop(memory.split(memory.num_permits().saturating_sub(rows.bytes)));
        self.limits = usual_limits(reader).after(&rows);
        self.oversized = rows.oversized;
        if let Some(last) = reader.gate.cut(&mut rows.messages) {
            rows.reached = last;
        }
        self.caught_up = rows.reached == Seq::MAX;
        let settled = rows.reached.min(reader.settled_before(began));
        let batch =
            Batch { more: !self.caught_up, ..reader.batch(rows.messages, settled, Some(memory)) };
        Ok((batch, if may_hand_over && self.caught_up { self.handover.finish() } else { None }))
    }

    /// Also returns when the read began. Unless it must be `fresh`, another sink's read may be used.
    async fn read(&self, reader: &Reader, fresh: bool) -> Result<(Rows, Instant)> {
        let Reader { feeds, shard, cursor, .. } = reader;
        let Feeds { pool, source, watcher, shared, .. } = &**feeds;
        let (began, others) = (Instant::now(), watcher.pollers(*shard).saturating_sub(1));
        let read = source.read(pool, *shard, cursor, self.limits);
        match self.caught_up && !fresh && others > 0 {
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
