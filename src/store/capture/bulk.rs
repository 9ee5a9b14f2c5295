//! Appending many messages with COPY; see `migrations/definitions/capture_append.sql`.

use std::pin::pin;

use anyhow::{Result, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use futures_util::SinkExt;
use jiff::Timestamp;
use pgcourier_sinks::{Message, Payload};
use serde_json::Value;
use tokio_postgres::types::{ToSql, Type};

use super::built::Built;
use crate::cursor::{Seq, Shard};
use crate::postgres::Client;
use crate::store::row::{self, JSON_EPOCH};

/// With fewer messages, the extra round trips cost more than COPY saves.
const MIN_MESSAGES: usize = 200;
const CHUNK_BYTES: usize = 64 << 10;

/// `created_at` is given because its default is volatile, which would make COPY insert one row at a time.
const COPY: &str = "
    COPY @schema@.stream (shard, seq, created_at, id, size, channel, key, type, headers, payload, payload_bytes, epoch,
                          async_commit)
    FROM STDIN (FORMAT binary)";
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const NULL: &[u8] = &[0xff; 4];

/// Messages that have been appended, and where.
pub(crate) struct Copied {
    messages: Built,
    /// Of those whose bytes we know as the stream will give them, in the order of shard and `seq`.
    places: Vec<Place>,
    /// In binary format.
    created_at: BytesMut,
}

pub(crate) struct Place {
    shard: Shard,
    pub(crate) seq: Seq,
    /// Where the message's fields start.
    start: usize,
}

impl Copied {
    pub(crate) fn bytes(&self) -> usize {
        self.messages.bytes() + size_of_val(&self.places[..])
    }

    pub(crate) fn places_in(&self, shard: Shard) -> &[Place] {
        let end = |shard| self.places.partition_point(|place| place.shard <= shard);
        &self.places[end(shard - 1)..end(shard)]
    }

    /// The same as [`row::decode`] makes of its row in the stream.
    pub(crate) fn decode(&self, place: &Place) -> Result<(Message, usize)> {
        let [id, size, _, channel, key, kind, headers, payload, payload_bytes] =
            self.messages.fields_at(place.start);
        let (shard, seq) = (place.shard.to_be_bytes(), place.seq.to_be_bytes());
        let (mut message, weight) = row::decode(|column| {
            let field = match row::COLUMNS[column] {
                "shard" => return Some(&shard[..]),
                "seq" => return Some(&seq[..]),
                "created_at" => return Some(&self.created_at[..]),
                "id" => id,
                "size" => size,
                "channel" => channel,
                "key" => key,
                "type" => kind,
                "headers" => headers,
                _ => NULL,
            };
            (field != NULL).then(|| &field[4..])
        })?;
        message.payload = Some(Payload::Json(json_text(payload, payload_bytes).concat().into()));
        Ok((message, weight))
    }
}

/// The JSON that is delivered of a message that [is printed](super::built::Message::is_printed), in parts.
fn json_text<'a>(payload: &'a [u8], payload_bytes: &'a [u8]) -> [&'a [u8]; 2] {
    // Binary jsonb has a version byte before its text. What is left of a position's room comes just before the
    // last two braces, where jsonb itself prints no space.
    match (payload_bytes, &payload[5..]) {
        (NULL, [json @ .., b'}', b'}']) => [json.trim_ascii_end(), b"}}"],
        (NULL, json) => [json, b""],
        (exact, _) => [&exact[4..], b""],
    }
}

pub(crate) fn suits(messages: &Built) -> bool {
    messages.len() >= MIN_MESSAGES && !messages.has_drafts()
}

/// Appends `messages`, which come from `tables`, in one transaction. That ends with `last`, a call of one of
/// our SQL functions. Also returns that call's result as text.
pub(crate) async fn append(
    client: &Client,
    messages: Built,
    tables: &[u32],
    column_types: &Value,
    last: &str,
) -> Result<(Copied, String)> {
    let work = async {
        client.batch("BEGIN").await?;
        let copied = copy(client, messages, tables, column_types).await?;
        Ok((copied, client.text_row(&format!("SELECT @schema@.{last}; COMMIT")).await?.remove(0)))
    };
    let result = work.await;
    if result.is_err() {
        // If this fails too, the connection is gone, and the first error says why.
        let _ = client.batch("ROLLBACK").await;
    }
    result
}

async fn copy(
    client: &Client,
    mut messages: Built,
    tables: &[u32],
    column_types: &Value,
) -> Result<Copied> {
    let channels =
        messages.fields().map(|(_, [_, _, _, channel, ..])| str::from_utf8(&channel[4..]));
    let channels = channels.collect::<Result<Vec<_>, _>>()?;
    let sql = "SELECT * FROM @schema@.begin_copy($1, $2, $3)";
    let row = client.query_one(sql, &[&channels, &tables, column_types]).await?;
    let (shards, seqs): (Vec<i16>, Vec<i64>) = (row.get("shards"), row.get("seqs"));
    let mut created_at = BytesMut::new();
    row.get::<_, Timestamp>("created_at")
        .to_sql(&Type::TIMESTAMPTZ, &mut created_at)
        .map_err(anyhow::Error::from_boxed)?;

    let mut sink = pin!(client.raw.copy_in::<_, Bytes>(&client.prepared(COPY).await?).await?);
    let mut chunk = BytesMut::from(HEADER);
    let as_text: bool = row.get("as_text");
    let (rows, mut places) =
        (messages.fields().zip(&messages.printed), Vec::with_capacity(seqs.len()));
    for (((start, fields), is_printed), (shard, seq)) in rows.zip(shards.into_iter().zip(seqs)) {
        places.extend(is_printed.then_some(Place { shard, seq, start }));
        let [id, size, _, channel, key, kind, headers, payload, payload_bytes] = fields;
        chunk.put_i16(13);
        for value in [&shard.to_be_bytes()[..], &seq.to_be_bytes(), &created_at] {
            put_field(&mut chunk, &[value]);
        }
        [id, size, channel, key, kind, headers].iter().for_each(|field| chunk.put_slice(field));
        if as_text && *is_printed {
            chunk.put_slice(NULL);
            put_field(&mut chunk, &json_text(payload, payload_bytes));
            put_field(&mut chunk, &[JSON_EPOCH.as_bytes()]);
        } else {
            [payload, payload_bytes, NULL].iter().for_each(|field| chunk.put_slice(field));
        }
        // `async_commit` is false: both callers commit synchronously.
        put_field(&mut chunk, &[&[0]]);
        if chunk.len() >= CHUNK_BYTES {
            sink.send(
                std::mem::replace(&mut chunk, BytesMut::with_capacity(CHUNK_BYTES * 9 / 8))
                    .freeze(),
            )
            .await?;
        }
    }
    chunk.put_i16(-1);
    sink.send(chunk.freeze()).await?;
    ensure!(sink.finish().await? == messages.len() as u64, "COPY did not take every message");
    places.sort_unstable_by_key(|place| (place.shard, place.seq));
    messages.shrink();
    Ok(Copied { messages, places, created_at })
}

fn put_field(chunk: &mut BytesMut, parts: &[&[u8]]) {
    chunk.put_u32(parts.iter().map(|part| part.len() as u32).sum());
    parts.iter().for_each(|part| chunk.put_slice(part));
}
