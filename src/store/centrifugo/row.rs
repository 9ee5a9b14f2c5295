//! Decoding a row of a Centrifugo table into a [`Message`].

use std::collections::BTreeMap;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use pgcourier_sinks::{Message, Payload};
use tokio_postgres::types::Type;
use uuid::{Uuid, uuid};

use crate::store::row::{OVERHEAD, Values, typed};

/// A table has either `key` and `removed`, or `kind`. Only our queries have `size`.
pub(crate) const COLUMNS: [&str; 17] = [
    "shard_id",
    "id",
    "channel",
    "channel_offset",
    "epoch",
    "key",
    "kind",
    "removed",
    "created_at",
    "tags",
    "client_id",
    "user_id",
    "conn_info",
    "chan_info",
    "data",
    "prev_data",
    "size",
];

/// The namespace of the UUIDs that we derive as message ids. Consumers deduplicate by those ids, so
/// it must never change.
const NAMESPACE: Uuid = uuid!("6f1b0c5e-9a44-4c0b-8f0e-2d7c53a1b9e6");

/// `binary` says whether the table's data is `bytea` rather than `jsonb`.
pub(super) fn decode(binary: bool, value: Values<'_, '_>) -> Result<(Message, usize)> {
    let text = |column| {
        typed::<Option<String>>(value(column), &Type::TEXT)
            .map(|text| text.filter(|text| !text.is_empty()))
    };
    let data = |column| match binary {
        true => value(column).map(|bytes| Payload::Binary(Bytes::copy_from_slice(bytes))),
        false => Some(Payload::Json(Bytes::copy_from_slice(value(column)?.get(1..)?))),
    };
    let mut message = Message::default();
    message.shard = typed::<i16>(value(0), &Type::INT2)?.try_into()?;
    message.seq = typed(value(1), &Type::INT8)?;
    message.channel = typed(value(2), &Type::TEXT)?;
    message.offset = Some(typed(value(3), &Type::INT8)?).filter(|offset| *offset > 0);
    (message.epoch, message.key) = (text(4)?, text(5)?);
    message.kind = typed::<Option<i16>>(value(6), &Type::INT2)?.map(|kind| match kind {
        0 => "publication".into(),
        1 => "join".into(),
        2 => "leave".into(),
        other => other.to_string(),
    });
    message.removed = typed::<Option<bool>>(value(7), &Type::BOOL)? == Some(true);
    message.time = typed(value(8), &Type::TIMESTAMPTZ)?;
    message.headers = tags(value(9).and_then(|tags| tags.get(1..)));
    let info = |column| {
        data(column).map(|info| match info {
            Payload::Json(text) => String::from_utf8_lossy(&text).into_owned(),
            Payload::Binary(bytes) => BASE64_STANDARD.encode(bytes),
        })
    };
    let client = [
        ("client-id", text(10)?),
        ("user-id", text(11)?),
        ("conn-info", info(12)),
        ("chan-info", info(13)),
    ];
    let client =
        client.into_iter().filter_map(|(name, value)| Some((format!("centrifugo-{name}"), value?)));
    message.headers.extend(client);
    (message.payload, message.previous) = (data(14).filter(|_| !message.removed), data(15));
    // After a restore, a new row can get the id that a lost row had. The time tells them apart.
    let row = format!("{} {} {}", message.seq, message.time.as_microsecond(), message.channel);
    message.id = Uuid::new_v5(&NAMESPACE, row.as_bytes());
    let size = match typed::<Option<i32>>(value(16), &Type::INT4)? {
        Some(size) => usize::try_from(size)?,
        None => (0..16).filter_map(value).map(<[u8]>::len).sum(),
    };
    Ok((message, size + OVERHEAD))
}

/// The Centrifugo server writes tags as an object of strings, but its SQL functions accept any JSON.
fn tags(json: Option<&[u8]>) -> BTreeMap<String, String> {
    let Some(json) = json.filter(|json| json != b"null") else { return BTreeMap::new() };
    match serde_json::from_slice::<BTreeMap<String, &serde_json::value::RawValue>>(json) {
        Ok(tags) => tags
            .into_iter()
            .map(|(name, value)| {
                (name, serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().into()))
            })
            .collect(),
        Err(_) => [("centrifugo-tags".into(), String::from_utf8_lossy(json).into())].into(),
    }
}
