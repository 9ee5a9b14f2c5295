//! A captured row as a JSON object.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::json;

use super::mask::masked;
use super::table::{Column, Table};
use super::value::Encoding;
use crate::config::Mask;
use crate::postgres::pgoutput::Value;

/// Above this, a row's arrays and JSON are left to the server. They can be several times as large as
/// jsonb, whose size is limited.
pub(super) const MAX_STRUCTURED_BYTES: usize = 8 << 20;
/// `0,` takes 12 bytes in a jsonb array.
const JSONB_GROWTH: usize = 6;
/// The SQL function `max_row_size`.
const MAX_ROW_BYTES: usize = 100_000_000;
/// The SQL function `max_exact_size`.
const MAX_EXACT_BYTES: usize = 4 << 20;

/// One row's JSON object, with as many of its columns as could be encoded. It is reused from row to row.
#[derive(Default)]
pub(super) struct Row {
    pub(super) json: Vec<u8>,
    /// Where each column's value is in `json`.
    spans: Vec<Option<Range<usize>>>,
    /// The other columns, as the SQL function `with_texts` takes them.
    pub(super) texts: Vec<(String, u32, Option<String>, Option<String>)>,
    /// The columns that are left out for their size.
    too_large: Vec<String>,
    /// The text of each value that its JSON does not give exactly; see `capture_notes.sql`.
    pub(super) exact: BTreeMap<String, String>,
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
        self.too_large.clear();
        self.exact.clear();
    }

    /// Encodes the columns for which `wanted` is true, except those that are hidden or `Unchanged`.
    pub(super) fn fill(
        &mut self,
        table: &Table,
        values: &[Value<'_>],
        wanted: impl Fn(usize) -> bool,
    ) {
        self.open(table);
        let (mut size, mut stored_size) = (0, 0);
        for (at, value) in table.order.iter().filter_map(|at| Some((*at, values.get(*at)?))) {
            let column = &table.columns[at];
            self.spans[at] = match *value {
                _ if column.is_hidden || !wanted(at) => None,
                Value::Unchanged | Value::Binary(_) => None,
                Value::Null => self.add_json(column, "null"),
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
                        self.too_large.push(column.name.clone());
                        continue;
                    }
                    (size, stored_size) = (size + bytes.len(), stored_size + stored);
                    self.add_text(table, column, bytes, is_small)
                }
            };
        }
        self.json.push(b'}');
    }

    fn open(&mut self, table: &Table) {
        self.clear();
        self.json.clear();
        self.json.push(b'{');
        self.spans.resize(table.columns.len(), None);
    }

    /// Makes it a copy of the finished row `clear`, with the table's masks applied. Returns `None` if the
    /// server must apply them.
    pub(super) fn fill_masked(&mut self, table: &Table, clear: &Self) -> Option<()> {
        if clear.spans.is_empty() {
            self.clear();
            return Some(());
        }
        self.open(table);
        for (at, json) in table.order.iter().filter_map(|at| Some((*at, clear.json_of(*at)?))) {
            let column = &table.columns[at];
            self.spans[at] = match table.masks.get(&column.name) {
                None => self.add_json(column, json),
                // The server would print a `json` value in its own way.
                Some(Mask::Hash | Mask::Redact) if column.encoding == Some(Encoding::Json) => {
                    return None;
                }
                Some(mask) => {
                    let text = clear.text_of(at)?;
                    self.add_json(column, &masked(*mask, table.mask_key.as_ref(), text.as_deref())?)
                }
            };
        }
        self.json.push(b'}');
        self.exact.clone_from(&clear.exact);
        self.exact.retain(|name, _| !table.masks.contains_key(name));
        Some(())
    }

    /// Adds the row's marks to its JSON, as a draft has them.
    pub(super) fn add_marks(&mut self) {
        if !self.too_large.is_empty() || !self.exact.is_empty() {
            let mut marks = json!({"exact": self.exact});
            if !self.too_large.is_empty() {
                marks["too_large"] = json!(self.too_large);
            }
            self.json.pop();
            let separator = if self.json.len() > 1 { ", " } else { "" };
            self.json.extend(format!(r#"{separator}"": {marks}}}"#).bytes());
        }
    }

    fn note_exact_text(&mut self, column: &Column, text: &str) {
        let is_inexact = match column.encoding {
            Some(Encoding::Jsonb) if column.is_array => text.contains(r#""null""#),
            Some(Encoding::Jsonb) => text == "null",
            encoding => encoding == Some(Encoding::Json),
        };
        if is_inexact
            && self.exact.values().map(String::len).sum::<usize>() + text.len() <= MAX_EXACT_BYTES
        {
            self.exact.insert(column.name.clone(), text.into());
        }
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
        if span.is_some() && column.is_structured() {
            self.note_exact_text(column, table.text(bytes).unwrap_or_default());
        } else if span.is_none() {
            let text = table.text(bytes).map(String::from);
            let hex = text.is_none().then(|| format!("{:x}", bytes::Bytes::copy_from_slice(bytes)));
            self.texts.push((column.name.clone(), column.type_oid, text, hex));
        }
        span
    }

    fn add_json(&mut self, column: &Column, json: &str) -> Option<Range<usize>> {
        self.add(column, |out| {
            out.extend_from_slice(json.as_bytes());
            Some(())
        })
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
        self.texts.is_empty() && self.too_large.is_empty()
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
