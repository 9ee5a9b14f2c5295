//! A captured table's columns.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;

use super::mask::MaskKey;
use super::value::{Encoding, write_string};
use crate::config::Mask;

/// The result of the SQL function `describe_columns`.
#[derive(Deserialize)]
struct Description {
    relation: u32,
    name: String,
    schema: String,
    table: String,
    outbox: Option<BTreeMap<String, String>>,
    headers: BTreeMap<String, String>,
    masks: BTreeMap<String, Mask>,
    mask_key: Option<MaskKey>,
    types_id: i64,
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
    pub(super) type_oid: u32,
    pub(super) is_hidden: bool,
    pub(super) is_array: bool,
    /// `None` if only the server can convert its values.
    pub(super) encoding: Option<Encoding>,
    pub(super) payload_type: Option<PayloadType>,
    /// `"name": `
    #[serde(skip)]
    pub(super) label: Vec<u8>,
}

impl Column {
    pub(super) fn is_structured(&self) -> bool {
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
    /// An outbox's further headers, each with the index of its column.
    pub(super) headers: Vec<(String, usize)>,
    pub(super) masks: BTreeMap<String, Mask>,
    pub(super) mask_key: Option<MaskKey>,
    /// The published columns that the WAL does not have.
    pub(super) generated: Vec<String>,
    /// Whether an old row that the WAL calls whole has every column.
    pub(super) logs_whole_rows: bool,
    pub(super) column_types: Arc<serde_json::Value>,
    /// The fields of `source` that all its changes share, each followed by a comma. jsonb has `commit`
    /// between the two parts.
    pub(super) source: [String; 2],
    /// Whether its payloads come out exactly as jsonb would print them.
    pub(super) prints_as_jsonb: bool,
    /// The indexes of `columns`, in the order that jsonb keeps keys in. The server then need not sort them.
    pub(super) order: Vec<usize>,
    pub(super) is_unicode: bool,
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
        let headers = it.headers.iter();
        let headers =
            headers.filter_map(|(name, column)| Some((name.clone(), place(column)?))).collect();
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
        let mut source = [
            format!(r#""table": {}, "types": {}, "#, json!(it.table), it.types_id),
            format!(r#""schema": {}, "#, json!(it.schema)),
        ];
        if !it.withheld.is_empty() {
            source[1] += &format!(r#""withheld": {}, "#, json!(it.withheld));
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
            headers,
            masks: it.masks,
            mask_key: it.mask_key,
            generated: it.generated,
            logs_whole_rows: it.logs_whole_rows,
            column_types: it.column_types.into(),
            source,
            is_unicode: it.is_unicode,
        })
    }

    /// What takes the place of parts of the capture's spec when the server finishes a draft. The draft has
    /// no hidden columns, but its masked ones are still in clear.
    pub(super) fn draft_spec(&self) -> serde_json::Value {
        if let Some(Roles::Found { payload, .. }) = self.outbox {
            return json!({"payload_type": self.columns[payload].payload_type});
        }
        let key = Vec::from_iter(self.key.iter().map(|at| &self.columns[*at].name));
        let mut spec = json!({"key": key, "hidden": [], "mask": self.masks});
        if let Some(key) = &self.mask_key {
            spec["mask_key"] = key.id.into();
        }
        spec
    }

    /// A value's bytes as text, unless the server must convert them from its encoding.
    pub(super) fn text<'a>(&self, bytes: &'a [u8]) -> Option<&'a str> {
        str::from_utf8(bytes).ok().filter(|text| self.is_unicode || text.is_ascii())
    }
}
