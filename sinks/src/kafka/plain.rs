//! Kafka at least once, through one producer for all shards.
//!
//! An idempotent producer keeps order through retries, but after a refused batch or a timeout it
//! sends what was queued behind, leaving a gap. Two things prevent that here:
//!
//! - With `enable.gapless.guarantee` such a failure ends the producer, and the broker refuses the
//!   batches already on their way because of their sequence numbers.
//! - That covers neither a producer's first batch on a partition nor a channel that goes to
//!   several partitions. So a record that is the first on its partition, or larger than any its
//!   topic has taken, is the last of its channel in its wave.

use std::sync::Arc;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::Settings;
use super::cluster::Cluster;
use super::producer::{Producer, Record};
use super::reports::Tally;
use crate::link::Link;
use crate::{Failure, InvalidSetting, Message, Report, Sink, Wave};

/// Produces a record for each message.
pub struct Kafka {
    cluster: Arc<Cluster>,
    link: Link<Producer>,
}

impl Kafka {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        Ok(Self { cluster: Arc::new(Cluster::new(settings)?), link: Link::default() })
    }

    async fn producer(&self) -> Result<Arc<Producer>, Failure> {
        let create =
            async { Producer::new(&self.cluster, &[("enable.gapless.guarantee", "true")]) };
        self.link.get(create).await
    }
}

fn is_proven(producer: &Producer, record: &Record) -> bool {
    matches!(producer.topics().get(&record.topic), Some(Ok(topic))
        if record.size <= topic.largest && topic.written.get(record.partition) == Some(&true))
}

fn prove(producer: &Producer, record: &Record) {
    if let Some(Ok(topic)) = producer.topics().get(&record.topic) {
        topic.largest = topic.largest.max(record.size);
        if let Some(written) = topic.written.get_mut(record.partition) {
            *written = true;
        }
    }
}

#[async_trait]
impl Sink for Kafka {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let producer = self.producer().await?;
        let topics =
            producer.route(messages).await.inspect_err(|_| self.link.discard(&producer))?;
        let (tally, fates) = Tally::new();
        let (mut wave, mut error) = (Wave::default(), None);
        let mut records: Vec<Option<Record>> = messages.iter().map(|_| None).collect();
        for (index, (message, topic)) in messages.iter().zip(topics).enumerate() {
            if !wave.admits(message) {
                continue;
            }
            match topic.and_then(|topic| producer.enqueue(topic, message, (tally.clone(), index))) {
                Ok(Ok(record)) => {
                    if is_proven(&producer, records[index].insert(record)) {
                        continue;
                    }
                }
                Ok(Err(Code::QueueFull)) => break,
                Ok(Err(code)) => error = Some(code),
                Err(rejection) => report.reject(index, rejection),
            }
            wave.close(message);
        }
        drop(tally);
        let mut rejected = false;
        for (index, fate) in
            producer.collect(fates).await.inspect_err(|_| self.link.discard(&producer))?
        {
            let Some(record) = &records[index] else { continue };
            match fate.map_err(|code| (code, producer.blame(record, code))) {
                Ok(_) => {
                    prove(&producer, record);
                    report.acknowledge(index);
                }
                Err((_, Some(rejection))) => {
                    report.reject(index, rejection);
                    rejected = true;
                }
                Err((code, None)) => _ = error.get_or_insert(code),
            }
        }
        if rejected || error.is_some() || producer.batch_size != self.cluster.batch_size() {
            self.link.discard(&producer);
        }
        match error {
            Some(code) if !rejected => Err(producer.failure(code)),
            _ => Ok(()),
        }
    }

    async fn check(&self) -> Result<(), Failure> {
        self.producer().await?.check().await
    }
}
