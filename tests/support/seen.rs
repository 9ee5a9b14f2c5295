//! A message as a consumer sees it, and checks on a sequence of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub id: String,
    pub channel: String,
    pub offset: Option<i64>,
    pub epoch: Option<String>,
    /// The payload, or null if it is not JSON.
    pub data: Value,
    /// The message's headers, from the envelope or from the broker's own headers.
    pub headers: BTreeMap<String, String>,
    /// The broker's channel, key, subject or topic.
    pub topic: String,
    /// `None` for a tombstone.
    pub body: Option<Vec<u8>>,
    /// Kafka's record key and partition.
    pub record: Option<(String, i32)>,
}

impl Seen {
    /// Reads the raw format, or Debezium's, if the headers say so, and otherwise an envelope.
    pub fn new(topic: &str, headers: BTreeMap<String, String>, body: Option<&[u8]>) -> Self {
        let seen = Self { topic: topic.into(), body: body.map(Into::into), ..Self::default() };
        if let Some(id) = headers.get("courier-id") {
            let offset = headers.get("courier-offset").map(|offset| offset.parse().unwrap());
            let (channel, epoch) = (
                headers.get("courier-channel").cloned().unwrap_or_default(),
                headers.get("courier-epoch").cloned(),
            );
            let data = body.and_then(|body| serde_json::from_slice(body).ok()).unwrap_or_default();
            return Self { id: id.clone(), channel, offset, epoch, data, headers, ..seen };
        }
        // Field by field, because a payload can have a number or an escape that `Value` refuses.
        let fields: BTreeMap<String, &RawValue> =
            body.and_then(|body| serde_json::from_slice(body).ok()).unwrap_or_default();
        let parse = |raw: &RawValue| serde_json::from_str::<Value>(raw.get()).unwrap_or_default();
        let json = Value::from_iter(fields.into_iter().map(|(name, raw)| (name, parse(raw))));
        let text = |name: &str| json[name].as_str().map(String::from);
        Self {
            id: text("id").unwrap_or_default(),
            channel: text("channel").unwrap_or_default(),
            offset: json["offset"].as_i64(),
            epoch: text("epoch"),
            data: json["data"].clone(),
            headers: serde_json::from_value(json["headers"].clone()).unwrap_or(headers),
            ..seen
        }
    }

    /// The complete envelopes in a file. A killed relay may have left half a line, which is
    /// skipped.
    pub fn in_file(path: &Path) -> Vec<Self> {
        let text = std::fs::read_to_string(path).unwrap_or_default();
        let lines = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        let is_start = |line: &str, at: usize| {
            line.get(at + 43..).is_some_and(|rest| rest.starts_with("\",\"channel\""))
        };
        let start = |line: &str| {
            line.rmatch_indices("{\"id\":\"").map(|(at, _)| at).find(|at| is_start(line, *at))
        };
        let whole = lines.map(|line| &line[start(line).unwrap_or(0)..]);
        whole.map(|line| Self::new("", BTreeMap::new(), Some(line.as_bytes()))).collect()
    }

    /// The payload, which must be a number.
    pub fn n(&self) -> i64 {
        self.data.as_i64().unwrap()
    }
}

pub fn first_deliveries(seen: &[Seen]) -> Vec<&Seen> {
    let mut ids = HashSet::new();
    seen.iter().filter(|message| ids.insert(&message.id)).collect()
}

/// Asserts that on each channel, ignoring duplicates, the offsets are 1, 2, 3 and so on.
pub fn assert_in_order(seen: &[Seen]) {
    let mut last = HashMap::new();
    for message in first_deliveries(seen).into_iter().filter(|message| message.offset.is_some()) {
        let last = last.entry(&message.channel).or_insert(0);
        *last += 1;
        assert_eq!(message.offset, Some(*last), "on channel {:?}", message.channel);
    }
}
