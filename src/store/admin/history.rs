//! A channel's history and keyed state, for the HTTP API.
//!
//! These queries differ from the client crate's in two ways. A read is limited in bytes as well as in
//! rows, and payloads pass through as the text that PostgreSQL prints.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use pgcourier_client::internal::{Access, Params};
use pgcourier_client::{Connections, Position};
use pgcourier_sinks::Message;
use serde::Deserialize;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use crate::store::row;

/// Stops after the row that takes the total past $1 bytes. A row that is larger than $1 by itself
/// comes without its payload.
static HISTORY: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT {} FROM (SELECT *, sum(size) OVER (ORDER BY ordinality) AS total
                         FROM @schema@.history($2, $3, $4, $5, $6, $7) WITH ORDINALITY) AS page
         WHERE total - size < $1 ORDER BY ordinality",
        row::columns_up_to("$1")
    )
});

/// Limited by $1 in the same way as [`HISTORY`].
///
/// The rows are first cut off by their stored (compressed) size, so that payloads which cannot fit
/// are never decompressed. The payload is appended to each entry as text, because `json_strip_nulls`
/// would also remove the nulls inside it. An empty channel still gives one row, with its position.
const STATE: &str = r#"
    WITH entries AS MATERIALIZED (
        SELECT ordinality, cursor,
               (SELECT left(json_strip_nulls(row_to_json(e))::text, -1) FROM (
                    SELECT key, type, headers, channel_offset AS offset, score,
                           to_char(expires_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') AS expires_at) AS e)
               || coalesce(',"data":' || payload::text,
                           ',"data_base64":"' || translate(encode(payload_bytes, 'base64'), E'\n', '') || '"') || '}' AS entry
        FROM (SELECT *, sum(packed) OVER (ORDER BY ordinality) AS total
              FROM @schema@.state($2, $3, $4, $5, $6, $7) WITH ORDINALITY,
                   coalesce(pg_column_size(payload), pg_column_size(payload_bytes)) AS packed) AS candidates
        WHERE total - packed < $1
    ), page AS (SELECT *, octet_length(entry) AS size, sum(octet_length(entry)) OVER (ORDER BY ordinality) AS total FROM entries)
    SELECT coalesce(size, 0) AS size, CASE WHEN size <= $1 THEN entry END, cursor, coalesce(at.top_offset, 0), at.epoch
    FROM (SELECT) AS one LEFT JOIN @schema@.positions(ARRAY[$2]) AS at ON at.top_offset > 0
    LEFT JOIN page ON total - size < $1 ORDER BY ordinality"#;

/// The optional arguments of the SQL function `history`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HistoryQuery {
    pub(crate) after_offset: Option<i64>,
    pub(crate) before_offset: Option<i64>,
    pub(crate) epoch: Option<String>,
    pub(crate) max_rows: Option<i32>,
    pub(crate) newest_first: Option<bool>,
}

/// The optional arguments of the SQL function `state`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StateQuery {
    key: Option<String>,
    after: Option<String>,
    pub(crate) max_rows: Option<i32>,
    order_by: Option<String>,
    epoch: Option<String>,
}

/// The result of a read that is limited in bytes.
pub(crate) enum Limited<T> {
    /// The rows up to the limit. They also end before any row that is over the limit by itself.
    Fits(T),
    /// The very first row is over the limit. Reading it needs a limit of this many bytes.
    Needs(i32),
}

/// Some of a channel's keys.
pub(crate) struct StateEntries {
    /// Each entry as a JSON object, separated by commas.
    pub(crate) json: String,
    /// The last entry's cursor.
    pub(crate) cursor: Option<String>,
    /// The channel's position, from the same snapshot.
    pub(crate) position: Position,
}

/// Reads messages from the channel's history.
pub(crate) async fn messages(
    connections: &Connections,
    channel: &str,
    query: &HistoryQuery,
    max_bytes: i32,
    access: Access,
) -> Result<Limited<Vec<Message>>> {
    let params: Params<'_> = &[
        (&max_bytes, Type::INT4),
        (&channel, Type::TEXT),
        (&query.after_offset, Type::INT8),
        (&query.before_offset, Type::INT8),
        (&query.epoch, Type::TEXT),
        (&query.max_rows, Type::INT4),
        (&query.newest_first, Type::BOOL),
    ];
    let rows = connections.read(&HISTORY, params, access).await?;
    decode_within(&rows, max_bytes, |rows| {
        rows.iter().map(|found| Ok(row::decode(row::values(found))?.0)).collect()
    })
}

/// Reads the channel's keys. A replica may answer.
pub(crate) async fn state(
    connections: &Connections,
    channel: &str,
    query: &StateQuery,
    max_bytes: i32,
) -> Result<Limited<StateEntries>> {
    let params: Params<'_> = &[
        (&max_bytes, Type::INT4),
        (&channel, Type::TEXT),
        (&query.key, Type::TEXT),
        (&query.after, Type::TEXT),
        (&query.max_rows, Type::INT4),
        (&query.order_by, Type::TEXT),
        (&query.epoch, Type::TEXT),
    ];
    let rows = connections.read(STATE, params, Access::Read).await?;
    decode_within(&rows, max_bytes, |rows| {
        let entries: Vec<&str> = rows.iter().filter_map(|row| row.get(1)).collect();
        let last = rows.last().context("the query returned no row")?;
        let position = Position { offset: last.get(3), epoch: last.get(4) };
        Ok(StateEntries { json: entries.join(","), cursor: last.get(2), position })
    })
}

/// The position after the channel's latest message, on the primary.
pub(crate) async fn latest_position(connections: &Connections, channel: &str) -> Result<Position> {
    let sql = "SELECT top_offset, epoch FROM @schema@.positions(ARRAY[$1]) WHERE top_offset > 0";
    let found = connections.read(sql, &[(&channel, Type::TEXT)], Access::ReadPrimary).await?.pop();
    Ok(found.map(|row| Position { offset: row.get(0), epoch: row.get(1) }).unwrap_or_default())
}

/// Decodes the rows before the first one that came without its payload.
fn decode_within<T>(
    rows: &[Row],
    max_bytes: i32,
    decode: impl FnOnce(&[Row]) -> Result<T>,
) -> Result<Limited<T>> {
    match rows.iter().position(|row| row.get::<_, i32>("size") > max_bytes) {
        Some(0) => Ok(Limited::Needs(rows[0].get("size"))),
        end => decode(&rows[..end.unwrap_or(rows.len())]).map(Limited::Fits),
    }
}
