//! The connector's settings that have not been translated yet, and what to tell the user.

use std::collections::BTreeMap;

use serde_json::Value;

/// Settings, or the starts of their names, that only tune Debezium or Kafka Connect.
const NOT_NEEDED: &str = "tasks.max plugin.name slot. publication. max.batch.size max.queue.size poll.interval.ms \
    snapshot.fetch.size snapshot.max.threads status.update.interval.ms database.tcpKeepAlive schema.history.internal. \
    database.history. include.schema.changes topic.creation.enable retriable.restart. offset. errors.retry. errors.log. \
    errors.max.retries";
/// Settings with the value that pgcourier behaves as if they had.
const AS_WE_ARE: [(&str, &str); 7] = [
    ("provide.transaction.metadata", "false"),
    ("skip.messages.without.change", "false"),
    ("heartbeat.interval.ms", "0"),
    ("money.fraction.digits", "2"),
    ("topic.delimiter", "."),
    ("errors.tolerance", "none"),
    ("header.converter", "org.apache.kafka.connect.storage.SimpleHeaderConverter"),
];

pub(super) struct Connector {
    settings: BTreeMap<String, String>,
    notes: Vec<String>,
}

impl Connector {
    /// Takes `{"name": …, "config": {…}}`, or only the inner object.
    pub(super) fn parse(json: &str) -> Result<Self, String> {
        let mut outer: serde_json::Map<String, Value> = match serde_json::from_str(json) {
            Ok(Value::Object(object)) => object,
            Ok(_) => return Err("it is not a JSON object".into()),
            Err(error) => return Err(format!("it is not JSON: {error}")),
        };
        let given = match outer.remove("config") {
            Some(Value::Object(inner)) => {
                outer.remove_entry("name").into_iter().chain(inner).collect()
            }
            _ => outer,
        };
        let text = |(name, value): (String, Value)| match value {
            Value::Null => None,
            Value::String(text) => Some(Ok((name, text.trim().into()))),
            Value::Array(_) | Value::Object(_) => {
                Some(Err(format!("the value of {name} is not text")))
            }
            other => Some(Ok((name, other.to_string()))),
        };
        Ok(Self {
            settings: given.into_iter().filter_map(text).collect::<Result<_, _>>()?,
            notes: Vec::new(),
        })
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.settings.get(name).is_some_and(|value| !value.is_empty())
    }

    /// The value as it is, unless it is empty.
    pub(super) fn take_raw(&mut self, name: &str) -> Option<String> {
        self.settings.remove(name).filter(|value| !value.is_empty())
    }

    /// The same, ready for our file, where `${…}` is a variable. A reference to one of Connect's configuration
    /// providers becomes one.
    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        let value = self.take_raw(name)?;
        let Some(reference) = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'))
        else {
            return Some(value.replace("${", "$${"));
        };
        let variable =
            reference.strip_prefix("env:").map_or_else(|| name.to_uppercase(), String::from);
        let variable = variable.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        self.note(format!("to do: set {variable} to the value of {name}"));
        Some(format!("${{{variable}}}"))
    }

    /// Whether it was set.
    pub(super) fn take_secret(&mut self, name: &str) -> bool {
        self.take_raw(name).is_some()
    }

    /// The items between its commas.
    pub(super) fn take_list(&mut self, name: &str) -> Vec<String> {
        let list = self.take_raw(name).unwrap_or_default();
        list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
    }

    pub(super) fn names_starting(&self, start: &str) -> Vec<String> {
        self.settings.keys().filter(|name| name.starts_with(start)).cloned().collect()
    }

    pub(super) fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    pub(super) fn not_carried(&mut self, name: &str, why: impl std::fmt::Display) {
        self.note(format!("not carried over: {name}: {why}"));
    }

    /// The notes so far, and one for each setting that is left. No value is shown, since any may be a secret.
    pub(super) fn into_notes(mut self) -> Vec<String> {
        let is_as_we_are = |name: &str, value: &str| {
            AS_WE_ARE.iter().any(|ours| ours.0 == name && ours.1.eq_ignore_ascii_case(value))
        };
        let (not_needed, others): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.settings).into_iter().partition(|(name, value)| {
                NOT_NEEDED.split(' ').any(|start| name.starts_with(start))
                    || is_as_we_are(name, value)
            });
        for (name, _) in others {
            let why = match name.split('.').next().unwrap_or_default() {
                "heartbeat" => {
                    "pgcourier advances its slot by itself, and sends no heartbeat records"
                }
                "signal" | "incremental" => {
                    "for a snapshot, run pgcourier capture add TABLE --backfill"
                }
                "producer" => "put librdkafka's equivalent in the sink's properties",
                "column" => {
                    "pgcourier has nothing like it, so these columns are published as they are"
                }
                _ if name == "message.key.columns" => {
                    "the key is the primary key, so keys and partitions will differ"
                }
                _ => "pgcourier has nothing like it",
            };
            self.not_carried(&name, why);
        }
        if !not_needed.is_empty() {
            self.note(format!(
                "not needed: {}",
                Vec::from_iter(not_needed.into_iter().map(|(name, _)| name)).join(", ")
            ));
        }
        self.notes
    }
}
