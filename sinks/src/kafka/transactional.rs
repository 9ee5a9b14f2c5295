//! Kafka exactly once: a transaction for each batch.
//!
//! A lane's name is both its `transactional.id`, so that the broker fences earlier producers, and
//! a consumer group. Each transaction writes the cursor as a record of the cursor topic and
//! commits that record's offset for the group. The offset's own metadata is too small for a cursor
//! with many holes, and searching the topic would wait for other lanes' open transactions.

use std::sync::Arc;

use async_trait::async_trait;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, ConsumerGroupMetadata};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::Producer as _;
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};

use super::Settings;
use super::cluster::{Cluster, describe};
use super::producer::{Producer, TIMEOUT};
use super::reports::{Context, Tally};
use crate::{Claim, Commit, Failure, InvalidSetting, Lane, Message, OnceSink, Stored};

/// Produces a record for each message, once as a `read_committed` consumer sees it.
pub struct TransactionalKafka(Arc<Cluster>);

struct KafkaClaim {
    producer: Producer,
    lane: String,
    term: i64,
    group: Arc<ConsumerGroupMetadata>,
}

impl ConsumerContext for Context {}

impl TransactionalKafka {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        Ok(Self(Arc::new(Cluster::new(settings)?)))
    }

    /// Creates the cursor topic before any client names it, which could create it uncompacted.
    async fn ensure_cursor_topic(&self, producer: &Producer) -> Result<(), Failure> {
        let name = &self.0.settings.cursor_topic;
        let admin: AdminClient<_> = self
            .0
            .config()
            .create_with_context(Context::default())
            .map_err(|error| self.0.failure(describe(&error)))?;
        let topic = NewTopic::new(name, 1, TopicReplication::Fixed(-1))
            .set("cleanup.policy", "compact")
            .set("segment.bytes", "16777216");
        let options =
            AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT));
        let created = admin.create_topics([&topic], &options).await;
        tokio::task::spawn_blocking(move || drop(admin));
        // Creating fails harmlessly when the topic exists, whether or not the user may create.
        match producer.partitions(name).await? {
            Ok(_) => Ok(()),
            Err(code) => {
                let refusal = created.ok().and_then(|mut results| results.pop()?.err());
                let code = refusal.map_or(code, |(_, code)| code);
                Err(self.0.failure(format_args!("cannot use the cursor topic {name:?}: {code}")))
            }
        }
    }
}

/// Reads the lane's last committed cursor, stored as the term, a space and the position.
fn read_cursor(
    mut config: ClientConfig,
    topic: &str,
    lane: &str,
) -> KafkaResult<(ConsumerGroupMetadata, Stored)> {
    let consumer: BaseConsumer<_> = config
        .set("group.id", lane)
        .set("enable.auto.commit", "false")
        .set("auto.offset.reset", "error")
        .set("enable.partition.eof", "true")
        .set("fetch.wait.max.ms", "10")
        .set("queued.min.messages", "1")
        .create_with_context(Context::default())?;
    let group = consumer.group_metadata().ok_or(KafkaError::Global(Code::UnknownGroup))?;
    let mut list = TopicPartitionList::new();
    list.add_partition(topic, 0);
    // Being `read_committed`, this waits until the lane's last transaction has ended.
    let list = consumer.committed_offsets(list, TIMEOUT)?;
    let entry =
        list.find_partition(topic, 0).ok_or(KafkaError::OffsetFetch(Code::UnknownPartition))?;
    entry.error()?;
    let Offset::Offset(offset) = entry.offset() else { return Ok((group, Stored::default())) };
    drop(consumer);
    // The record is known to be committed, and other lanes' transactions must not hide it.
    let consumer: BaseConsumer<_> =
        config.set("isolation.level", "read_uncommitted").create_with_context(Context::default())?;
    consumer.assign(&list)?;
    let value = match consumer.poll(TIMEOUT) {
        Some(Ok(record)) if record.offset() == offset && record.key() == Some(lane.as_bytes()) => {
            String::from_utf8_lossy(record.payload().unwrap_or_default()).into_owned()
        }
        // Someone has deleted the record.
        Some(
            Ok(_)
            | Err(
                KafkaError::PartitionEOF(_) | KafkaError::MessageConsumption(Code::AutoOffsetReset),
            ),
        ) => String::new(),
        Some(Err(error)) => return Err(error),
        None => return Err(KafkaError::MessageConsumption(Code::OperationTimedOut)),
    };
    let stored = value.split_once(' ').and_then(|(term, position)| {
        Some(Stored { term: term.parse().ok()?, position: Some(position.into()) })
    });
    Ok((group, stored.unwrap_or_default()))
}

#[async_trait]
impl OnceSink for TransactionalKafka {
    async fn claim(&self, lane: &Lane, term: i64) -> Result<(Box<dyn Claim>, Stored), Failure> {
        let lane = lane.to_string();
        // With sparse connections, a commit that loses its broker never connects again.
        let producer = Producer::new(
            &self.0,
            &[("transactional.id", &lane), ("enable.sparse.connections", "false")],
        )?;
        producer.check().await?;
        self.ensure_cursor_topic(&producer).await?;
        let (cluster, name) = (self.0.clone(), lane.clone());
        producer.call(|inner| inner.init_transactions(TIMEOUT)).await?;
        let (group, stored) = producer
            .call(move |_| read_cursor(cluster.config(), &cluster.settings.cursor_topic, &name))
            .await?;
        Ok((Box::new(KafkaClaim { producer, lane, term, group: Arc::new(group) }), stored))
    }

    async fn check(&self) -> Result<(), Failure> {
        Producer::new(&self.0, &[])?.check().await
    }
}

impl KafkaClaim {
    async fn finish(&self, cursor_offset: i64) -> Result<(), Failure> {
        let (group, cluster) = (self.group.clone(), self.producer.cluster.clone());
        self.producer
            .call(move |inner| {
                let mut list = TopicPartitionList::new();
                list.add_partition_offset(
                    &cluster.settings.cursor_topic,
                    0,
                    Offset::Offset(cursor_offset),
                )?;
                inner.send_offsets_to_transaction(&list, &group, TIMEOUT)?;
                // The last report is counted as outstanding for an instant after its callback, and
                // a commit that sees it sleeps for 100 ms.
                let since = std::time::Instant::now();
                while inner.in_flight_count() > 0 && since.elapsed().as_millis() < 20 {
                    std::thread::yield_now();
                }
                inner.commit_transaction(TIMEOUT)
            })
            .await
    }
}

#[async_trait]
impl Claim for KafkaClaim {
    async fn commit(&mut self, messages: &[Message], position: &str) -> Result<Commit, Failure> {
        let producer = &self.producer;
        if producer.batch_size < producer.cluster.batch_size() {
            return Err(producer.failure("connecting anew, to try larger batches again"));
        }
        let topics = producer.route(messages).await?;
        // An aborted record still fills the log, and consumers that read uncommitted see it.
        let foreseen =
            topics.iter().zip(messages).enumerate().filter_map(|(index, (topic, message))| {
                Some((
                    index,
                    topic.clone().and_then(|topic| producer.foresee(&topic, message)).err()?,
                ))
            });
        let foreseen: Vec<_> = foreseen.collect();
        if !foreseen.is_empty() {
            return Ok(Commit::Rejected(foreseen));
        }
        producer.call(|inner| inner.begin_transaction()).await?;
        let (tally, fates) = Tally::new();
        let (mut records, mut rejected, mut error) = (Vec::new(), Vec::new(), None);
        for (index, (message, topic)) in messages.iter().zip(topics).enumerate() {
            let queued =
                topic.and_then(|topic| producer.enqueue(topic, message, (tally.clone(), index)));
            let queued = queued.map_err(|rejection| rejected.push((index, rejection))).ok();
            records.push(queued.and_then(|queued| queued.map_err(|code| error = Some(code)).ok()));
        }
        let cursor = format!("{} {position}", self.term);
        let cursor_queued = producer.enqueue_cursor(&self.lane, &cursor, (tally, messages.len()));
        let mut cursor_offset = None;
        for (index, fate) in producer.collect(fates).await? {
            match (records.get(index), fate) {
                (None, Ok(offset)) => cursor_offset = Some(offset),
                (Some(_), Ok(_)) => {}
                (record, Err(code)) => {
                    match record.and_then(|record| producer.blame(record.as_ref()?, code)) {
                        Some(rejection) => rejected.push((index, rejection)),
                        None => _ = error.get_or_insert(code),
                    }
                }
            }
        }
        if let (Some(offset), None, true) = (cursor_offset, error, rejected.is_empty()) {
            return self.finish(offset).await.map(|()| Commit::Stored);
        }
        if !rejected.is_empty() {
            producer.call(|inner| inner.abort_transaction(TIMEOUT)).await?;
            return Ok(Commit::Rejected(rejected));
        }
        // The next claim of the lane aborts the transaction.
        cursor_queued?;
        Err(producer.failure(error.unwrap_or(Code::Fail)))
    }
}
