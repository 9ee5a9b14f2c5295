//! Expiring keys and making scheduled publications. Every relay does it, so that none has to be
//! replaced first; `migrations/0008_timers.sql` says why each fires once all the same.

use std::time::Duration;

use anyhow::Result;

use crate::metrics::Metrics;
use crate::postgres::{Pool, explain};
use crate::retry::Alarm;

const INTERVAL: Duration = Duration::from_millis(250);

/// Runs for ever.
pub(crate) async fn run(pool: &Pool, metrics: &Metrics) {
    let mut retry = Alarm::new("timers").retry();
    loop {
        match step(pool, metrics).await {
            Ok(more) => {
                retry.worked();
                tokio::time::sleep(if more { Duration::ZERO } else { INTERVAL }).await;
            }
            Err(error) => tokio::time::sleep(retry.failed(&explain(&error))).await,
        }
    }
}

async fn step(pool: &Pool, metrics: &Metrics) -> Result<bool> {
    let row = pool.query_slow("SELECT * FROM @schema@.run_timers()", &[]).await?;
    metrics.expiry_lag.set(row.get(1));
    metrics.schedule_lag.set(row.get(2));
    Ok(row.get(0))
}
