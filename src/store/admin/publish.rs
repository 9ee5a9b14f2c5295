//! The statement behind `pgcourier publish`.

use std::collections::BTreeMap;

use anyhow::Result;
use tokio_postgres::types::{Json, Type};

use crate::postgres::Client;

pub(crate) enum Payload {
    Json(String),
    Bytes(Vec<u8>),
}

pub(crate) struct NewMessage {
    pub(crate) channel: String,
    pub(crate) payload: Payload,
    pub(crate) key: Option<String>,
    pub(crate) kind: Option<String>,
    pub(crate) headers: BTreeMap<String, String>,
    pub(crate) idempotency_key: Option<String>,
}

/// Returns a JSON object with the message's id, offset and epoch, and why it was suppressed if it was.
pub(crate) async fn publish(client: &Client, message: &NewMessage) -> Result<String> {
    let (call, payload) = match &message.payload {
        Payload::Json(text) => ("publish($1, convert_from($2, 'UTF8')::jsonb", text.as_bytes()),
        Payload::Bytes(bytes) => ("publish_bytes($1, $2", bytes.as_slice()),
    };
    let headers = (!message.headers.is_empty()).then_some(Json(&message.headers));
    let sql = format!(
        "SELECT json_strip_nulls(json_build_object('id', id, 'offset', channel_offset, 'epoch', epoch, 'suppressed', suppressed))::text
         FROM @schema@.{call}, key => $3, type => $4, headers => $5, idempotency_key => $6)"
    );
    let params = [
        (&message.channel as _, Type::TEXT),
        (&payload as _, Type::BYTEA),
        (&message.key as _, Type::TEXT),
        (&message.kind as _, Type::TEXT),
        (&headers as _, Type::JSONB),
        (&message.idempotency_key as _, Type::TEXT),
    ];
    Ok(client.ask(&sql, &params).await?[0].get(0))
}
