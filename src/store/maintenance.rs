//! The steps of retention and of timers. Each call does a bounded amount of work.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use crate::config::Retention;
use crate::postgres::Pool;

/// The sinks whose undelivered rows a step deleted because of `retention.max`, if there are any.
pub(crate) type Losses = Option<Vec<String>>;

/// Forgets the `--sink` sinks that have not run for `keep`, and returns their names.
pub(crate) async fn forget_unused_sinks(pool: &Pool, keep: Duration) -> Result<Vec<String>> {
    let sql = "SELECT @schema@.forget_unused_sinks(make_interval(secs => $1))";
    Ok(pool.query(sql, &[&keep.as_secs_f64()]).await?.iter().map(|row| row.get(0)).collect())
}

/// Creates the next missing partition. Returns whether to call again.
pub(crate) async fn extend_partitions(pool: &Pool) -> Result<bool> {
    Ok(pool.query_slow("SELECT @schema@.extend_partitions()", &[]).await?.get(0))
}

/// Drops one partition that is past retention, if there is one, and returns its name.
pub(crate) async fn drop_partition(
    pool: &Pool,
    retention: Retention,
) -> Result<Option<(String, Losses)>> {
    let sql = "SELECT * FROM @schema@.drop_partition(make_interval(secs => $1), make_interval(secs => $2))";
    let (keep, max) = seconds(retention);
    let row = pool.query_one(sql, &[&keep, &max]).await?;
    Ok(row.get::<_, Option<String>>(0).map(|name| (name, row.get(1))))
}

/// Deletes some of the default partition's rows that are past retention, starting `after` a time.
/// Returns the time to go on from, if there are more.
pub(crate) async fn trim_default(
    pool: &Pool,
    retention: Retention,
    after: Option<Timestamp>,
) -> Result<(Option<Timestamp>, Losses)> {
    let sql = "SELECT * FROM @schema@.trim_default(make_interval(secs => $1), make_interval(secs => $2), $3)";
    let (keep, max) = seconds(retention);
    let row = pool.query_one(sql, &[&keep, &max, &after]).await?;
    Ok((row.get(0), row.get(1)))
}

fn seconds(retention: Retention) -> (f64, Option<f64>) {
    (retention.keep.as_secs_f64(), retention.max.map(|max| max.as_secs_f64()))
}

/// Returns whether to call again.
pub(crate) async fn prune_idempotency_keys(pool: &Pool, keep: Duration) -> Result<bool> {
    let sql = "SELECT @schema@.prune_idempotency_keys(make_interval(secs => $1))";
    Ok(pool.query_one(sql, &[&keep.as_secs_f64()]).await?.get(0))
}

/// Returns whether to call again.
pub(crate) async fn prune_skipped_dead_letters(pool: &Pool, keep: Duration) -> Result<bool> {
    let sql = "SELECT @schema@.prune_skipped_letters(make_interval(secs => $1))";
    Ok(pool.query_one(sql, &[&keep.as_secs_f64()]).await?.get(0))
}

/// Forgets discarded messages that have left the stream. Returns whether to call again.
pub(crate) async fn prune_discards(pool: &Pool) -> Result<bool> {
    Ok(pool.query_one("SELECT @schema@.prune_discards()", &[]).await?.get(0))
}

/// Forgets the `idle` channels in one page, starting `after` a name. Returns the name to go on from,
/// if there are more pages.
pub(crate) async fn prune_channels(
    pool: &Pool,
    idle: Duration,
    after: Option<&str>,
) -> Result<Option<String>> {
    let sql = "SELECT @schema@.prune_channels(make_interval(secs => $1), $2)";
    Ok(pool.query_one(sql, &[&idle.as_secs_f64(), &after]).await?.get(0))
}

pub(crate) struct Timers {
    /// Whether more are due already.
    pub(crate) more: bool,
    /// How many seconds overdue the oldest expired key is.
    pub(crate) expiry_lag: f64,
    /// How many seconds overdue the oldest scheduled message is.
    pub(crate) schedule_lag: f64,
}

/// Expires some of the keys, and publishes some of the scheduled messages, that are due.
pub(crate) async fn run_timers(pool: &Pool) -> Result<Timers> {
    let row = pool.query_slow("SELECT * FROM @schema@.run_timers()", &[]).await?;
    Ok(Timers { more: row.get(0), expiry_lag: row.get(1), schedule_lag: row.get(2) })
}
