//! Kafka at least once, through producers that all shards share.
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
use super::cluster::{Cluster, Linger};
use super::producer::Producer;
use super::reports::Tally;
use super::routing::by_partition;
use crate::link::Link;
use crate::{Failure, InFlightWindow, InvalidSetting, Message, Report, Sink};

/// A batch of this many messages is worth a producer that lingers.
const BULK: usize = 128;

/// Produces a record for each message.
pub struct Kafka {
    cluster: Arc<Cluster>,
    /// A channel can change between the two, since it is in one call at a time.
    prompt: Link<Producer>,
    bulk: Link<Producer>,
}

impl Kafka {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        let cluster = Arc::new(Cluster::new(settings)?);
        Ok(Self { cluster, prompt: Link::default(), bulk: Link::default() })
    }

    /// The producer for a batch of so many `messages`, and the link that holds it.
    async fn producer(&self, messages: usize) -> Result<(&Link<Producer>, Arc<Producer>), Failure> {
        let (link, linger) = match messages {
            ..BULK => (&self.prompt, Linger::Never),
            _ => (&self.bulk, Linger::Briefly),
        };
        let gapless = [("enable.gapless.guarantee", "true")];
        Ok((link, link.get(async { Producer::new(&self.cluster, linger, &gapless) }).await?))
    }
}

#[async_trait]
impl Sink for Kafka {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let (link, producer) = self.producer(messages.len()).await?;
        let addresses = producer.route(messages).await.inspect_err(|_| link.discard(&producer))?;
        let (tally, fates) = Tally::new(messages.len());
        let (mut wave, mut error) = (InFlightWindow::default(), None);
        let mut sizes = vec![0; messages.len()];
        for index in by_partition(messages, &addresses) {
            let message = &messages[index];
            if !wave.admits(message) {
                continue;
            }
            let queued = addresses[index]
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|to| Ok((to, producer.enqueue(to, message, (tally.clone(), index))?)));
            match queued {
                Ok((to, Ok(size))) => {
                    sizes[index] = size;
                    if to.topic.has_taken(to.partition, size) {
                        continue;
                    }
                }
                Ok((_, Err(Code::QueueFull))) => break,
                Ok((_, Err(code))) => error = Some(code),
                Err(rejection) => report.reject(index, rejection),
            }
            wave.close(message);
        }
        drop(tally);
        let mut rejected = false;
        for (index, fate) in
            producer.collect(fates).await.inspect_err(|_| link.discard(&producer))?
        {
            let (Ok(to), size) = (&addresses[index], sizes[index]) else { continue };
            match fate.map_err(|code| (code, producer.blame(to, size, code))) {
                Ok(_) => {
                    to.topic.note_taken(to.partition, size);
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
            link.discard(&producer);
        }
        match error {
            Some(code) if !rejected => Err(producer.failure(code)),
            _ => Ok(()),
        }
    }

    async fn check(&self) -> Result<(), Failure> {
        self.producer(0).await?.1.check().await
    }
}
