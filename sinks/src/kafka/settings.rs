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
    /// How the record's value is encoded.
    pub format: Format,
    /// Passed to librdkafka. Properties that the delivery guarantees depend on, such as `acks`, are
    /// refused.
    pub properties: BTreeMap<String, String>,
    /// The topic in which [`TransactionalKafka`](super::TransactionalKafka) stores its cursors.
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
