//! Expiring keys and publishing scheduled messages.
//!
//! Every relay does this, so timers need not wait for a failed leader to be replaced.
//! `migrations/definitions/timers.sql` explains why each timer still fires only once.

use std::time::Duration;

use crate::metrics::Metrics;
use crate::postgres::{Pool, explain};
use crate::retry::Alarm;
use crate::store::maintenance::{Timers, run_timers};
use crate::tasks::catch_panic;

const INTERVAL: Duration = Duration::from_millis(250);

/// Runs for ever.
pub(crate) async fn run(pool: &Pool, metrics: &Metrics) {
    let mut retry = Alarm::new("timers").retry();
    loop {
        let pause = match catch_panic(run_timers(pool)).await {
            Ok(Timers { more, expiry_lag, schedule_lag }) => {
                metrics.expiry_lag.set(expiry_lag);
                metrics.schedule_lag.set(schedule_lag);
                retry.worked();
                if more { Duration::ZERO } else { INTERVAL }
            }
            Err(error) => retry.failed(&explain(&error)),
        };
        tokio::time::sleep(pause).await;
    }
}
