//! The settings of both Kafka sinks.

use std::collections::BTreeMap;

use crate::{Format, Template};

/// The settings of the Kafka sink.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// `host:port` pairs, separated by commas.
    pub brokers: String,
    /// The topic.
    pub topic: Template,
    /// The record's key, which chooses its partition.
    pub record_key: Template,
    /// The layout of the record's value.
    pub format: Format,
    /// Passed to librdkafka, except for those that the sink's promises rest on.
    pub properties: BTreeMap<String, String>,
    /// Where [`TransactionalKafka`] keeps cursors.
    pub cursor_topic: String,
}

impl Settings {
    /// The defaults.
    pub fn new(brokers: String) -> Self {
        Self {
            brokers,
            topic: Template::namespace(),
            record_key: Template::channel(),
            format: Format::Raw,
            properties: BTreeMap::new(),
            cursor_topic: "pgcourier-cursors".into(),
        }
    }
}
