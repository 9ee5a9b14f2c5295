//! At-least-once delivery to Kafka, through producers that all shards share.
//!
//! An idempotent producer keeps order across its own retries. But when a record batch is refused or
//! times out, it goes on to send the records queued behind it, so offset 2 could be stored without
//! offset 1. Two things prevent that:
//!
//! - With `enable.gapless.guarantee`, such a failure stops the producer. The broker refuses the
//!   batches that are already in flight, because their sequence numbers now have a gap.
//! - That does not protect a producer's first batch on a partition, or a channel that is spread
//!   over several partitions. So if a record is the first on its partition, or is larger than any
//!   that its topic has accepted, the rest of its channel waits for the next call.

use std::sync::Arc;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::cluster::{Cluster, Linger};
use super::producer::Producer;
use super::reports::PendingReports;
use super::routing::{by_partition, route};
use super::settings::Settings;
use crate::shared_connection::SharedConnection;
use crate::{Failure, InFlightWindow, InvalidSetting, Message, Report, Sink};

/// Batches of at least this many messages use the producer that lingers.
const BULK: usize = 128;

/// Produces a record for each message.
pub struct Kafka {
    cluster: Arc<Cluster>,
    /// The producers for small and for large batches. A channel can switch between them without
    /// losing order, because it is never in two calls at once.
    low_latency: SharedConnection<Producer>,
    bulk: SharedConnection<Producer>,
}

impl Kafka {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        let cluster = Arc::new(Cluster::new(settings)?);
        Ok(Self {
            cluster,
            low_latency: SharedConnection::default(),
            bulk: SharedConnection::default(),
        })
    }

    /// The producer for a batch of this many `messages`, and the holder to discard it from.
    async fn producer(
        &self,
        messages: usize,
    ) -> Result<(&SharedConnection<Producer>, Arc<Producer>), Failure> {
        let (shared, linger) = match messages {
            ..BULK => (&self.low_latency, Linger::Never),
            _ => (&self.bulk, Linger::Briefly),
        };
        let gapless = [("enable.gapless.guarantee", "true")];
        Ok((shared, shared.get(async { Producer::new(&self.cluster, linger, &gapless) }).await?))
    }
}

#[async_trait]
impl Sink for Kafka {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let (shared, producer) = self.producer(messages.len()).await?;
        let addresses =
            route(&producer, messages).await.inspect_err(|_| shared.discard(&producer))?;
        let mut pending = PendingReports::with_capacity(messages.len());
        let (mut window, mut error) = (InFlightWindow::default(), None);
        let mut sizes = vec![0; messages.len()];
        for index in by_partition(messages, &addresses) {
            let message = &messages[index];
            if !window.admits(message) {
                continue;
            }
            let queued = addresses[index]
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|to| Ok((to, producer.enqueue(to, message, index, &mut pending)?)));
            match queued {
                Ok((to, Ok(size))) => {
                    sizes[index] = size;
                    if to.topic.has_accepted(to.partition, size) {
                        continue;
                    }
                }
                Ok((_, Err(Code::QueueFull))) => break,
                Ok((_, Err(code))) => error = Some(code),
                Err(rejection) => report.reject(index, rejection),
            }
            window.close(message);
        }
        let mut rejected = false;
        for (index, result) in
            producer.collect(pending).await.inspect_err(|_| shared.discard(&producer))?
        {
            let (Ok(to), size) = (&addresses[index], sizes[index]) else { continue };
            match result.map_err(|code| (code, producer.classify_error(to, size, code))) {
                Ok(_) => {
                    to.topic.record_accepted(to.partition, size);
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
            shared.discard(&producer);
        }
        match error {
            Some(code) if !rejected => Err(producer.failure(code)),
            _ => Ok(()),
        }
    }

    async fn check(&self) -> Result<(), Failure> {
        let (shared, producer) = self.producer(0).await?;
        producer.check().await.inspect_err(|_| shared.discard(&producer))
    }
}
