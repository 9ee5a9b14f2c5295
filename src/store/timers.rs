//! The steps that expire keys and fire timers. `migrations/definitions/timers.sql` explains them.

use std::time::Duration;

use anyhow::Result;

use crate::postgres::Pool;

pub(crate) struct Step {
    /// Whether the step reached a limit.
    pub(crate) more: bool,
    /// Whether anything that is due was left, for that reason or because it is locked.
    pub(crate) has_left_any: bool,
}

/// A channel's row, or that of one of its unsequenced keys.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct LockedRow {
    channel: String,
    key: Option<String>,
}

/// Expires some of the keys, and publishes some of the scheduled messages, that are due.
pub(crate) async fn step(pool: &Pool) -> Result<Step> {
    let row = pool
        .query_slow("SELECT more, expiry_lag + schedule_lag > 0 FROM @schema@.run_timers()", &[])
        .await?;
    Ok(Step { more: row.get(0), has_left_any: row.get(1) })
}

/// The rows whose locks keep something overdue, each with the transaction that locked it last.
pub(crate) async fn locked_rows(pool: &Pool) -> Result<Vec<(LockedRow, String)>> {
    let rows = pool.query("SELECT * FROM @schema@.timer_locks()", &[]).await?;
    Ok(rows
        .iter()
        .map(|it| (LockedRow { channel: it.get(0), key: it.get(1) }, it.get(2)))
        .collect())
}

/// Waits for the lock of `row`, and then does a step on its channel. Returns whether the step was
/// made, and more are due.
pub(crate) async fn wait_and_step(pool: &Pool, row: &LockedRow, timeout: Duration) -> Result<bool> {
    let sql = "SELECT @schema@.wait_for_timers($1, $2, $3) IS true";
    let milliseconds = i32::try_from(timeout.as_millis())?.max(1);
    Ok(pool.query_slow(sql, &[&row.channel, &row.key, &milliseconds]).await?.get(0))
}
