//! The records of Kafka topics, byte for byte.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

use super::{TIMEOUT, eventually, setting};

#[derive(Clone, Debug)]
pub struct Record {
    pub topic: String,
    pub partition: i32,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: BTreeMap<String, String>,
}

impl Record {
    pub fn is_ours(&self) -> bool {
        self.headers.contains_key("courier-id")
    }

    pub fn key_text(&self) -> Option<&str> {
        self.key.as_deref().map(|key| str::from_utf8(key).unwrap())
    }

    pub fn value_text(&self) -> Option<&str> {
        self.value.as_deref().map(|value| str::from_utf8(value).unwrap())
    }

    /// Null for a tombstone.
    pub fn json(&self) -> Value {
        self.value.as_ref().map_or(Value::Null, |value| serde_json::from_slice(value).unwrap())
    }
}

/// The committed records of the shared Kafka's topics whose names contain `part`, in each partition's order.
pub async fn records(part: &str) -> Vec<Record> {
    let part = part.to_owned();
    tokio::task::spawn_blocking(move || read(&part)).await.unwrap()
}

/// Waits until there are at least `count`.
pub async fn records_until(part: &str, count: usize) -> Vec<Record> {
    let mut found = Vec::new();
    eventually(&format!("{count} records are in {part}"), async || {
        found = records(part).await;
        found.len() >= count
    })
    .await;
    found
}

fn read(part: &str) -> Vec<Record> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", format!("127.0.0.1:{}", setting("KAFKA")));
    for (name, value) in [
        ("group.id", part),
        ("enable.auto.commit", "false"),
        ("enable.partition.eof", "true"),
        ("fetch.wait.max.ms", "20"),
    ] {
        config.set(name, value);
    }
    let (consumer, mut partitions): (BaseConsumer, _) =
        (config.create().unwrap(), TopicPartitionList::new());
    for topic in consumer
        .fetch_metadata(None, TIMEOUT)
        .unwrap()
        .topics()
        .iter()
        .filter(|it| it.name().contains(part))
    {
        for partition in topic.partitions() {
            partitions
                .add_partition_offset(topic.name(), partition.id(), Offset::Beginning)
                .unwrap();
        }
    }
    consumer.assign(&partitions).unwrap();
    let (mut records, mut unfinished) = (Vec::new(), partitions.count());
    while unfinished > 0 {
        let record = match consumer.poll(Duration::from_secs(30)).expect("Kafka answers") {
            Err(KafkaError::PartitionEOF(_)) => {
                unfinished -= 1;
                continue;
            }
            record => record.unwrap(),
        };
        let headers = record.headers().into_iter().flat_map(Headers::iter);
        records.push(Record {
            topic: record.topic().into(),
            partition: record.partition(),
            key: record.key().map(Into::into),
            value: record.payload().map(Into::into),
            headers: headers
                .filter_map(|it| Some((it.key.into(), String::from_utf8_lossy(it.value?).into())))
                .collect(),
        });
    }
    records
}
