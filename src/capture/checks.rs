//! Checking that no change passes a capture by, and keeping triggers up to date with their tables. Only
//! the relay that holds the maintenance lock does it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::postgres::{Pool, explain, is_busy};
use crate::retry::Alarm;
use crate::store::capture::checks;
use crate::tasks::catch_panic;

const INTERVAL: Duration = Duration::from_secs(5);
const MAX_INTERVAL: Duration = Duration::from_secs(60);
/// Each attempt to lock a table pauses its writers for a moment, so only one round in this many may try.
const ROUNDS_PER_LOCK: u32 = 12;

/// Runs for ever.
pub(super) async fn run(pool: &Pool) {
    let mut retry = Alarm::new("checking the captures").retry();
    let mut pause = INTERVAL;
    for number in (0..ROUNDS_PER_LOCK).cycle() {
        tokio::time::sleep(pause).await;
        let start = Instant::now();
        match catch_panic(round(pool, number == 0)).await {
            Ok(()) => retry.worked(),
            Err(error) => _ = retry.failed(&explain(&error)),
        }
        // With hundreds of captures, this keeps the checks to a twentieth of one connection's time.
        pause = (20 * start.elapsed()).clamp(INTERVAL, MAX_INTERVAL);
    }
}

/// Every capture is checked, even if an earlier one failed.
async fn round(pool: &Pool, may_lock: bool) -> Result<()> {
    let mut result = checks::check_captures(pool).await;
    for name in checks::capture_names(pool).await? {
        match checks::tend_capture(pool, &name, may_lock).await {
            Err(error) if is_busy(&error) => {}
            tended => result = result.and(tended.with_context(|| format!("capture {name}"))),
        }
    }
    result
}
