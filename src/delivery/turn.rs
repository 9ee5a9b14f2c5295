//! How a shard's time is shared between its new messages, its deferred channels and its dead letters.
//!
//! They take turns, and a turn ends between two calls to the sink.

use std::time::Duration;

use tokio::time::Instant;

/// How long deferred channels or dead letters may go on before new messages are looked at.
pub(super) const TURN: Duration = Duration::from_millis(150);
/// A batch from the feed is not interrupted if it will be done within this time.
const SLOW_BATCH: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    /// The turn of a batch from the feed. Deferring its messages costs a second read, so the turn lasts
    /// until the batch is done, unless that would be slow.
    Feed,
    Until(Instant),
}

/// Times the calls that send one batch.
pub(super) struct Timer {
    turn: Turn,
    /// When the first and the latest call ended. The first may have had to connect, so it says
    /// nothing about the sink's speed.
    calls: Option<(Instant, Instant)>,
}

impl Turn {
    pub(super) fn is_over(self) -> bool {
        matches!(self, Self::Until(end) if Instant::now() >= end)
    }

    pub(super) fn timer(self) -> Timer {
        Timer { turn: self, calls: None }
    }
}

impl Timer {
    /// Call after each call to the sink, with how many messages it dealt with and how many are left.
    pub(super) fn is_over(&mut self, done: usize, left: usize) -> bool {
        let now = Instant::now();
        let (first, latest) = self.calls.unwrap_or((now, now));
        self.calls = Some((first, now));
        let (spent, needed) =
            (now - first, (now - latest).mul_f64(left as f64 / done.max(1) as f64));
        self.turn.is_over() || (spent >= TURN && spent + needed > SLOW_BATCH)
    }
}

/// Whose turn may come next. Dead letters and deferred channels get one each between two batches,
/// and more only while nothing else is waiting.
#[derive(Default)]
pub(super) struct Rotation {
    had_redelivery: bool,
    had_deferred: bool,
}

impl Rotation {
    pub(super) fn may_redeliver(&self, batch_waits: bool, deferred_wait: bool) -> bool {
        !self.had_redelivery || !(batch_waits || deferred_wait)
    }

    pub(super) fn may_deliver_deferred(&self, batch_waits: bool) -> bool {
        !self.had_deferred || !batch_waits
    }

    pub(super) fn redelivered(&mut self) {
        self.had_redelivery = true;
    }

    pub(super) fn delivered_deferred(&mut self, batch_waits: bool) {
        (self.had_deferred, self.had_redelivery) = (true, self.had_redelivery && batch_waits);
    }
}
