//! Building the message for a row of an outbox table. The result must be what `describe_outbox_row` in
//! `migrations/definitions/capture.sql` gives.

use serde::de::IgnoredAny;
use serde_json::json;
use uuid::Uuid;

use super::message::MAX_NAME_BYTES;
use super::table::{MAX_STRUCTURED_BYTES, PayloadType, Roles, Row, Table};
use super::value::{Encoding, is_plain_json, write_string};
use crate::postgres::pgoutput::Value;
use crate::store::capture::built::{Built, Message};

impl Roles {
    /// Whether the message needs this column.
    pub(super) fn uses(&self, column: usize) -> bool {
        match *self {
            Self::Found { id, aggregate_type, aggregate_id, kind, payload } => {
                [id, aggregate_type, aggregate_id, payload].contains(&column)
                    || kind == Some(column)
            }
            Self::Broken => true,
        }
    }
}

/// What a draft must say beside the row: how the payload's column is typed now.
pub(super) fn draft_fields(table: &Table) -> serde_json::Value {
    match table.outbox {
        Some(Roles::Found { payload, .. }) => {
            json!({"spec": {"payload_type": table.columns[payload].payload_type}})
        }
        _ => json!({"spec": {}}),
    }
}

/// Adds nothing and returns `None` if the row must go to the server as a draft. `row` is scratch space.
pub(super) fn add_finished(
    out: &mut Built,
    table: &Table,
    roles: &Roles,
    values: &[Value<'_>],
    row: &mut Row,
) -> Option<()> {
    let Roles::Found { id, aggregate_type, aggregate_id, kind, payload } = *roles else {
        return None;
    };
    let exact = match (table.columns[payload].payload_type, *values.get(payload)?) {
        (Some(kind), Value::Text(bytes)) => Some((kind, table.text(bytes)?)),
        _ => None,
    };
    row.fill(table, values, |at| roles.uses(at) && (at != payload || exact.is_none()));
    // The server would print a `json` value in its own way.
    let text_of =
        |at: usize| row.text_of(at).filter(|_| table.columns[at].encoding != Some(Encoding::Json));
    let (id, key) = (text_of(id)?, text_of(aggregate_id)?.unwrap_or_default());
    let kind = kind.map_or(Some(None), text_of)?.unwrap_or_default();
    let channel = [&text_of(aggregate_type)?.unwrap_or_default(), ":", &key].concat();
    if channel.len().max(kind.len()) > MAX_NAME_BYTES {
        return None;
    }

    let mut headers = Vec::with_capacity(64);
    headers.push(b'{');
    if let Some(id) = &id {
        headers.extend_from_slice(br#""id": "#);
        write_string(id, &mut headers);
    }
    let decoded;
    let (json, bytes) = match exact {
        None => (Some(row.json_of(payload)?), None),
        Some((PayloadType::LargeObject, _)) => return None,
        Some((PayloadType::Bytes, text)) => {
            decoded = from_hex(text)?;
            (None, Some(&decoded[..]))
        }
        Some((_, text)) if text.len() > MAX_STRUCTURED_BYTES => return None,
        Some((PayloadType::Text, text)) if serde_json::from_str::<IgnoredAny>(text).is_err() => {
            headers.extend_from_slice(if id.is_some() { b", " } else { b"" });
            headers.extend_from_slice(br#""content-type": "text/plain; charset=utf-8""#);
            (None, Some(text.as_bytes()))
        }
        Some((_, text)) => is_plain_json(text).then_some((Some(text), Some(text.as_bytes())))?,
    };
    headers.push(b'}');
    out.push(Message {
        id: id.map(|id| message_id(&table.name, &id)),
        channel: Some(&channel),
        key: Some(&*key).filter(|key| !key.is_empty()),
        kind: Some(&*kind).filter(|kind| !kind.is_empty()),
        headers: Some(&headers),
        payload: json.map(str::as_bytes),
        payload_bytes: bytes,
        is_printed: json.is_some() && table.columns[payload].encoding != Some(Encoding::Json),
        ..Message::default()
    });
    Some(())
}

/// The row's id if that is a UUID, and otherwise one derived from it. Brokers store these, so the
/// derivation must never change.
fn message_id(capture: &str, id: &str) -> Uuid {
    let hyphenated = Uuid::try_parse(id).ok().filter(|_| id.len() == 36);
    hyphenated.unwrap_or_else(|| {
        let hash = openssl::sha::sha256([capture, ":", id].concat().as_bytes());
        Uuid::from_bytes(std::array::from_fn(|at| hash[at]))
    })
}

/// Decodes a `bytea`'s text, such as `\x00ff`. The server is left to judge one that may be too large.
fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digits =
        text.strip_prefix("\\x").filter(|digits| digits.len() <= 2 * MAX_STRUCTURED_BYTES)?;
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    digits
        .as_bytes()
        .chunks_exact(2)
        .map(|pair| Some(digit(pair[0])? << 4 | digit(pair[1])?))
        .collect()
}
