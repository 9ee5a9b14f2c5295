//! At-least-once delivery to Kafka, through producers that the shards share.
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
//!
//! Stopping a producer costs all its shards their queued records and a new connection. So a topic that
//! has just refused a record gets a producer that does not stop, and only one record of each channel
//! in a call. That also keeps an invalid record from failing the ones before it again and again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::cluster::{Cluster, Linger};
use super::codes;
use super::producer::Producer;
use super::reports::{PendingReports, merge_by_message};
use super::routing::{by_partition, route};
use super::settings::Settings;
use crate::shared_connection::SharedConnection;
use crate::{Blame, Failure, InFlightWindow, InvalidSetting, Message, Report, Sink};

/// Batches of at least this many messages use the producer that lingers.
const BULK: usize = 128;
/// How many producers the shards' small batches are spread over.
///
/// librdkafka makes a request for each partition, has at most five in flight on a connection, and the broker
/// handles those one at a time. With a single producer, a steady load to a distant broker would queue there.
const LOW_LATENCY_PRODUCERS: usize = 4;
/// For how long after a refusal its topic's records are sent with care.
const CAREFUL_FOR: Duration = Duration::from_secs(5);
/// How often to send a batch that fails only because of other shards' records.
const ATTEMPTS: usize = 3;

/// Produces a record for each message.
pub struct Kafka {
    cluster: Arc<Cluster>,
    /// The producers for small and for large batches. A channel can switch between them without
    /// losing order, because it is never in two calls at once.
    low_latency: [SharedConnection<Producer>; LOW_LATENCY_PRODUCERS],
    bulk: SharedConnection<Producer>,
    careful: SharedConnection<Producer>,
    /// The topics that have lately refused a record, and when.
    refusing: Mutex<HashMap<String, Instant>>,
}

/// The messages of a batch that go through one producer.
#[derive(Default)]
struct Part<'a> {
    is_careful: bool,
    messages: Vec<&'a Message>,
    /// Where each is in the batch.
    indexes: Vec<usize>,
}

impl Kafka {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        let cluster = Arc::new(Cluster::new(settings)?);
        Ok(Self {
            cluster,
            low_latency: Default::default(),
            bulk: SharedConnection::default(),
            careful: SharedConnection::default(),
            refusing: Mutex::default(),
        })
    }

    /// The producer for `part`, and the holder to discard it from.
    async fn producer(
        &self,
        part: &Part<'_>,
    ) -> Result<(&SharedConnection<Producer>, Arc<Producer>), Failure> {
        self.cluster.require_token().await?;
        let shard = part.messages.first().map_or(0, |message| usize::from(message.shard));
        let (shared, linger, is_gapless) = match part.messages.len() {
            _ if part.is_careful => (&self.careful, Linger::Briefly, "false"),
            ..BULK => (&self.low_latency[shard % LOW_LATENCY_PRODUCERS], Linger::Never, "true"),
            _ => (&self.bulk, Linger::Briefly, "true"),
        };
        let extra = [("enable.gapless.guarantee", is_gapless)];
        let get = || shared.get(async { Producer::new(&self.cluster, linger, &extra) });
        let mut producer = get().await?;
        // A producer's batch size is fixed.
        if producer.batch_size != self.cluster.batch_size() {
            shared.discard(&producer);
            producer = get().await?;
        }
        Ok((shared, producer))
    }

    /// Splits a batch into the usual part and the careful one. No channel is in both, and what is in
    /// neither waits for the next call.
    fn split<'a>(&self, messages: &'a [Message]) -> [Part<'a>; 2] {
        let mut refusing = self.refusing.lock();
        refusing.retain(|_, since| since.elapsed() < CAREFUL_FOR);
        let mut careful = Part { is_careful: true, ..Part::default() };
        if refusing.is_empty() {
            drop(refusing);
            let indexes = (0..messages.len()).collect();
            return [
                Part { is_careful: false, messages: messages.iter().collect(), indexes },
                careful,
            ];
        }
        let (mut usual, mut window) = (Part::default(), InFlightWindow::default());
        for (index, message) in messages.iter().enumerate() {
            let topic = self.cluster.settings.topic.render(message).unwrap_or_default();
            if window.admits(message) && window.stays_on(&topic, message) {
                let part = if refusing.contains_key(&topic) { &mut careful } else { &mut usual };
                part.messages.push(message);
                part.indexes.push(index);
                if part.is_careful {
                    window.close(message);
                }
            }
        }
        [usual, careful]
    }

    /// Sends `part` once. The inner error means that no message got an outcome, through no fault of
    /// theirs or of the cluster.
    async fn attempt(
        &self,
        part: &Part<'_>,
        report: &mut Report,
    ) -> Result<Result<(), Failure>, Failure> {
        let Part { messages, indexes, is_careful } = part;
        let (shared, producer) = self.producer(part).await?;
        let addresses =
            route(&producer, messages).await.inspect_err(|_| shared.discard(&producer))?;
        let mut pending = PendingReports::with_capacity(messages.len());
        let (mut window, mut errors) = (InFlightWindow::default(), Vec::new());
        let (mut sizes, mut has_outcome) = (vec![None; messages.len()], false);
        for index in by_partition(messages, &addresses) {
            let message = messages[index];
            if !window.admits(message) {
                continue;
            }
            let queued = addresses[index]
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|to| Ok((to, producer.enqueue(to, message, index, &mut pending)?)));
            match queued {
                Ok((to, Ok(size))) => {
                    sizes[index] = Some(size);
                    if to.topic.has_accepted(to.partition, size) {
                        continue;
                    }
                }
                Ok((_, Err(Code::QueueFull))) => break,
                Ok((_, Err(code))) => errors.push(code),
                Err(rejection) => {
                    report.reject(indexes[index], rejection);
                    has_outcome = true;
                }
            }
            window.close(message);
        }
        let mut is_spent = !errors.is_empty();
        let reports = producer.collect(pending).await.inspect_err(|_| shared.discard(&producer))?;
        for (index, result) in merge_by_message(reports, messages.len()) {
            // A message has no size if its first record was queued and its tombstone was not.
            let (Ok(to), Some(size)) = (&addresses[index], sizes[index]) else { continue };
            let Err(code) = result else {
                to.topic.record_accepted(to.partition, size);
                report.acknowledge(indexes[index]);
                has_outcome = true;
                continue;
            };
            let rejection = producer.classify_error(to, size, code);
            // The size of records is taken care of by `has_accepted`.
            let is_refusal = code == Code::InvalidDifferentRecord
                || rejection
                    .as_ref()
                    .is_some_and(|it| it.is_transient() && it.blame != Blame::Destination);
            if is_refusal {
                self.refusing.lock().insert(to.topic.name.clone(), Instant::now());
            }
            is_spent |= !(*is_careful && is_refusal);
            has_outcome |= rejection.is_some();
            match rejection {
                Some(rejection) => report.reject(indexes[index], rejection),
                None => errors.push(code),
            }
        }
        if is_spent || producer.is_retired() {
            shared.discard(&producer);
        }
        match (errors.iter().find(|code| !codes::is_caused_by_another(**code)), errors.first()) {
            (Some(cause), _) => Err(producer.failure(cause)),
            (None, Some(code)) if !has_outcome => Ok(Err(producer.failure(code))),
            _ => Ok(Ok(())),
        }
    }
}

#[async_trait]
impl Sink for Kafka {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        for part in self.split(messages) {
            if part.messages.is_empty() {
                continue;
            }
            for attempt in 1..=ATTEMPTS {
                match self.attempt(&part, report).await? {
                    Ok(()) => break,
                    Err(failure) if attempt == ATTEMPTS => return Err(failure),
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }

    async fn check(&self) -> Result<(), Failure> {
        let (shared, producer) = self.producer(&Part::default()).await?;
        producer.check().await.inspect_err(|_| shared.discard(&producer))
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::mocking::MockCluster;
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    use super::*;
    use crate::Outcome;

    /// Sends a message to each of `topics` and returns who is to blame for each that is rejected.
    async fn blamed(sink: &Kafka, topics: &[&str]) -> Vec<Option<Blame>> {
        let message = |topic: &&str| Message { channel: (*topic).into(), ..Message::default() };
        let (messages, mut report) =
            (Vec::from_iter(topics.iter().map(message)), Report::new(topics.len()));
        sink.send(&messages, &mut report).await.unwrap();
        let blame = |outcome| match outcome {
            Outcome::Acknowledged => None,
            Outcome::Rejected(rejection) => Some(rejection.blame),
            Outcome::Unknown => panic!("a message has no outcome"),
        };
        report.into_outcomes().into_iter().map(blame).collect()
    }

    async fn until_acknowledged(sink: &Kafka, topic: &str) {
        let since = Instant::now();
        while blamed(sink, &[topic]).await != [None] {
            assert!(since.elapsed() < Duration::from_secs(30), "{topic} stays unavailable");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    #[tokio::test]
    async fn an_unknown_refusal_is_unexplained_and_a_known_one_is_the_messages_fault() {
        let kafka = MockCluster::new(1).unwrap();
        kafka.create_topic("t", 1, 1).unwrap();
        let sink = Kafka::new(Settings::new(kafka.bootstrap_servers())).unwrap();
        for (error, blame) in [
            (RDKafkaRespErr::RD_KAFKA_RESP_ERR_POLICY_VIOLATION, Blame::Unknown),
            (RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN, Blame::Unknown),
            (RDKafkaRespErr::RD_KAFKA_RESP_ERR_INVALID_RECORD, Blame::Message),
        ] {
            until_acknowledged(&sink, "t").await;
            kafka.request_errors(RDKafkaApiKey::Produce, &[error]);
            assert_eq!(blamed(&sink, &["t"]).await, [Some(blame)]);
        }
        until_acknowledged(&sink, "t").await;
    }

    #[tokio::test]
    async fn a_partition_that_loses_its_leader_is_unavailable_until_it_has_one() {
        let kafka = MockCluster::new(1).unwrap();
        // From version 10 the reply names the new leader, and the mock crashes if there is none.
        kafka.apiversion(RDKafkaApiKey::Produce, Some(0), Some(9)).unwrap();
        let sink = Kafka::new(Settings::new(kafka.bootstrap_servers())).unwrap();
        for topic in ["lost", "kept"] {
            kafka.create_topic(topic, 1, 1).unwrap();
            until_acknowledged(&sink, topic).await;
        }
        kafka.partition_leader("lost", 0, None).unwrap();
        let since = Instant::now();
        assert_eq!(blamed(&sink, &["lost", "kept"]).await, [Some(Blame::Destination), None]);
        assert!(since.elapsed() < Duration::from_secs(10), "it took {:?}", since.elapsed());
        kafka.partition_leader("lost", 0, Some(1)).unwrap();
        until_acknowledged(&sink, "lost").await;
    }
}
