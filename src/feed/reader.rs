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
use crate::cursor::{Cursor, InFlight, Seq, Shard, Skip};

/// How often `pg_locks` is asked who could fill the gaps. Most gaps fill sooner, and never need it.
const IN_FLIGHT_INTERVAL: Duration = Duration::from_millis(250);
/// It is asked sooner after this many rows, so that those of a bulk insert are searched only once.
const IN_FLIGHT_ROWS: Seq = 2000;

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

    /// The highest `seq` that is known to have been taken.
    fn taken(&self) -> Seq {
        self.cursor.highest().max(self.feeds.watcher.unsearched(self.shard))
    }

    /// Whether a row may appear without the watcher noticing.
    pub(super) fn has_gaps(&self) -> bool {
        self.cursor.has_gaps()
            || self.taken() > self.cursor.highest().max(self.in_flight.exhausted())
    }

    /// Finds out which transactions could still fill the gaps, unless that was done a moment ago.
    /// Returns whether it has.
    pub(super) async fn observe_in_flight_if_due(&mut self, is_caught_up: bool) -> Result<bool> {
        let is_due = self.observed.elapsed() >= IN_FLIGHT_INTERVAL
            || (is_caught_up && self.taken() - self.in_flight.observed() > IN_FLIGHT_ROWS);
        if is_due && self.has_gaps() && self.feeds.source.has_late_commits() {
            self.observe_in_flight().await?;
            return Ok(true);
        }
        Ok(false)
    }

    pub(super) async fn observe_in_flight(&mut self) -> Result<()> {
        let (Feeds { pool, source, .. }, taken) = (&*self.feeds, self.taken());
        self.in_flight.observe(taken, source.in_flight(pool, self.shard).await?);
        self.observed = Instant::now();
        Ok(())
    }

    pub(super) fn skip(&self) -> Option<Skip> {
        self.in_flight.skip(&self.cursor)
    }

    /// Records that a read which `began` then has found every row up to `reached`. Returns the `seq`
    /// up to which the gaps will stay empty.
    pub(super) fn read_through(&mut self, reached: Seq, began: Instant) -> Seq {
        if began >= self.observed {
            self.in_flight.read_through(reached);
        }
        reached.min(self.settled_before(began))
    }

    /// The gaps up to this `seq` had no writer left when a read `began`, so whatever that read did
    /// not find in them will never come.
    ///
    /// A shared read may be older than our last look at `pg_locks`, and then proves nothing. Say that it
    /// begins at 0 ms and misses row 7, whose writer commits at 1 ms, and at 2 ms we see that no writer is
    /// left. Closing the gap after that read would lose row 7.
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
