//! Messages for captured rows, collected as a value of the SQL type `built_message[]`.
//!
//! They are written straight in PostgreSQL's binary format, so that a batch is one allocation.

use std::error::Error;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::{BufMut, BytesMut};
use serde_json::{Value, json};
use tokio_postgres::types::{IsNull, Kind, ToSql, Type, to_sql_checked};
use uuid::Uuid;

/// Gives the values for [`Built::set_positions`].
pub(crate) const TAKE_POSITIONS: &str = "SELECT @schema@.take_positions($1)";

/// Stands for a `source.position` in a payload, and has room for any `bigint`. Positions are taken only
/// just before the append, because a later change of a row must have a higher one, whoever appends it.
pub(crate) const POSITION_ROOM: &[u8] = &[b' '; 19];

#[derive(Default)]
pub(crate) struct Message<'a> {
    /// A random one if there is none.
    pub(crate) id: Option<Uuid>,
    /// For a backfill, the version of the row that was read.
    pub(crate) row_version: Option<i64>,
    /// `None` makes it a draft; see `migrations/definitions/capture_append.sql`.
    pub(crate) channel: Option<&'a str>,
    pub(crate) key: Option<&'a str>,
    pub(crate) kind: Option<&'a str>,
    /// JSON, like `payload`.
    pub(crate) headers: Option<&'a [u8]>,
    pub(crate) payload: Option<&'a [u8]>,
    pub(crate) payload_bytes: Option<&'a [u8]>,
    /// Where in `payload` each [`POSITION_ROOM`] starts.
    pub(crate) positions: &'a [usize],
}

#[derive(Default)]
pub(crate) struct Built {
    elements: Vec<u8>,
    count: usize,
    has_drafts: bool,
    /// Where in `elements` each [`POSITION_ROOM`] starts.
    positions: Vec<usize>,
    /// Captures' column types, each with the index in `positions` from which they apply.
    column_types: Vec<(String, Arc<Value>, usize)>,
}

impl Built {
    pub(crate) fn len(&self) -> usize {
        self.count
    }

    pub(crate) fn bytes(&self) -> usize {
        self.elements.len()
    }

    pub(crate) fn has_drafts(&self) -> bool {
        self.has_drafts
    }

    /// Says that the next message, and all later ones of `capture`, have these column types.
    pub(crate) fn declare(&mut self, capture: &str, column_types: &Arc<Value>) {
        self.column_types.push((capture.into(), column_types.clone(), self.positions.len()));
    }

    pub(crate) fn push(&mut self, message: Message<'_>) {
        let Message { id, row_version, headers, payload, payload_bytes, positions, .. } = message;
        let [channel, key, kind] =
            [message.channel, message.key, message.kind].map(|text| text.map(str::as_bytes));
        let parts = [channel, key, kind, headers, payload, payload_bytes];
        let size: usize = parts.iter().flatten().map(|part| part.len()).sum();
        let start = self.elements.len();
        // The element's length, which is filled in below, and its number of fields.
        self.elements.put_u32(0);
        self.elements.put_u32(9);
        self.field(&Type::UUID, Some(id.unwrap_or_else(Uuid::new_v4).as_bytes()));
        self.field(&Type::INT4, Some(&(size as i32).to_be_bytes()));
        self.field(&Type::INT8, row_version.map(i64::to_be_bytes).as_ref().map(|it| &it[..]));
        for text in [channel, key, kind] {
            self.field(&Type::TEXT, text);
        }
        self.field(&Type::JSONB, headers);
        self.field(&Type::JSONB, payload);
        let payload_start = self.elements.len() - payload.map_or(0, <[u8]>::len);
        self.positions.extend(positions.iter().map(|offset| payload_start + offset));
        self.field(&Type::BYTEA, payload_bytes);
        let length = (self.elements.len() - start - 4) as u32;
        self.elements[start..start + 4].copy_from_slice(&length.to_be_bytes());
        self.count += 1;
        self.has_drafts |= channel.is_none();
    }

    fn field(&mut self, kind: &Type, value: Option<&[u8]>) {
        self.elements.put_u32(kind.oid());
        let Some(value) = value else { return self.elements.put_i32(-1) };
        // Binary jsonb is a version byte and then the text.
        let version: &[u8] = if *kind == Type::JSONB { &[1] } else { &[] };
        self.elements.put_u32((version.len() + value.len()) as u32);
        self.elements.extend_from_slice(version);
        self.elements.extend_from_slice(value);
    }

    pub(crate) fn positions_needed(&self) -> i32 {
        self.positions.len() as i32
    }

    /// Writes `values` into the payloads. Returns the `column_types` argument of `append_built`.
    pub(crate) fn set_positions(&mut self, values: &[i64]) -> Result<Value> {
        ensure!(values.len() == self.positions.len(), "the wrong number of positions was taken");
        for (&start, value) in self.positions.iter().zip(values) {
            write!(&mut self.elements[start..start + POSITION_ROOM.len()], "{value}")?;
        }
        let declared = self.column_types.iter().filter_map(|(capture, columns, first)| {
            Some(json!({"capture": capture, "columns": **columns, "since": values.get(*first)?}))
        });
        Ok(declared.collect())
    }
}

/// Shows only the count, so that logging a statement's parameters cannot leak a payload.
impl std::fmt::Debug for Built {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Built({} messages)", self.count)
    }
}

impl ToSql for Built {
    fn to_sql(
        &self,
        kind: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        let Kind::Array(element) = kind.kind() else { return Err("not an array".into()) };
        // One dimension, no nulls, the elements' type, and the dimension's length and lower bound.
        [1, 0, element.oid(), self.count as u32, 1].into_iter().for_each(|word| out.put_u32(word));
        out.extend_from_slice(&self.elements);
        Ok(IsNull::No)
    }

    fn accepts(kind: &Type) -> bool {
        matches!(kind.kind(), Kind::Array(element) if element.name() == "built_message")
    }

    to_sql_checked!();
}
