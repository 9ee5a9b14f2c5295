//! A sink's `debezium` table: the connector's settings, by Debezium's own names.

use std::collections::BTreeMap;

use crate::config::{ConfigError, suggest};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DecimalMode {
    Precise,
    Double,
    String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TimeMode {
    Adaptive,
    AdaptiveTimeMicroseconds,
    Connect,
    IsoString,
    Microseconds,
    Nanoseconds,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BinaryMode {
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

pub(super) struct Options {
    pub(super) decimal: DecimalMode,
    pub(super) time: TimeMode,
    pub(super) binary: BinaryMode,
    pub(super) has_string_intervals: bool,
    pub(super) includes_unknown_types: bool,
    pub(super) sends_tombstones: bool,
    /// The types of the messages that are not sent.
    pub(super) skipped: Vec<&'static str>,
    /// Stands for a value that the change does not have.
    pub(super) placeholder: String,
    /// Whether these are made into names that Avro allows.
    pub(super) adjusts_schema_names: bool,
    pub(super) adjusts_field_names: bool,
    pub(super) has_context_headers: bool,
    pub(super) replaces_null_with_default: bool,
    /// Whether keys name their table, so that several tables can share a topic.
    pub(super) has_unique_keys: bool,
    pub(super) expands_json_payload: bool,
    pub(super) empty_payload_is_tombstone: bool,
}

/// Reads settings, and remembers which names it was asked for.
struct Reader<'a> {
    given: &'a BTreeMap<String, String>,
    known: Vec<&'static str>,
}

impl<'a> Reader<'a> {
    fn text(&mut self, name: &'static str, default: &'a str) -> &'a str {
        self.known.push(name);
        self.given.get(name).map_or(default, String::as_str)
    }

    /// The first of `choices` is the default.
    fn choice<T: Copy>(
        &mut self,
        name: &'static str,
        choices: &[(&'a str, T)],
    ) -> Result<T, ConfigError> {
        choose(name, self.text(name, choices[0].0), choices)
    }

    fn flag(&mut self, name: &'static str, default: bool) -> Result<bool, ConfigError> {
        let text = self.text(name, if default { "true" } else { "false" });
        choose(name, text, &[("true", true), ("false", false)])
    }
}

fn choose<T: Copy>(name: &str, text: &str, choices: &[(&str, T)]) -> Result<T, ConfigError> {
    let found = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(text.trim()));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(choice, _)| *choice));
        ConfigError::at(name, "unknown value", suggest(text, &names))
    })
}

impl Options {
    pub(super) fn parse(given: &BTreeMap<String, String>) -> Result<Self, ConfigError> {
        let mut reader = Reader { given, known: Vec::new() };
        let options = Self::read(&mut reader)?;
        match given.keys().find(|name| !reader.known.contains(&name.as_str())) {
            Some(name) => {
                Err(ConfigError::at(name, "unknown setting", suggest(name, &reader.known)))
            }
            None => Ok(options),
        }
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self, ConfigError> {
        let decimal = [
            ("precise", DecimalMode::Precise),
            ("double", DecimalMode::Double),
            ("string", DecimalMode::String),
        ];
        let time = [
            ("adaptive", TimeMode::Adaptive),
            ("adaptive_time_microseconds", TimeMode::AdaptiveTimeMicroseconds),
            ("connect", TimeMode::Connect),
            ("isostring", TimeMode::IsoString),
            ("microseconds", TimeMode::Microseconds),
            ("nanoseconds", TimeMode::Nanoseconds),
        ];
        let binary = [
            ("bytes", BinaryMode::Bytes),
            ("base64", BinaryMode::Base64),
            ("base64-url-safe", BinaryMode::Base64UrlSafe),
            ("hex", BinaryMode::Hex),
        ];
        let adjustment = [("none", false), ("avro", true)];
        let operations = [
            ("c", Some("insert")),
            ("u", Some("update")),
            ("d", Some("delete")),
            ("t", Some("truncate")),
            ("none", None),
        ];
        let skipped = reader.text("skipped.operations", "t").split(',');
        let skipped =
            skipped.filter_map(|op| choose("skipped.operations", op, &operations).transpose());
        reader.choice("hstore.handling.mode", &[("json", ())])?;
        let placeholder =
            reader.text("unavailable.value.placeholder", "__debezium_unavailable_value");
        if placeholder.starts_with("hex:") {
            let problem = "a placeholder in hexadecimal is not supported";
            return Err(ConfigError::at(
                "unavailable.value.placeholder",
                problem,
                "write it as text",
            ));
        }
        Ok(Self {
            skipped: skipped.collect::<Result<_, _>>()?,
            placeholder: placeholder.into(),
            decimal: reader.choice("decimal.handling.mode", &decimal)?,
            time: reader.choice("time.precision.mode", &time)?,
            binary: reader.choice("binary.handling.mode", &binary)?,
            has_string_intervals: reader
                .choice("interval.handling.mode", &[("numeric", false), ("string", true)])?,
            includes_unknown_types: reader.flag("include.unknown.datatypes", false)?,
            sends_tombstones: reader.flag("tombstones.on.delete", true)?,
            adjusts_schema_names: reader.choice("schema.name.adjustment.mode", &adjustment)?,
            adjusts_field_names: reader.choice("field.name.adjustment.mode", &adjustment)?,
            has_context_headers: reader.flag("extended.headers.enabled", true)?,
            replaces_null_with_default: reader.flag("replace.null.with.default", true)?,
            has_unique_keys: reader.flag("key.enforce.uniqueness", false)?,
            expands_json_payload: reader.flag("table.expand.json.payload", false)?,
            empty_payload_is_tombstone: reader.flag("route.tombstone.on.empty.payload", false)?,
        })
    }
}
