//! Partitions ahead and retention, by the one relay that holds the maintenance lock.
//!
//! The steps are SQL functions, which `migrations/0009_maintenance.sql` explains.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use crate::config::Retention;
use crate::metrics::Metrics;
use crate::postgres::{Pool, explain};
use crate::retry::Alarm;

const INTERVAL: Duration = Duration::from_secs(60);
/// Each try at a lock pauses writers for a moment, so a step that failed is not hurried.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// Leaves the pool and the database to others between steps.
const STEP_PAUSE: Duration = Duration::from_millis(10);
/// Pages of channels in one round; the next round goes on from there.
const CHANNEL_PAGES: usize = 100;

/// Runs for ever.
pub(crate) async fn run(pool: &Pool, metrics: &Metrics) {
    let (mut retry, mut channel) = (Alarm::new("maintenance").retry(), None);
    loop {
        let pause = match round(pool, metrics, &mut channel).await {
            Ok(interval) => {
                retry.worked();
                metrics.maintenance_done.set(Timestamp::now().as_second());
                interval
            }
            Err(error) => {
                metrics.maintenance_failures.inc();
                retry.failed(&explain(&error)).max(RETRY_INTERVAL)
            }
        };
        tokio::time::sleep(pause).await;
    }
}

/// Returns how long to wait for the next round.
async fn round(pool: &Pool, metrics: &Metrics, channel: &mut Option<String>) -> Result<Duration> {
    let retention = crate::store::settings::retention(pool).await?;
    let Retention { keep, idempotency, idle_channels, dead_letters, .. } = retention;
    // One job's failure does not keep the others from their turn.
    let results = [
        forget_sinks(pool, retention).await,
        extend_partitions(pool).await,
        drop_partitions(pool, metrics, retention).await,
        trim_default(pool, metrics, retention).await,
        prune(
            pool,
            "SELECT @schema@.prune_idempotency_keys(make_interval(secs => $1))",
            idempotency,
        )
        .await,
        prune(
            pool,
            "SELECT @schema@.prune_skipped_letters(make_interval(secs => $1))",
            dead_letters,
        )
        .await,
        prune_channels(pool, retention, channel).await,
    ];
    results.into_iter().collect::<Result<()>>()?;
    Ok([keep, idempotency, idle_channels, dead_letters].into_iter().fold(INTERVAL, Duration::min))
}

async fn forget_sinks(pool: &Pool, retention: Retention) -> Result<()> {
    let sql = "SELECT @schema@.forget_unused_sinks(make_interval(secs => $1))";
    for row in pool.query(sql, &[&retention.keep.as_secs_f64()]).await? {
        tracing::info!(sink = row.get::<_, &str>(0), "forgot the cursor of an unused --sink");
    }
    Ok(())
}

async fn extend_partitions(pool: &Pool) -> Result<()> {
    while pool.query_slow("SELECT @schema@.extend_partitions()", &[]).await?.get(0) {
        tokio::time::sleep(STEP_PAUSE).await;
    }
    Ok(())
}

async fn drop_partitions(pool: &Pool, metrics: &Metrics, retention: Retention) -> Result<()> {
    let sql = "SELECT * FROM @schema@.drop_partition(make_interval(secs => $1), make_interval(secs => $2))";
    loop {
        let row = pool
            .query_one(
                sql,
                &[&retention.keep.as_secs_f64(), &retention.max.map(|max| max.as_secs_f64())],
            )
            .await?;
        let Some(partition) = row.get::<_, Option<&str>>(0) else { return Ok(()) };
        tracing::info!(partition, "dropped a partition");
        report_loss(metrics, partition, row.get(1));
        tokio::time::sleep(STEP_PAUSE).await;
    }
}

async fn trim_default(pool: &Pool, metrics: &Metrics, retention: Retention) -> Result<()> {
    let sql = "SELECT * FROM @schema@.trim_default(make_interval(secs => $1), make_interval(secs => $2), $3)";
    let mut after: Option<Timestamp> = None;
    loop {
        let row = pool
            .query_one(
                sql,
                &[
                    &retention.keep.as_secs_f64(),
                    &retention.max.map(|max| max.as_secs_f64()),
                    &after,
                ],
            )
            .await?;
        report_loss(metrics, "stream_default", row.get(1));
        after = row.get(0);
        if after.is_none() {
            return Ok(());
        }
        tokio::time::sleep(STEP_PAUSE).await;
    }
}

fn report_loss(metrics: &Metrics, partition: &str, sinks: Option<Vec<String>>) {
    if let Some(sinks) = sinks {
        metrics.retention_losses.inc();
        tracing::error!(partition, ?sinks, "retention.max dropped rows that were never delivered");
    }
}

async fn prune(pool: &Pool, sql: &'static str, keep: Duration) -> Result<()> {
    while pool.query_one(sql, &[&keep.as_secs_f64()]).await?.get(0) {
        tokio::time::sleep(STEP_PAUSE).await;
    }
    Ok(())
}

async fn prune_channels(
    pool: &Pool,
    retention: Retention,
    after: &mut Option<String>,
) -> Result<()> {
    let sql = "SELECT @schema@.prune_channels(make_interval(secs => $1), $2)";
    for _ in 0..CHANNEL_PAGES {
        *after =
            pool.query_one(sql, &[&retention.idle_channels.as_secs_f64(), after]).await?.get(0);
        if after.is_none() {
            break;
        }
        tokio::time::sleep(STEP_PAUSE).await;
    }
    Ok(())
}
