//! A feed's step while it reads the table.

use anyhow::Result;
use tokio::time::Instant;

use super::handover::Handover;
use super::streaming::Streaming;
use super::watcher::Poller;
use super::{Batch, Feeds, Mode, Reader};
use crate::cursor::Seq;
use crate::store::stream::{self, Limits};

pub(super) struct Polling {
    poller: Poller,
    handover: Handover,
    caught_up: bool,
    limits: Limits,
}

impl Polling {
    pub(super) fn start(reader: &Reader) -> Mode {
        Mode::Polling(Self {
            poller: reader.feeds.watcher.poller(reader.shard),
            handover: Handover::default(),
            caught_up: false,
            limits: reader.usual_limits(),
        })
    }
}

impl Reader {
    /// Also returns the mode to go on in, if that is another.
    pub(super) async fn poll(&mut self, state: &mut Polling) -> Result<(Batch, Option<Mode>)> {
        if state.caught_up {
            tokio::select! {
                () = state.poller.news(self.cursor.has_gaps()) => {}
                () = state.handover.due(&self.feeds.wal) => {}
            }
        }
        self.gate.wait(&self.feeds.pool).await?;
        self.observe().await?;
        let ready = state.caught_up
            && state.handover.advance(&self.feeds, &self.budget, self.shard).await?;
        let mut memory = self.budget.reserve(state.limits.bytes).await?;
        state.poller.forget_news();
        let (mut page, began) = self.read(state, ready).await?;
        drop(memory.split(memory.num_permits().saturating_sub(page.bytes)));
        state.limits = self.usual_limits().after(&page);
        if let Some(last) = self.gate.cut(&mut page.messages) {
            page.reached = last;
        }
        state.caught_up = page.reached == Seq::MAX;
        let settled = page.reached.min(self.settled_before(began));
        let batch =
            Batch { more: !state.caught_up, ..self.batch(page.messages, settled, Some(memory)) };
        let subscription = if ready && state.caught_up { state.handover.finish() } else { None };
        Ok((batch, subscription.map(Streaming::start)))
    }

    fn usual_limits(&self) -> Limits {
        Limits::new(self.feeds.settings.batch_size, self.budget.batch_bytes)
    }

    /// The holes up to this had no writer left when a read `began`, so what it did not find there
    /// will never come. Another sink's read may be older than our knowledge, and proves nothing.
    fn settled_before(&self, began: Instant) -> Seq {
        match self.has_late_commits() {
            true if began >= self.observed => self.in_flight.settled(),
            true => 0,
            false => Seq::MAX,
        }
    }

    /// Also returns when the read began. Unless it must be `fresh`, another sink's will do.
    async fn read(&self, state: &Polling, fresh: bool) -> Result<(stream::Rows, Instant)> {
        let Feeds { pool, layout, watcher, shared, .. } = &*self.feeds;
        let (began, others) = (Instant::now(), watcher.pollers(self.shard).saturating_sub(1));
        let read = stream::read(pool, layout, self.shard, &self.cursor, state.limits);
        match state.caught_up && !fresh && others > 0 {
            true => {
                shared[self.shard as usize]
                    .get(&self.cursor, || watcher.ticks(), others, read)
                    .await
            }
            false => Ok((read.await?, began)),
        }
    }
}
