//! The record that Debezium's outbox router makes of an event: `aggregateid` as the key, and the payload as
//! the value. A message that was published with a SQL function is taken for such an event too.

use std::sync::Arc;

use bytes::Bytes;
use pgcourier_sinks::{Message, Payload, Rejection};

use super::catalog::Column;
use super::column::{ColumnType, Stored};
use super::converter::{Converters, Role, Serializer};
use super::encoder::Unsent;
use super::options::Options;
use super::schema::{Datum, Kind, Schema};

pub(super) struct Outbox {
    pub(super) columns: Option<[Column; 2]>,
    /// For a key that the column `aggregateid` can hold.
    typed_key: Option<(ColumnType, Serializer)>,
    text_key: Serializer,
    text_value: Serializer,
    bytes_value: Serializer,
}

impl Outbox {
    /// Without `columns`, the key and the payload are optional strings.
    pub(super) fn new(
        columns: Option<[Column; 2]>,
        converters: &Converters,
        options: &Options,
    ) -> Result<Self, Rejection> {
        let [key, payload] = [0, 1].map(|at| ColumnType::of(&columns.as_ref()?[at], options));
        let value = |kind: Kind| {
            let fits = |schema: &Schema| {
                std::mem::discriminant(&schema.kind) == std::mem::discriminant(&kind)
            };
            let own = payload.clone().map(|(_, schema)| schema).filter(fits);
            converters.serializer(Role::Value, own.unwrap_or_else(|| Schema::of(kind).optional()))
        };
        let typed_key =
            key.map(|(kind, schema)| Ok((kind, converters.serializer(Role::Key, schema)?)));
        Ok(Self {
            typed_key: typed_key.transpose()?,
            text_key: converters.serializer(Role::Key, Schema::of(Kind::String).optional())?,
            text_value: value(Kind::String)?,
            bytes_value: value(Kind::Bytes)?,
            columns,
        })
    }

    /// `None` is a null key. A message without a key of its own has the rest of its channel for one.
    pub(super) async fn key(
        &self,
        topic: &Arc<str>,
        message: &Message,
    ) -> Result<Option<Bytes>, Unsent> {
        if message.notes.as_ref().is_some_and(|notes| notes.null_key) {
            return Ok(None);
        }
        let rest = || message.channel.split_once(':').map_or(&*message.channel, |(_, rest)| rest);
        let key = message.key.as_deref().unwrap_or_else(rest);
        let typed = self.typed_key.as_ref();
        let typed = typed.and_then(|(kind, serializer)| {
            Some((serializer, kind.convert(Stored::Text(key), &mut false)?))
        });
        let (serializer, datum) = typed.unwrap_or((&self.text_key, Datum::Text(key.into())));
        serializer.serialize(topic, &datum, key.len() + 2).await.map(Some)
    }

    /// The value and its media type. `None` is a null value.
    pub(super) async fn value(
        &self,
        topic: &Arc<str>,
        message: &Message,
        options: &Options,
    ) -> Result<Option<(Bytes, &'static str)>, Unsent> {
        let is_null = message.notes.as_ref().is_some_and(|notes| notes.null_payload);
        let Some(payload) = message.payload.as_ref().filter(|_| !is_null) else { return Ok(None) };
        let is_text =
            message.headers.get("content-type").is_some_and(|kind| kind.starts_with("text/"));
        let (serializer, datum) = match (payload, str::from_utf8(payload.bytes())) {
            (Payload::Json(json), _) if options.expands_json_payload => {
                return Ok(Some((json.clone(), "application/json")));
            }
            (_, Ok(text))
                if is_text && options.empty_payload_is_tombstone && text.trim().is_empty() =>
            {
                return Ok(None);
            }
            (_, Ok(text)) if is_text || matches!(payload, Payload::Json(_)) => {
                (&self.text_value, Datum::Text(text.into()))
            }
            _ => (&self.bytes_value, Datum::Bytes(payload.bytes().to_vec())),
        };
        let body = serializer.serialize(topic, &datum, payload.bytes().len() * 5 / 4).await?;
        Ok(Some((body, serializer.content_type())))
    }
}
