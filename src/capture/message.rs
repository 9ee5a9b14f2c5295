//! Building the messages for a change of a captured row.
//!
//! The result must be what `describe_change` in `migrations/definitions/capture.sql` gives. Anything
//! unusual is passed to that function as a *draft*: a value that only the server can convert, a column
//! that must be read from the table, or a key that must be shortened.

use std::io::Write;

use serde::Serialize;
use serde_json::json;

use super::outbox;
use super::table::{Roles, Row, Table};
use crate::postgres::pgoutput::{Old, Value};
use crate::store::capture::built::{Built, Message, POSITION_ROOM};

/// A longer channel, key or type is shortened by the server.
pub(super) const MAX_NAME_BYTES: usize = 1024;
/// Values beyond this in a row from the WAL are read from the table by the server, if the table has a
/// key. That spares the relay several copies of them.
const MAX_WAL_ROW_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Op {
    Insert,
    Update,
    Delete,
    Read,
    Truncate,
}

impl Op {
    /// The payload's `op` and the message's type.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Insert => ("c", "insert"),
            Self::Update => ("u", "update"),
            Self::Delete => ("d", "delete"),
            Self::Read => ("r", "read"),
            Self::Truncate => ("t", "truncate"),
        }
    }
}

/// Where a change comes from.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    /// The fields `txid` and `time` of `source`, from [`transaction_fields`].
    pub(super) transaction: &'a str,
    /// For a backfill, the version of the row that was read.
    pub(super) row_version: Option<i64>,
}

pub(super) fn transaction_fields(txid: impl Serialize, time: impl Serialize) -> String {
    format!(r#""time": {}, "txid": {}, "#, json!(time), json!(txid))
}

/// Holds buffers that are reused from one change to the next.
#[derive(Default)]
pub(super) struct Builder {
    before: Row,
    after: Row,
    payload: Vec<u8>,
}

impl Builder {
    /// Adds the messages for one change to `out`.
    pub(super) fn add<'a>(
        &mut self,
        out: &mut Built,
        table: &Table,
        origin: Origin<'_>,
        op: Op,
        mut old: Option<Old<'a>>,
        mut new: Option<Vec<Value<'a>>>,
    ) {
        if let Some(roles) = &table.outbox {
            return self.add_outbox_row(out, table, roles, origin, &new.unwrap_or_default());
        }
        if op != Op::Read {
            prepare_wal_rows(table, old.as_mut(), new.as_deref_mut());
        }
        match &old {
            Some(Old { whole, values }) => {
                let is_whole = *whole && table.logs_whole_rows;
                // A table without a key may have been given a replica identity, which is then all we know.
                let is_known = |at| match &table.key[..] {
                    [] => values[at] != Value::Null,
                    key => key.contains(&at),
                };
                self.before.fill(table, values, |at| is_whole || is_known(at))
            }
            None => self.before.clear(),
        }
        let mut lacking = Vec::new();
        match &new {
            Some(values) => {
                self.after.fill(table, values, |_| true);
                let unchanged = table.columns.iter().zip(values);
                let unchanged = unchanged
                    .filter(|(column, value)| **value == Value::Unchanged && !column.is_hidden);
                lacking.extend(unchanged.map(|(column, _)| &column.name).chain(&table.generated));
            }
            None => self.after.clear(),
        }
        let is_finished =
            lacking.is_empty() && self.before.is_finished() && self.after.is_finished();
        if !is_finished || self.add_finished(out, table, origin, op, old.is_some()).is_none() {
            let key = Vec::from_iter(table.key.iter().map(|at| &table.columns[*at].name));
            self.add_draft(
                out,
                table,
                origin,
                op,
                json!({"spec": {"key": key}, "lacking": lacking}),
            );
        }
    }

    /// Adds nothing and returns `None` if the server must work out the channel.
    fn add_finished(
        &mut self,
        out: &mut Built,
        table: &Table,
        origin: Origin<'_>,
        op: Op,
        has_old: bool,
    ) -> Option<()> {
        let Self { before, after, payload } = self;
        let mut push = |op: Op, channel: &str, before: &[u8], after: &[u8]| {
            let (code, kind) = op.names();
            start_payload(
                payload,
                code,
                [before, after],
                &[origin.transaction, &table.source, r#""position": "#],
            );
            let position = payload.len();
            payload.extend_from_slice(POSITION_ROOM);
            payload.extend_from_slice(b"}}");
            out.push(Message {
                row_version: origin.row_version,
                channel: Some(channel),
                key: Some(&channel[table.name.len() + 1..]).filter(|key| !key.is_empty()),
                kind: Some(kind),
                payload: Some(payload),
                is_printed: table.prints_as_jsonb,
                positions: &[position],
                ..Message::default()
            });
        };
        let channel = match op {
            Op::Truncate => format!("{}:", table.name),
            Op::Delete => channel_of(table, before)?,
            _ => channel_of(table, after)?,
        };
        let former =
            if op == Op::Update && has_old { Some(channel_of(table, before)?) } else { None };
        match former.filter(|former| *former != channel) {
            Some(former) => {
                push(Op::Delete, &former, &before.json, b"null");
                push(Op::Insert, &channel, b"null", &after.json);
            }
            None => push(op, &channel, &before.json, &after.json),
        }
        Some(())
    }

    fn add_outbox_row(
        &mut self,
        out: &mut Built,
        table: &Table,
        roles: &Roles,
        origin: Origin<'_>,
        values: &[Value<'_>],
    ) {
        if outbox::add_finished(out, table, roles, values, &mut self.after).is_none() {
            self.before.clear();
            self.after.fill(table, values, |at| roles.uses(at));
            self.add_draft(out, table, origin, Op::Insert, outbox::draft_fields(table));
        }
    }

    fn add_draft(
        &mut self,
        out: &mut Built,
        table: &Table,
        origin: Origin<'_>,
        op: Op,
        mut fields: serde_json::Value,
    ) {
        let Self { before, after, payload } = self;
        fields["relation"] = table.relation.into();
        (fields["before_texts"], fields["after_texts"]) = (json!(before.texts), json!(after.texts));
        push_draft(out, payload, &table.source, origin, op, [&before.json, &after.json], &fields);
    }

    /// Adds a row that the server has already turned into JSON. `table` is `None` if all that is known
    /// of it is its `relation`.
    pub(super) fn add_json(
        &mut self,
        out: &mut Built,
        relation: u32,
        table: Option<&Table>,
        origin: Origin<'_>,
        row: &[u8],
    ) {
        let mut fields = table.map_or_else(|| json!({"spec": {}}), outbox::draft_fields);
        fields["relation"] = relation.into();
        let source = table.map_or("", |table| &table.source);
        push_draft(out, &mut self.payload, source, origin, Op::Read, [b"null", row], &fields);
    }
}

/// Writes a payload up to the last fields of its `source`, with its keys in jsonb's order.
fn start_payload(payload: &mut Vec<u8>, op: &str, [before, after]: [&[u8]; 2], source: &[&str]) {
    payload.clear();
    payload.shrink_to(1 << 20);
    let parts = [
        br#"{"op": ""#,
        op.as_bytes(),
        br#"", "after": "#,
        after,
        br#", "before": "#,
        before,
        br#", "source": {"#,
    ];
    for part in parts.into_iter().chain(source.iter().map(|part| part.as_bytes())) {
        payload.extend_from_slice(part);
    }
}

/// `fields` is an object with the draft's other fields.
fn push_draft(
    out: &mut Built,
    payload: &mut Vec<u8>,
    table_source: &str,
    origin: Origin<'_>,
    op: Op,
    rows: [&[u8]; 2],
    fields: &serde_json::Value,
) {
    start_payload(
        payload,
        op.names().0,
        rows,
        &[table_source, origin.transaction, r#""positions": ["#],
    );
    // It becomes two messages if it changes the row's key.
    let positions = [&b", "[..], b"]}"].map(|after| {
        let start = payload.len();
        payload.extend([POSITION_ROOM, after].concat());
        start
    });
    for (name, value) in fields.as_object().into_iter().flatten() {
        // Writing to a `Vec` cannot fail.
        let _ = write!(payload, r#", "{name}": {value}"#);
    }
    payload.push(b'}');
    let row_version = origin.row_version;
    out.push(Message {
        row_version,
        payload: Some(payload),
        positions: &positions,
        ..Message::default()
    });
}

fn channel_of(table: &Table, row: &Row) -> Option<String> {
    let mut channel = String::with_capacity(table.name.len() + 40);
    channel.extend([&table.name, ":"]);
    match table.key[..] {
        [] => {}
        [column] => channel += &row.text_of(column)??,
        ref columns => {
            for (place, column) in columns.iter().enumerate() {
                channel.extend([if place == 0 { "[" } else { ", " }, row.json_of(*column)?]);
            }
            channel.push(']');
        }
    }
    (channel.len() <= MAX_NAME_BYTES).then_some(channel)
}

/// Takes the values that an update left alone from the old row, if that has them, and turns values that
/// are too large to send back into `Unchanged`.
fn prepare_wal_rows<'a>(
    table: &Table,
    old: Option<&mut Old<'a>>,
    mut new: Option<&mut [Value<'a>]>,
) {
    if let (Some(old), Some(new)) = (&old, &mut new) {
        for (value, was) in new.iter_mut().zip(&old.values) {
            if let (Value::Unchanged, Value::Text(_)) = (*value, was) {
                *value = *was;
            }
        }
    }
    if !table.key.is_empty() {
        old.into_iter().for_each(|old| old.whole &= !omit_huge_values(&mut old.values));
        new.into_iter().for_each(|new| _ = omit_huge_values(new));
    }
}

/// Leaves out the values that do not fit in [`MAX_WAL_ROW_BYTES`], and returns whether there were any.
fn omit_huge_values(values: &mut [Value<'_>]) -> bool {
    let (mut room, mut omitted) = (MAX_WAL_ROW_BYTES, false);
    for value in values {
        match value {
            Value::Text(text) if text.len() > room.max(8 << 10) => {
                (*value, omitted) = (Value::Unchanged, true)
            }
            Value::Text(text) => room = room.saturating_sub(text.len()),
            _ => {}
        }
    }
    omitted
}
