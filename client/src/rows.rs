//! Decoding the rows that the SQL functions return.

use tokio_postgres::Row;
use tokio_postgres::types::Json as Jsonb;

use crate::error::Error;
use crate::payload::{Data, Headers};
use crate::reply::{Entry, Message, Outcome, Position, Suppressed};

/// Reads the JSON column `name`, or if that is null, the `bytea` column `<name>_bytes`.
fn data(row: &Row, name: &str) -> Result<Option<Data>, Error> {
    let bytes = row.try_get::<_, Option<_>>(&*format!("{name}_bytes"))?.map(Data::Bytes);
    Ok(row.try_get::<_, Option<_>>(name)?.map(|Jsonb(json)| Data::Json(json)).or(bytes))
}

fn headers(row: &Row) -> Result<Headers, Error> {
    Ok(row.try_get::<_, Option<Jsonb<Headers>>>("headers")?.map(|json| json.0).unwrap_or_default())
}

pub(crate) fn outcome(row: &Row) -> Result<Outcome, Error> {
    let position = |column| {
        row.get::<_, Option<i64>>(column).map(|offset| Position { offset, epoch: row.get("epoch") })
    };
    let suppressed = row.get::<_, Option<&str>>("suppressed").and_then(Suppressed::named);
    let current = match suppressed {
        Some(Suppressed::PositionMismatch) => {
            data(row, "current_payload")?.zip(position("current_offset"))
        }
        _ => None,
    };
    Ok(Outcome { id: row.get("id"), position: position("channel_offset"), suppressed, current })
}

pub(crate) fn entry(row: &Row) -> Result<Option<Entry>, Error> {
    let Some(payload) = data(row, "payload")? else { return Ok(None) };
    Ok(Some(Entry {
        key: row.get("key"),
        payload,
        kind: row.get("type"),
        headers: headers(row)?,
        offset: row.get("channel_offset"),
        score: row.get("score"),
        expires_at: row.try_get("expires_at")?,
        cursor: row.get("cursor"),
    }))
}

pub(crate) fn message(row: &Row) -> Result<Message, Error> {
    Ok(Message {
        id: row.get("id"),
        position: Position { offset: row.get("channel_offset"), epoch: row.get("epoch") },
        key: row.get("key"),
        kind: row.get("type"),
        headers: headers(row)?,
        payload: data(row, "payload")?,
        previous: data(row, "previous")?,
        time: row.get("created_at"),
    })
}
