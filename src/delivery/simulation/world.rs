//! Everything outside the relay, for one seed.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;
use uuid::Uuid;

use super::broker::Broker;
use super::database::Database;
use crate::config::OnReject;
use crate::cursor::{SHARD_MAP_SHIFT, Shard};

/// The events that the usual seeds must include.
pub(super) const FAULTS: &[&str] = &[
    "request lost",
    "reply lost",
    "rejected by a step",
    "rejected by the sink",
    "staged messages aborted",
    "leader killed",
    "leader frozen",
    "leader drained",
    "fenced",
    "superseded",
    "replay started",
    "replay cancelled",
    "resharded",
    "broker went back",
    "discarded",
    "redelivered",
    "refusing everything",
    "deferred rows read",
    "large message uploading",
    "parked on evidence",
    "replay rewound",
    "database restored",
    "leader misconfigured",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SinkKind {
    AtLeastOnce,
    /// Commits each batch by itself, as Redis Streams does.
    ExactlyOnce,
    /// Lets a transaction span batches, as Kafka does.
    Staging,
}

/// What stays the same throughout a run.
#[derive(Debug)]
pub(super) struct Setup {
    pub(super) kind: SinkKind,
    pub(super) on_reject: OnReject,
    pub(super) batch_size: usize,
    /// Whether rows are read in the order of their commits, as from the WAL, or else of `seq`.
    pub(super) commit_order: bool,
    /// Whether an at-least-once sink is far away, and takes one message of a channel in each call.
    pub(super) is_slow: bool,
    /// One in this many calls fails.
    failure_odds: u32,
}

/// A line of the trace.
#[derive(PartialEq)]
pub(super) struct Event {
    time: Duration,
    shard: Shard,
    pub(super) what: &'static str,
    /// Usually `seq` values.
    numbers: Vec<i64>,
}

pub(super) struct World {
    pub(super) setup: Setup,
    pub(super) start: Instant,
    /// Wakes the feeds.
    pub(super) transaction_ended: Notify,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) random: Rng,
    pub(super) has_faults: bool,
    pub(super) database: Database,
    pub(super) broker: Broker,
    /// The messages that had been published when the database was restored, whether or not they
    /// survived that.
    pub(super) before_restore: BTreeSet<Uuid>,
    /// Broken promises that were noticed as they happened.
    pub(super) violations: Vec<String>,
    pub(super) trace: Vec<Event>,
    start: Instant,
}

/// A call to a server whose outcome the caller does not learn.
#[derive(Debug, thiserror::Error)]
#[error("the connection was lost")]
pub(super) struct Lost;

impl World {
    pub(super) fn new(seed: u64) -> Arc<Self> {
        let (mut random, start) = (Rng::with_seed(seed), Instant::now());
        let kinds = [SinkKind::AtLeastOnce, SinkKind::ExactlyOnce, SinkKind::Staging];
        let policies = [OnReject::Hold, OnReject::Hold, OnReject::Skip, OnReject::Stop];
        let setup = Setup {
            kind: random.choice(kinds).unwrap(),
            on_reject: random.choice(policies).unwrap(),
            batch_size: random.choice([1, 2, 3, 5, 20]).unwrap(),
            commit_order: random.bool(),
            is_slow: random.bool(),
            failure_odds: random.choice([6, 20, 1000]).unwrap(),
        };
        let state = State {
            database: Database::new(random.usize(1..=2)),
            broker: Broker::default(),
            random,
            has_faults: true,
            before_restore: BTreeSet::new(),
            violations: Vec::new(),
            trace: Vec::new(),
            start,
        };
        Arc::new(Self { setup, start, transaction_ended: Notify::new(), state: Mutex::new(state) })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs `serve` as a server would a request: after a delay, and with the chance that either the
    /// request or the reply is lost.
    pub(super) async fn call<T>(
        &self,
        shard: Shard,
        serve: impl FnOnce(&mut State) -> T,
    ) -> Result<T, Lost> {
        self.travel(shard, 1, "request lost").await?;
        let reply = serve(&mut self.state());
        self.travel(shard, 0, "reply lost").await?;
        Ok(reply)
    }

    /// Takes `usual` milliseconds, or now and then much longer. Because every call takes some time, a
    /// loop in the relay cannot stop the clock.
    async fn travel(&self, shard: Shard, usual: u64, loss: &'static str) -> Result<(), Lost> {
        let (delay, is_lost) = {
            let state = &mut *self.state();
            let extra = if state.fault(40) {
                1500
            } else if state.fault(8) {
                10
            } else {
                0
            };
            // Most terms need several calls, and some must get as far as delivering.
            (usual + state.random.u64(..=extra), state.fault(self.setup.failure_odds * 3))
        };
        if delay > 0 {
            tokio::time::sleep(Duration::from_millis(delay)).await;
        }
        if is_lost {
            self.state().note(shard, loss, []);
            return Err(Lost);
        }
        Ok(())
    }

    /// Whether to fail in the middle of a batch.
    pub(super) fn breaks_off(&self, state: &mut State) -> bool {
        state.fault(self.setup.failure_odds)
    }
}

impl State {
    /// True once in `odds` times, until the faults are turned off.
    pub(super) fn fault(&mut self, odds: u32) -> bool {
        self.has_faults && self.random.u32(..odds) == 0
    }

    pub(super) fn note(
        &mut self,
        shard: Shard,
        what: &'static str,
        numbers: impl IntoIterator<Item = i64>,
    ) {
        self.trace.push(Event {
            time: self.start.elapsed(),
            shard,
            what,
            numbers: numbers.into_iter().collect(),
        });
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>7.3}s  shard {}  {}", self.time.as_secs_f64(), self.shard, self.what)?;
        self.numbers.iter().try_for_each(|number| match number >> SHARD_MAP_SHIFT {
            0 => write!(f, " {number}"),
            version => write!(f, " v{version}+{}", number - (version << SHARD_MAP_SHIFT)),
        })
    }
}
