//! Reading the column types that `migrations/definitions/capture_types.sql` records.

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use crate::postgres::Pool;

/// A row of `capture_versions`.
#[derive(Clone)]
pub(crate) struct Version {
    /// The `source.types` of the changes that have it.
    pub(crate) id: i64,
    /// The lowest `source.position` that has it.
    pub(crate) since: i64,
    pub(crate) columns: Arc<Value>,
    pub(crate) database: String,
}

/// A capture's versions in order. The table's present columns come last, for a capture that has changes from
/// the first release and none since.
pub(crate) async fn versions(pool: &Pool, capture: &str) -> Result<Vec<Version>> {
    let sql = "
        SELECT @schema@.types_id(columns), since, columns, current_database()::text
        FROM (SELECT lower(positions), columns FROM @schema@.capture_versions WHERE capture = $1
              UNION ALL
              SELECT 9223372036854775807, @schema@.current_column_types(spec, relation) FROM @schema@.captures WHERE name = $1)
             AS versions (since, columns)
        ORDER BY since";
    let rows = pool.query(sql, &[&capture]).await?;
    Ok(Vec::from_iter(rows.iter().map(|row| Version {
        id: row.get(0),
        since: row.get(1),
        columns: Arc::new(row.get(2)),
        database: row.get(3),
    })))
}

pub(crate) async fn of_outboxes(pool: &Pool) -> Result<Option<Value>> {
    Ok(pool.query_one("SELECT @schema@.outbox_column_types()", &[]).await?.get(0))
}
