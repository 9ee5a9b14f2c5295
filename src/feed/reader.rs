//! The state of a feed that is kept when it moves between polling and the WAL.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pgcourier_sinks::Message;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::Instant;

use super::batch::Batch;
use super::budget::{Budget, Reserve};
use super::feeds::Feeds;
use super::reshard::ReshardGate;
use crate::cursor::{Cursor, InFlight, Seq, Shard};

/// How often `pg_locks` is asked who could fill the gaps. Most gaps fill sooner, and never need it.
const IN_FLIGHT_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Reader {
    pub(super) feeds: Arc<Feeds>,
    pub(super) budget: Budget,
    pub(super) reserve: Reserve,
    pub(super) sink: String,
    pub(super) shard: Shard,
    /// Covers what has been read. That is ahead of what has been delivered.
    pub(super) cursor: Cursor,
    pub(super) gate: ReshardGate,
    in_flight: InFlight,
    /// When `in_flight` was last brought up to date.
    observed: Instant,
    /// Keeps the process's replication slot open while this feed exists.
    _wants_wal: watch::Receiver<()>,
}

impl Reader {
    pub(super) fn new(
        feeds: Arc<Feeds>,
        budget: Budget,
        sink: String,
        gate: ReshardGate,
        shard: Shard,
        cursor: Cursor,
    ) -> Self {
        let (in_flight, _wants_wal) = (InFlight::default(), feeds.wal.wanted.subscribe());
        Self {
            reserve: budget.reserve_for_one_of(feeds.shared.len()),
            feeds,
            budget,
            sink,
            shard,
            cursor,
            gate,
            in_flight,
            observed: Instant::now(),
            _wants_wal,
        }
    }

    /// Finds out which transactions could still fill the gaps, unless that was done a moment ago.
    pub(super) async fn observe_in_flight(&mut self) -> Result<()> {
        let Feeds { pool, source, .. } = &*self.feeds;
        if source.has_late_commits()
            && self.cursor.has_gaps()
            && self.observed.elapsed() >= IN_FLIGHT_INTERVAL
        {
            let running = source.in_flight(pool, self.shard).await?;
            self.in_flight.observe(self.cursor.highest(), &running);
            self.observed = Instant::now();
        }
        Ok(())
    }

    /// The gaps up to this `seq` had no writer left when a read `began`, so whatever that read did
    /// not find in them will never come.
    ///
    /// A read that was shared by another sink may have begun before we saw those writers end. A row
    /// could have committed in between, so such a read proves nothing.
    pub(super) fn settled_before(&self, began: Instant) -> Seq {
        match self.feeds.source.has_late_commits() {
            true if began >= self.observed => self.in_flight.settled(),
            true => 0,
            false => Seq::MAX,
        }
    }

    /// A batch of those `messages` that have not been read before.
    pub(super) fn batch(
        &mut self,
        mut messages: Vec<Message>,
        settled: Seq,
        memory: Option<OwnedSemaphorePermit>,
    ) -> Batch {
        messages.retain(|message| self.cursor.accept(message.seq, message.id));
        Batch { messages, settled, memory, ..Batch::default() }
    }
}
