//! A feed's step while the WAL brings its rows.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::polling::Polling;
use super::wal::Subscription;
use super::{Batch, Mode, Reader};
use crate::cursor::Seq;
use crate::store::stream;
use crate::tick;

/// How often a feed on the WAL checks that the table has nothing that the WAL should have brought.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Streaming {
    subscription: Subscription,
    audit_at: Instant,
    /// The table's highest `seq` at the last audit.
    head: Seq,
}

impl Streaming {
    pub(super) fn start(subscription: Subscription) -> Mode {
        Mode::Streaming(Self { subscription, audit_at: tick::next(AUDIT_INTERVAL), head: 0 })
    }
}

impl Reader {
    /// Also returns the mode to go on in, if that is another.
    pub(super) async fn stream(&mut self, state: &mut Streaming) -> Result<(Batch, Option<Mode>)> {
        let _ = tokio::time::timeout_at(state.audit_at, state.subscription.ready()).await;
        let Some(mut taken) = state.subscription.take(self.feeds.settings.batch_size) else {
            return Ok((self.batch(Vec::new(), 0, None), Some(Polling::start(self))));
        };
        if self.gate.cut(&mut taken.messages).is_some() {
            return Ok((self.batch(taken.messages, 0, taken.memory), Some(Polling::start(self))));
        }
        let settled = if self.has_late_commits() { 0 } else { Seq::MAX };
        let mut batch =
            Batch { more: taken.more, ..self.batch(taken.messages, settled, taken.memory) };
        if taken.more || state.audit_at > Instant::now() {
            return Ok((batch, None));
        }
        match self.audit(state).await? {
            Some(settled) => batch.settled = batch.settled.max(settled),
            None => return Ok((batch, Some(Polling::start(self)))),
        }
        Ok((batch, None))
    }

    /// Returns how far the holes are empty for good, or `None` if the table has a row that the WAL
    /// has not brought. Both facts that tell are from the last audit, so such a row is late.
    async fn audit(&mut self, state: &mut Streaming) -> Result<Option<Seq>> {
        let settled = self.in_flight.settled();
        if state.head > self.cursor.highest()
            || stream::any_gap_is_filled(&self.feeds.pool, self.shard, &self.cursor, settled)
                .await?
        {
            return Ok(None);
        }
        self.observe().await?;
        state.head = self.feeds.watcher.head(self.shard);
        state.audit_at = tick::next(AUDIT_INTERVAL);
        Ok(Some(settled))
    }
}
