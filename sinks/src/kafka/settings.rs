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
    /// How to create a topic that is missing. With `None`, that is left to the brokers.
    pub create_topics: Option<NewTopics>,
    /// Whether the delete of a captured row is sent as a tombstone.
    pub tombstones: bool,
}

/// The topics that the sink creates.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NewTopics {
    /// The default is the broker's `num.partitions`.
    pub partitions: Option<i32>,
    /// The default is the broker's `default.replication.factor`.
    pub replicas: Option<i32>,
    /// Topic settings, such as `cleanup.policy`.
    pub config: BTreeMap<String, String>,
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
            create_topics: None,
            tombstones: false,
        }
    }
}
