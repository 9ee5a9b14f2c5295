//! A feed while its rows come from the WAL.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::batch::Batch;
use super::feeds::Feeds;
use super::reader::Reader;
use super::wal::Subscription;
use crate::cursor::Seq;
use crate::tick::Ticks;

/// How often the feed checks that the table has no row which the WAL should have brought by now.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Streaming {
    subscription: Subscription,
    audit_at: Instant,
    /// The table's highest `seq` at the last audit.
    head: Seq,
}

impl Streaming {
    pub(super) fn new(subscription: Subscription) -> Self {
        Self { subscription, audit_at: Ticks::shared().next(AUDIT_INTERVAL), head: 0 }
    }

    /// Takes the rows that have arrived. `Break` says that the feed must go back to polling.
    pub(super) async fn step(&mut self, reader: &mut Reader) -> Result<(Batch, ControlFlow<()>)> {
        let _ = tokio::time::timeout_at(self.audit_at, self.subscription.ready()).await;
        let Some(mut taken) = self.subscription.take(reader.feeds.settings.batch_size) else {
            return Ok((Batch::default(), ControlFlow::Break(())));
        };
        if reader.gate.cut(&mut taken.messages).is_some() {
            return Ok((reader.batch(taken.messages, 0, taken.memory), ControlFlow::Break(())));
        }
        let settled = if reader.feeds.source.has_late_commits() { 0 } else { Seq::MAX };
        let mut batch =
            Batch { more: taken.more, ..reader.batch(taken.messages, settled, taken.memory) };
        if !taken.more && self.audit_at <= Instant::now() {
            match self.audit(reader).await? {
                Some(settled) => batch.settled = batch.settled.max(settled),
                None => return Ok((batch, ControlFlow::Break(()))),
            }
        }
        Ok((batch, ControlFlow::Continue(())))
    }

    /// Returns the `seq` up to which the gaps will stay empty, or `None` if the table has a row that
    /// the WAL has not brought. The head and the settled gaps that it looks at date from the last
    /// audit, so such a row has been late for a whole interval.
    async fn audit(&mut self, reader: &mut Reader) -> Result<Option<Seq>> {
        let Feeds { pool, source, .. } = &*reader.feeds;
        let settled = reader.settled_before(Instant::now());
        if self.head > reader.cursor.highest()
            || source.any_gap_is_filled(pool, reader.shard, &reader.cursor, settled).await?
        {
            return Ok(None);
        }
        reader.observe_in_flight_if_due(false).await?;
        self.head = reader.feeds.watcher.head(reader.shard);
        self.audit_at = Ticks::shared().next(AUDIT_INTERVAL);
        Ok(Some(settled))
    }
}
