//! Timers that fire together, so that an idle process wakes once, and not once for each shard.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::Instant;

/// The instant that ticks are counted from.
#[derive(Clone, Copy)]
pub(crate) struct Ticks(pub(crate) Instant);

impl Ticks {
    /// The ticks that the whole process shares.
    pub(crate) fn shared() -> Self {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self(*ORIGIN)
    }

    /// The first multiple of `period` that is at least half a period from now.
    pub(crate) fn next(self, period: Duration) -> Instant {
        self.0 + period.mul_f64((self.0.elapsed().div_duration_f64(period) + 1.5).floor())
    }
}
