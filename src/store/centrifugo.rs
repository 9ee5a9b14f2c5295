//! Centrifugo's stream tables, which are only ever read.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use pgcourier_sinks::{Message, Payload};
use serde_json::Value;
use tokio_postgres::types::Type;
use uuid::{Uuid, uuid};

use super::row::{OVERHEAD, typed};
use super::stream::{owed_rows, within_bytes};
use crate::postgres::{Client, Fatal};

/// A table has either `key` and `removed`, or `kind`. Only our queries have `size`.
pub(super) const COLUMNS: [&str; 17] = [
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

/// Message ids are derived under this. Consumers deduplicate by them, so it must never change.
const NAMESPACE: Uuid = uuid!("6f1b0c5e-9a44-4c0b-8f0e-2d7c53a1b9e6");

const DESCRIBE: &str = "
    SELECT format('%I.%I', nspname, relname), relname::text,
           (SELECT jsonb_object_agg(attname, atttypid::regtype) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
           format('%I.%I', nspname, regexp_replace(relname, '_map_stream$', '_map') || '_shard_lock'),
           (SELECT reset_val = 'off' FROM pg_settings WHERE name = 'synchronous_commit')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";

pub(crate) struct Centrifugo {
    /// Qualified and quoted.
    pub(crate) table: String,
    /// The channel on which every publish notifies.
    pub(crate) notify: String,
    /// The counterpart of the stream's read, with the same parameters.
    pub(super) read: String,
    /// Gives the number of shards, with those that only old rows still name.
    pub(crate) count_shards: String,
    binary: bool,
}

impl Centrifugo {
    /// Finds `name` by the role's own `search_path`.
    pub(crate) async fn find(client: &Client, name: &str) -> Result<Self> {
        let found = client.raw.query_typed(DESCRIBE, &[(&name, Type::TEXT)]).await?;
        let found = found.first().with_context(|| {
            format!("there is no table {name}; Centrifugo makes it when it starts with a postgres broker")
        })?;
        let (table, bare, columns, shard_lock): (String, &str, Value, &str) =
            (found.get(0), found.get(1), found.get(2), found.get(3));
        let is_map = columns.get("key").is_some();
        let (own, absent) = match is_map {
            true => ("key, NULL::smallint, removed", &["kind", "size"][..]),
            false => ("NULL::text, kind, false", &["key", "removed", "size"][..]),
        };
        if let Some(lacking) =
            COLUMNS.iter().find(|name| !absent.contains(name) && columns.get(name).is_none())
        {
            bail!(Fatal::new(
                format!(
                    "{table} is not a stream table of Centrifugo 6.9: it has no column {lacking}"
                ),
                "set table to cf_stream, cf_map_stream, cf_binary_stream or cf_binary_map_stream, with your prefix"
            ));
        }
        let binary = columns["data"] == "bytea";
        let as_text = if binary { "" } else { "::text" };
        let asynchronous: bool = found.get(4);
        let selected = format!(
            "shard_id, id, channel, channel_offset, epoch, {own}, created_at, tags, client_id, user_id,
             conn_info, chan_info, CASE WHEN size <= $5 THEN data END,
             CASE WHEN size <= $5 THEN prev_data END, size, {asynchronous}"
        );
        let rows = format!(
            "SELECT *, octet_length(concat(channel, tags, conn_info, chan_info))
                 + coalesce(octet_length(data{as_text}), 0) + coalesce(octet_length(prev_data{as_text}), 0) AS size
             FROM {table}"
        );
        let read = within_bytes(&selected, &owed_rows(&rows, "shard_id", "id"));
        let count_shards = format!(
            "SELECT greatest((SELECT count(*) FROM {shard_lock}), (SELECT max(shard_id) + 1 FROM {table}))::integer"
        );
        Ok(Self { notify: format!("{bare}_notify"), table, read, count_shards, binary })
    }

    pub(super) fn decode<'a>(
        &self,
        value: impl Fn(usize) -> Option<&'a [u8]>,
    ) -> Result<(Message, usize)> {
        let text = |column| {
            typed::<Option<String>>(value(column), &Type::TEXT)
                .map(|text| text.filter(|text| !text.is_empty()))
        };
        let data = |column| match self.binary {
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
        let client = client
            .into_iter()
            .filter_map(|(name, value)| Some((format!("centrifugo-{name}"), value?)));
        message.headers.extend(client);
        (message.payload, message.previous) = (data(14).filter(|_| !message.removed), data(15));
        // The time tells apart rows that got the same id before and after a restore.
        let row = format!("{} {} {}", message.seq, message.time.as_microsecond(), message.channel);
        message.id = Uuid::new_v5(&NAMESPACE, row.as_bytes());
        let size = match typed::<Option<i32>>(value(16), &Type::INT4)? {
            Some(size) => usize::try_from(size)?,
            None => (0..16).filter_map(&value).map(<[u8]>::len).sum(),
        };
        Ok((message, size + OVERHEAD))
    }
}

/// The server writes an object of strings, but its SQL functions take any JSON.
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
