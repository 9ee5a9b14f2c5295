//! Collecting decoded changes into the JSON that the SQL function `append_captured` takes.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::postgres::pgoutput::{Frame, Old, Value};
use crate::store::capture::{ChangeId, Changes};

const MAX_CHANGES: usize = 2000;
const MAX_BYTES: usize = 1 << 20;
const MAX_ROW_BYTES: usize = 32 << 20;
/// PostgreSQL counts time from the year 2000, which is this long after the Unix epoch.
const EPOCH_MICROSECONDS: i64 = 946_684_800_000_000;

pub(super) struct Batch {
    secret: String,
    appended: ChangeId,
    /// The last change that was received.
    position: ChangeId,
    /// The transaction that is being received.
    source: Option<Source>,
    received: u64,
    columns: HashMap<u32, Vec<Column>>,
    changes: BTreeMap<u32, Vec<Box<RawValue>>>,
    count: usize,
    bytes: usize,
    last_added: ChangeId,
}

#[derive(Serialize)]
struct Column {
    name: String,
    #[serde(rename = "type")]
    kind: u32,
}

#[derive(Clone, Copy, Serialize)]
struct Source {
    txid: u32,
    time: Timestamp,
}

#[derive(Default, Serialize)]
struct Change<'a> {
    op: &'static str,
    source: Option<Source>,
    #[serde(skip_serializing_if = "Option::is_none")]
    row: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    old: Option<Vec<Option<&'a str>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    new: Option<Vec<Option<&'a str>>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    partial: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unchanged: Vec<String>,
}

impl Batch {
    pub(super) fn new(secret: &str, appended: ChangeId) -> Self {
        Self {
            secret: format!("{secret} "),
            appended,
            position: (0, 0),
            source: None,
            received: 0,
            columns: HashMap::new(),
            changes: BTreeMap::new(),
            count: 0,
            bytes: 0,
            last_added: appended,
        }
    }

    /// Every transaction that committed before this has been added whole.
    pub(super) fn received(&self) -> u64 {
        self.received
    }

    /// Whether the batch must be appended before `frame` is added: it is full, or the frame changes
    /// the columns of a table that it has changes of.
    pub(super) fn is_ended_by(&self, frame: &Frame<'_>) -> bool {
        let alters = matches!(frame, Frame::Relation { relation, .. } if self.changes.contains_key(relation));
        alters || self.count >= MAX_CHANGES || self.bytes >= MAX_BYTES
    }

    pub(super) fn add(&mut self, frame: Frame<'_>) -> Result<()> {
        match frame {
            Frame::Begin { position, time, xid } => {
                let time = Timestamp::from_microsecond(time.saturating_add(EPOCH_MICROSECONDS))?;
                (self.position, self.source) = ((position, 0), Some(Source { txid: xid, time }));
            }
            Frame::Commit { position } => {
                (self.received, self.source) = (self.received.max(position), None)
            }
            Frame::Keepalive { position, .. } if self.source.is_none() => {
                self.received = self.received.max(position)
            }
            Frame::Relation { relation, columns } => {
                let columns =
                    columns.into_iter().map(|(name, kind)| Column { name: name.into(), kind });
                self.columns.insert(relation, columns.collect());
            }
            Frame::Change { relation, is_update, old, new } => {
                let op = if is_update {
                    "u"
                } else if new.is_some() {
                    "c"
                } else {
                    "d"
                };
                let columns =
                    self.columns.get(&relation).context("a change came before its table")?;
                self.push(relation, Change { op, ..row_change(columns, old, new)? })?;
            }
            Frame::Truncate { relations } => {
                for relation in relations {
                    self.push(relation, Change { op: "t", ..Change::default() })?;
                }
            }
            Frame::Message { prefix, content } => {
                if let Some(relation) = prefix.strip_prefix(self.secret.as_bytes()) {
                    let row = Some(
                        serde_json::from_slice(content)
                            .ok()
                            .context("a backfilled row is not JSON")?,
                    );
                    self.push(
                        str::from_utf8(relation)?.parse()?,
                        Change { op: "r", row, ..Change::default() },
                    )?;
                }
            }
            Frame::Keepalive { .. } | Frame::Other => {}
        }
        Ok(())
    }

    fn push(&mut self, relation: u32, change: Change<'_>) -> Result<()> {
        self.position.1 += 1;
        if self.position > self.appended {
            let change =
                serde_json::value::to_raw_value(&Change { source: self.source, ..change })?;
            (self.count, self.bytes) = (self.count + 1, self.bytes + change.get().len());
            self.changes.entry(relation).or_default().push(change);
            self.last_added = self.position;
        }
        Ok(())
    }

    /// Empties the batch. If appending fails, the batch must not be used again.
    pub(super) fn take(&mut self) -> Result<Option<Changes>> {
        #[derive(Serialize)]
        struct Table<'a> {
            columns: &'a [Column],
            changes: Vec<Box<RawValue>>,
        }

        if self.changes.is_empty() {
            return Ok(None);
        }
        let tables = std::mem::take(&mut self.changes).into_iter().map(|(relation, changes)| {
            (
                relation,
                Table { columns: self.columns.get(&relation).map_or(&[], Vec::as_slice), changes },
            )
        });
        let tables = serde_json::to_string(&tables.collect::<BTreeMap<_, _>>())?;
        (self.count, self.bytes) = (0, 0);
        let from = std::mem::replace(&mut self.appended, self.last_added);
        Ok(Some(Changes { from, to: self.appended, tables }))
    }
}

fn row_change<'a>(
    columns: &[Column],
    old: Option<Old<'a>>,
    mut new: Option<Vec<Value<'a>>>,
) -> Result<Change<'a>> {
    let (mut unchanged, mut old) = (Vec::new(), old);
    // Huge values would make the JSON too large to send back. They are treated as unchanged, which
    // makes the server read them from the table.
    if let Some(old) = &mut old {
        old.whole &= !omit_huge_values(&mut old.values);
    }
    new.iter_mut().for_each(|new| _ = omit_huge_values(new));
    for (at, (value, column)) in new.iter_mut().flatten().zip(columns).enumerate() {
        match (*value, old.as_ref().and_then(|old| old.values.get(at))) {
            (Value::Unchanged, Some(was @ Value::Text(_))) => *value = *was,
            (Value::Unchanged, _) => unchanged.push(column.name.clone()),
            _ => {}
        }
    }
    let partial = old.as_ref().is_some_and(|old| !old.whole);
    let (old, new) = (old.map(|old| texts(old.values)).transpose()?, new.map(texts).transpose()?);
    Ok(Change { old, new, partial, unchanged, ..Change::default() })
}

/// Leaves out the values that do not fit in [`MAX_ROW_BYTES`], and returns whether there were any.
fn omit_huge_values(values: &mut [Value<'_>]) -> bool {
    let (mut room, mut omitted) = (MAX_ROW_BYTES, false);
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

fn texts(values: Vec<Value<'_>>) -> Result<Vec<Option<&str>>> {
    let text = |value| match value {
        Value::Text(text) => Ok(Some(str::from_utf8(text)?)),
        Value::Null | Value::Unchanged => Ok(None),
        Value::Binary(_) => bail!("a value is binary, where text was asked for"),
    };
    values.into_iter().map(text).collect()
}
