//! Taking Debezium's place: its format, its topics, its configuration, and the cut-over.

mod avro;
mod connect;
mod cut_over;
mod differential;
mod format;
mod import;
mod outbox;
mod topics;
mod values;

use crate::support::setting;

/// A Kafka sink called `name` that creates its topics. More keys can be appended.
fn kafka_sink(name: &str) -> String {
    format!(
        "[sinks.{name}]\ntype = 'kafka'\nbrokers = '127.0.0.1:{}'\ncreate_topics = {{ partitions = 3 }}\n",
        setting("KAFKA")
    )
}

/// The same in Debezium's format.
fn debezium_sink(name: &str, prefix: &str) -> String {
    format!("{}format = 'debezium'\ntopic_prefix = '{prefix}'\n", kafka_sink(name))
}
