//! A captured table's columns, and its rows as JSON objects.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;

use super::value::{Encoding, write_string};
use crate::postgres::pgoutput::Value;

/// Above this, a row's arrays and JSON are left to the server. They can be several times as large as
/// jsonb, whose size is limited.
pub(super) const MAX_STRUCTURED_BYTES: usize = 8 << 20;
/// `0,` takes 12 bytes in a jsonb array.
const JSONB_GROWTH: usize = 6;
/// The SQL function `max_row_size`.
const MAX_ROW_BYTES: usize = 100_000_000;

/// The result of the SQL function `describe_columns`.
#[derive(Deserialize)]
struct Description {
    relation: u32,
    name: String,
    schema: String,
    table: String,
    outbox: Option<BTreeMap<String, String>>,
    is_unicode: bool,
    columns: Vec<Column>,
    key: Vec<String>,
    generated: Vec<String>,
    withheld: Vec<String>,
    logs_whole_rows: bool,
    column_types: serde_json::Value,
}

#[derive(Deserialize)]
pub(super) struct Column {
    pub(super) name: String,
    #[serde(rename = "type")]
    type_oid: u32,
    pub(super) is_hidden: bool,
    is_array: bool,
    /// `None` if only the server can convert its values.
    pub(super) encoding: Option<Encoding>,
    pub(super) payload_type: Option<PayloadType>,
    /// `"name": `
    #[serde(skip)]
    label: Vec<u8>,
}

impl Column {
    fn is_structured(&self) -> bool {
        self.is_array || matches!(self.encoding, Some(Encoding::Json | Encoding::Jsonb))
    }
}

/// The results of the SQL function `payload_type`.
#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum PayloadType {
    #[serde(rename = "json text")]
    JsonText,
    Text,
    Bytes,
    #[serde(rename = "large object")]
    LargeObject,
}

pub(super) struct Table {
    pub(super) relation: u32,
    /// The capture's name.
    pub(super) name: String,
    pub(super) columns: Vec<Column>,
    /// Indexes into `columns`. Empty if the capture has no key.
    pub(super) key: Vec<usize>,
    pub(super) outbox: Option<Roles>,
    /// The published columns that the WAL does not have.
    pub(super) generated: Vec<String>,
    /// Whether an old row that the WAL calls whole has every column.
    pub(super) logs_whole_rows: bool,
    pub(super) column_types: Arc<serde_json::Value>,
    /// The fields of `source` that all its changes share, each followed by a comma.
    pub(super) source: String,
    /// Whether its payloads come out exactly as jsonb would print them.
    pub(super) prints_as_jsonb: bool,
    /// The indexes of `columns`, in the order that jsonb keeps keys in. The server then need not sort them.
    order: Vec<usize>,
    is_unicode: bool,
}

/// Which column of an outbox plays which role.
pub(super) enum Roles {
    Found {
        id: usize,
        aggregate_type: usize,
        aggregate_id: usize,
        kind: Option<usize>,
        payload: usize,
    },
    /// One of those columns has been renamed or dropped.
    Broken,
}

impl Table {
    pub(super) fn new(description: serde_json::Value) -> Result<Self> {
        let mut it =
            Description::deserialize(description).context("a table's description is invalid")?;
        let place = |name: &String| it.columns.iter().position(|column| column.name == *name);
        let key = it.key.iter().filter_map(place).collect();
        let outbox = it.outbox.map(|roles| {
            let column = |role: &str| place(roles.get(role)?);
            let found = || {
                Some(Roles::Found {
                    id: column("id")?,
                    aggregate_type: column("aggregatetype")?,
                    aggregate_id: column("aggregateid")?,
                    kind: if roles.contains_key("type") { Some(column("type")?) } else { None },
                    payload: column("payload")?,
                })
            };
            found().unwrap_or(Roles::Broken)
        });
        for column in &mut it.columns {
            write_string(&column.name, &mut column.label);
            column.label.extend_from_slice(b": ");
        }
        if let Some(Roles::Found { payload, .. }) = outbox {
            let column = &mut it.columns[payload];
            if column.payload_type == Some(PayloadType::JsonText) {
                // Its exact text is wanted.
                column.encoding = Some(Encoding::String);
                column.type_oid = tokio_postgres::types::Type::TEXT.oid();
            }
        }
        let mut source =
            format!(r#""table": {}, "schema": {}, "#, json!(it.table), json!(it.schema));
        if !it.withheld.is_empty() {
            source += &format!(r#""withheld": {}, "#, json!(it.withheld));
        }
        let mut order = Vec::from_iter(0..it.columns.len());
        order.sort_by_key(|at| (it.columns[*at].name.len(), &it.columns[*at].name));
        let is_reprinted = |column: &Column| {
            column.encoding == Some(Encoding::Json) || !(it.is_unicode || column.name.is_ascii())
        };
        Ok(Self {
            prints_as_jsonb: it.withheld.is_empty() && !it.columns.iter().any(is_reprinted),
            order,
            relation: it.relation,
            name: it.name,
            columns: it.columns,
            key,
            outbox,
            generated: it.generated,
            logs_whole_rows: it.logs_whole_rows,
            column_types: it.column_types.into(),
            source,
            is_unicode: it.is_unicode,
        })
    }

    /// A value's bytes as text, unless the server must convert them from its encoding.
    pub(super) fn text<'a>(&self, bytes: &'a [u8]) -> Option<&'a str> {
        str::from_utf8(bytes).ok().filter(|text| self.is_unicode || text.is_ascii())
    }
}

/// One row's JSON object, with as many of its columns as could be encoded. It is reused from row to row.
#[derive(Default)]
pub(super) struct Row {
    pub(super) json: Vec<u8>,
    /// Where each column's value is in `json`.
    spans: Vec<Option<Range<usize>>>,
    /// The other columns, as the SQL function `with_texts` takes them.
    pub(super) texts: Vec<(String, u32, Option<String>, Option<String>)>,
    /// Whether it has a mark, which the server moves to `source`.
    is_marked: bool,
}

impl Row {
    /// Makes it the JSON `null`.
    pub(super) fn clear(&mut self) {
        // Frees the buffer after a large row has made it grow.
        self.json.clear();
        self.json.shrink_to(1 << 20);
        self.json.extend_from_slice(b"null");
        self.spans.clear();
        self.texts.clear();
        self.is_marked = false;
    }

    /// Encodes the columns for which `wanted` is true, except those that are hidden or `Unchanged`.
    pub(super) fn fill(
        &mut self,
        table: &Table,
        values: &[Value<'_>],
        wanted: impl Fn(usize) -> bool,
    ) {
        self.clear();
        self.json.clear();
        self.json.push(b'{');
        let (mut size, mut stored_size, mut too_large) = (0, 0, Vec::new());
        self.spans.resize(table.columns.len(), None);
        for (at, value) in table.order.iter().filter_map(|at| Some((*at, values.get(*at)?))) {
            let column = &table.columns[at];
            self.spans[at] = match *value {
                _ if column.is_hidden || !wanted(at) => None,
                Value::Unchanged | Value::Binary(_) => None,
                Value::Null => self.add(column, |out| {
                    out.extend_from_slice(b"null");
                    Some(())
                }),
                Value::Text(bytes) => {
                    let is_small = size + bytes.len() <= MAX_STRUCTURED_BYTES;
                    // What it can take inside the jsonb that the server is sent, whose size is limited.
                    let stored = bytes.len()
                        * match column.is_structured() && is_small {
                            true => JSONB_GROWTH,
                            false if !table.is_unicode && !bytes.is_ascii() => 2,
                            false => 1,
                        };
                    if stored_size + stored > MAX_ROW_BYTES {
                        too_large.push(&column.name);
                        continue;
                    }
                    (size, stored_size) = (size + bytes.len(), stored_size + stored);
                    self.add_text(table, column, bytes, is_small)
                }
            };
        }
        if !too_large.is_empty() {
            self.is_marked = true;
            let separator = if self.json.len() > 1 { ", " } else { "" };
            self.json
                .extend(format!(r#"{separator}"": {}"#, json!({"too_large": too_large})).bytes());
        }
        self.json.push(b'}');
    }

    fn add_text(
        &mut self,
        table: &Table,
        column: &Column,
        bytes: &[u8],
        is_small: bool,
    ) -> Option<Range<usize>> {
        let span = self.add(column, |out| match (column.encoding?, table.text(bytes)?) {
            (encoding, text) if column.is_array => {
                is_small.then(|| encoding.write_array(text, out))?
            }
            (Encoding::Json | Encoding::Jsonb, _) if !is_small => None,
            (encoding, text) => encoding.write(text, out),
        });
        if span.is_none() {
            let text = table.text(bytes).map(String::from);
            let hex = text.is_none().then(|| format!("{:x}", bytes::Bytes::copy_from_slice(bytes)));
            self.texts.push((column.name.clone(), column.type_oid, text, hex));
        }
        span
    }

    /// Adds nothing if `write` returns `None`.
    fn add(
        &mut self,
        column: &Column,
        write: impl FnOnce(&mut Vec<u8>) -> Option<()>,
    ) -> Option<Range<usize>> {
        let before = self.json.len();
        if before > 1 {
            self.json.extend_from_slice(b", ");
        }
        self.json.extend_from_slice(&column.label);
        let start = self.json.len();
        if write(&mut self.json).is_none() {
            self.json.truncate(before);
            return None;
        }
        Some(start..self.json.len())
    }

    /// Whether the server has nothing to add to it.
    pub(super) fn is_finished(&self) -> bool {
        self.texts.is_empty() && !self.is_marked
    }

    /// A column's JSON, if it was encoded.
    pub(super) fn json_of(&self, column: usize) -> Option<&str> {
        str::from_utf8(&self.json[self.spans.get(column)?.clone()?]).ok()
    }

    /// What `->>` gives for a column that was encoded: a string's content, or else its JSON. `Some(None)`
    /// is a null.
    pub(super) fn text_of(&self, column: usize) -> Option<Option<Cow<'_, str>>> {
        let json = self.json_of(column)?;
        Some(match json.strip_prefix('"') {
            Some(_) if json.contains('\\') => Some(Cow::Owned(serde_json::from_str(json).ok()?)),
            Some(content) => Some(content.strip_suffix('"')?.into()),
            None => (json != "null").then_some(json.into()),
        })
    }
}
