//! `/v1/channels/{channel}/history` and `/state`. Pages are bounded in rows and in bytes, and
//! payloads pass through as the text that PostgreSQL prints.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use pgcourier_client::internal::Access;
use pgcourier_sinks::{Format, Message};
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use super::error::json;
use super::{Api, ApiError};
use crate::store::row;

const PAGE_BYTES: i32 = 256 << 10;
const MAX_ROWS: i32 = 1000;

/// Both queries stop after the row that passes $1 bytes, and leave out a payload larger than that.
static HISTORY: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT {} FROM (SELECT *, sum(size) OVER (ORDER BY ordinality) AS total
                         FROM @schema@.history($2, $3, $4, $5, $6, $7) WITH ORDINALITY) AS page
         WHERE total - size < $1 ORDER BY ordinality",
        row::columns_up_to("$1")
    )
});

/// A first cut by the stored size spares unpacking what cannot fit. The payload is joined on as
/// text, since stripping nulls would reach inside it.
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

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Range {
    pub(super) after_offset: Option<i64>,
    pub(super) before_offset: Option<i64>,
    pub(super) epoch: Option<String>,
    pub(super) max_rows: Option<i32>,
    pub(super) newest_first: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StateQuery {
    key: Option<String>,
    after: Option<String>,
    max_rows: Option<i32>,
    order_by: Option<String>,
    epoch: Option<String>,
}

/// A body, and what it counts against until the client has taken it.
struct ResponseBody {
    body: Vec<u8>,
    _permit: Option<OwnedSemaphorePermit>,
}

pub(super) fn response_body(body: Vec<u8>, _permit: Option<OwnedSemaphorePermit>) -> Bytes {
    Bytes::from_owner(ResponseBody { body, _permit })
}

impl AsRef<[u8]> for ResponseBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

pub(super) fn page_size(asked: Option<i32>) -> Result<i32, ApiError> {
    Some(asked.unwrap_or(100)).filter(|rows| (1..=MAX_ROWS).contains(rows)).ok_or_else(|| {
        ApiError::new(StatusCode::BAD_REQUEST, format!("max_rows must be 1 to {MAX_ROWS}"))
    })
}

/// A row that is larger than a page comes alone, with a permit.
async fn fetch(
    api: &Api,
    sql: &str,
    params: &[(&(dyn ToSql + Sync), Type)],
    access: Access,
) -> Result<(Vec<Row>, Option<OwnedSemaphorePermit>), ApiError> {
    let (mut bytes, mut permit) = (PAGE_BYTES, None);
    loop {
        let mut rows = api
            .channels
            .read(sql, &[&[(&bytes as _, Type::INT4)], params].concat(), access)
            .await?;
        match rows.iter().position(|row| row.get::<_, i32>("size") > bytes) {
            Some(0) => bytes = rows[0].get("size"),
            cut => {
                rows.truncate(cut.unwrap_or(usize::MAX));
                return Ok((rows, permit));
            }
        }
        if permit.is_none() {
            let turn = tokio::time::timeout(
                Duration::from_secs(2),
                api.large_rows.clone().acquire_owned(),
            )
            .await;
            permit = Some(
                turn.ok()
                    .and_then(Result::ok)
                    .ok_or_else(|| ApiError::unavailable("too many large rows are being read"))?,
            );
        }
    }
}

pub(super) async fn read_history(
    api: &Api,
    channel: &str,
    range: &Range,
    access: Access,
) -> Result<(Vec<Message>, Option<OwnedSemaphorePermit>), ApiError> {
    let params = [
        (&channel as _, Type::TEXT),
        (&range.after_offset as _, Type::INT8),
        (&range.before_offset as _, Type::INT8),
        (&range.epoch as _, Type::TEXT),
        (&page_size(range.max_rows)? as _, Type::INT4),
        (&range.newest_first as _, Type::BOOL),
    ];
    let (rows, permit) = fetch(api, &HISTORY, &params, access).await?;
    let messages = rows.iter().map(|found| Ok(row::decode(row::values(found))?.0));
    Ok((messages.collect::<anyhow::Result<_>>()?, permit))
}

pub(super) fn read_permit(api: &Api) -> Result<OwnedSemaphorePermit, ApiError> {
    api.reads
        .clone()
        .try_acquire_owned()
        .map_err(|_| ApiError::unavailable("too many requests are under way"))
}

pub(super) async fn history(
    State(api): State<Arc<Api>>,
    channel: Result<Path<String>, PathRejection>,
    range: Result<Query<Range>, QueryRejection>,
) -> Result<Response, ApiError> {
    let _read = read_permit(&api)?;
    let (messages, permit) = read_history(&api, &channel?, &range?.0, Access::Read).await?;
    let envelopes: Vec<_> =
        messages.iter().map(|message| Format::Envelope.body(message).into_owned()).collect();
    let body = [&b"{\"publications\":["[..], &envelopes.join(&b","[..]), b"]}"].concat();
    Ok(json(response_body(body, permit)))
}

pub(super) async fn state(
    State(api): State<Arc<Api>>,
    channel: Result<Path<String>, PathRejection>,
    keys: Result<Query<StateQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let (_read, Path(channel), Query(keys)) = (read_permit(&api)?, channel?, keys?);
    let params = [
        (&channel as _, Type::TEXT),
        (&keys.key as _, Type::TEXT),
        (&keys.after as _, Type::TEXT),
        (&page_size(keys.max_rows)? as _, Type::INT4),
        (&keys.order_by as _, Type::TEXT),
        (&keys.epoch as _, Type::TEXT),
    ];
    let (rows, permit) = fetch(&api, STATE, &params, Access::Read).await?;
    let entries: Vec<&str> = rows.iter().filter_map(|row| row.get(1)).collect();
    let last = &rows[rows.len() - 1];
    let [cursor, epoch] =
        [2, 4].map(|column| serde_json::Value::from(last.get::<_, Option<&str>>(column)));
    let offset: i64 = last.get(3);
    let body = format!(
        "{{\"offset\":{offset},\"epoch\":{epoch},\"cursor\":{cursor},\"entries\":[{}]}}",
        entries.join(",")
    );
    Ok(json(response_body(body.into_bytes(), permit)))
}
