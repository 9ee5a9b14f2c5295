//! Publishing the existing rows of a captured table, one step at a time. The work is done by
//! `backfill_step` in `migrations/definitions/capture_setup.sql`.
//!
//! [`step`] uses a prepared statement, so the connection must not be a transaction pooler's.

use anyhow::Result;
use tokio_postgres::types::Type;

use crate::postgres::Client;

/// How far a backfill has got.
pub(crate) struct Step {
    /// The rows published since the backfill began, including those of an interrupted command.
    pub(crate) published: u64,
    pub(crate) finished: bool,
}

/// Estimates the rows in the captured table and its partitions, from PostgreSQL's statistics.
pub(crate) async fn estimate_rows(client: &Client, capture: &str) -> Result<u64> {
    let sql = "
        SELECT coalesce(sum(greatest(reltuples, pg_stat_get_live_tuples(t.oid))), 0)::bigint
        FROM @schema@.captures c, pg_class t
        WHERE c.name = $1 AND t.relkind = 'r'
          AND (t.oid = c.relation OR t.oid IN (SELECT relid FROM pg_partition_tree(c.relation)))";
    Ok(client.ask(sql, &[(&capture, Type::TEXT)]).await?[0].get::<_, i64>(0) as u64)
}

/// Publishes up to `max_rows` more rows, and starts a backfill if none is in progress.
///
/// Fails with a lock error if the application has locked one of those rows.
pub(crate) async fn step(client: &Client, capture: &str, max_rows: i32) -> Result<Step> {
    let sql = "SELECT * FROM @schema@.backfill_step($1, $2)";
    let row = client.query_one(sql, &[&capture, &max_rows]).await?;
    Ok(Step { published: row.get::<_, i64>(0) as u64, finished: row.get(1) })
}
