//! The settings that go with `format = "debezium"`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::config::error::ConfigError;
use crate::config::secret::Secret;

/// The settings of a sink whose format is [`Debezium`](pgcourier_sinks::Format::Debezium).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Debezium {
    /// Debezium's `topic.prefix`. Topics are `<prefix>.<schema>.<table>`, unless the sink has a `topic`.
    pub topic_prefix: Option<String>,
    /// How keys and values are encoded. The default is [`Converter::Json`].
    pub converter: Option<Converter>,
    /// How keys are encoded, if that differs.
    pub key_converter: Option<Converter>,
    /// The registry for [`Converter::Avro`].
    pub schema_registry: Option<SchemaRegistry>,
    /// The `debezium` table: settings by Debezium's own names, such as `decimal.handling.mode`.
    pub options: BTreeMap<String, String>,
}

/// One of Kafka Connect's converters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Converter {
    /// `JsonConverter` without schemas.
    #[default]
    Json,
    /// `JsonConverter` with a schema in each record.
    JsonSchemas,
    /// Confluent's `AvroConverter`.
    Avro,
    /// `StringConverter`, or `ByteArrayConverter` for bytes.
    String,
}

/// A schema registry with Confluent's API.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SchemaRegistry {
    /// Where its API starts.
    pub url: Secret,
    /// The user for HTTP basic authentication.
    pub username: Option<Secret>,
    /// That user's password.
    pub password: Option<Secret>,
    /// The certificate authorities to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
}

impl SchemaRegistry {
    /// A registry that needs no login.
    pub fn new(url: impl Into<Secret>) -> Self {
        Self { url: url.into(), username: None, password: None, ca_file: None }
    }
}

impl Converter {
    pub(crate) const NAMES: &[(&str, Self)] = &[
        ("json", Self::Json),
        ("json-schemas", Self::JsonSchemas),
        ("avro", Self::Avro),
        ("string", Self::String),
    ];
}

impl Debezium {
    /// For a sink with another format.
    pub(super) fn check_unused(&self) -> Result<(), ConfigError> {
        let keys = [
            ("topic_prefix", self.topic_prefix.is_some()),
            ("converter", self.converter.is_some()),
            ("key_converter", self.key_converter.is_some()),
            ("schema_registry", self.schema_registry.is_some()),
            ("debezium", !self.options.is_empty()),
        ];
        match keys.iter().find(|(_, is_set)| *is_set) {
            Some((key, _)) => Err(ConfigError::at(
                key,
                "only Debezium's format has this",
                "add format = \"debezium\"",
            )),
            None => Ok(()),
        }
    }

    pub(super) fn check(&self, needs_prefix: bool) -> Result<(), ConfigError> {
        let is_legal = |prefix: &String| {
            (1..=200).contains(&prefix.len())
                && prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        if !self.topic_prefix.as_ref().map_or(!needs_prefix, is_legal) {
            let problem =
                if self.topic_prefix.is_some() { "not usable in a topic" } else { "missing" };
            let hint = "set topic_prefix to Debezium's topic.prefix: up to 200 letters, digits, dots, _ and -";
            return Err(ConfigError::at("topic_prefix", problem, hint));
        }
        match (
            [self.converter, self.key_converter].contains(&Some(Converter::Avro)),
            &self.schema_registry,
        ) {
            (true, None) => Err(ConfigError::at(
                "schema_registry",
                "Avro needs one",
                "add schema_registry = { url = \"…\" }",
            )),
            (false, Some(_)) => Err(ConfigError::at(
                "schema_registry",
                "only Avro uses one",
                "add converter = \"avro\"",
            )),
            _ => Ok(()),
        }
    }
}
