//! Timers that fire together, so that an idle process wakes once and not once for each shard.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::Instant;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The first multiple of `period` that is at least half of one away.
pub(crate) fn next(period: Duration) -> Instant {
    *ORIGIN + period.mul_f64((ORIGIN.elapsed().div_duration_f64(period) + 1.5).floor())
}
