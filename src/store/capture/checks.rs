//! The periodic checks in `migrations/definitions/capture_health.sql`.

use anyhow::Result;

use crate::postgres::Pool;

/// Compares the captured tables' statistics with what was captured.
pub(crate) async fn check_captures(pool: &Pool) -> Result<()> {
    pool.query("SELECT @schema@.check_captures()", &[]).await.map(drop)
}

pub(crate) async fn capture_names(pool: &Pool) -> Result<Vec<String>> {
    let rows = pool.query("SELECT name FROM @schema@.captures", &[]).await?;
    Ok(rows.iter().map(|row| row.get(0)).collect())
}

/// Looks for changes that a capture has missed, and brings its trigger up to date. With `may_lock`,
/// that may pause the table's writers for a moment.
pub(crate) async fn tend_capture(pool: &Pool, name: &str, may_lock: bool) -> Result<()> {
    pool.query("SELECT @schema@.tend_capture($1, $2)::text", &[&name, &may_lock]).await.map(drop)
}
