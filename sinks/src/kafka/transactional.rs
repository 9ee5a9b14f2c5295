//! Exactly-once delivery to Kafka: messages and their [cursor](super::cursors) share a transaction.
//!
//! The checkpoint key is the producer's `transactional.id`, so the broker fences off earlier
//! leaders. A transaction costs the broker as much as a thousand records, so during a backlog one
//! transaction covers several batches.

use std::sync::Arc;

use async_trait::async_trait;
use rdkafka::consumer::ConsumerGroupMetadata;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::Producer as _;
use rdkafka::{Offset, TopicPartitionList};

use super::cluster::{Cluster, Linger};
use super::cursors;
use super::producer::{Producer, TIMEOUT};
use super::reports::PendingReports;
use super::routing::{by_partition, route};
use super::settings::Settings;
use crate::{
    CheckpointKey, Claim, Commit, Failure, InvalidSetting, Message, OnceSink, Rejection, Stage,
    Stored,
};

/// Produces a record for each message. A `read_committed` consumer sees each exactly once.
pub struct TransactionalKafka(Arc<Cluster>);

struct KafkaClaim {
    producer: Producer,
    checkpoint_key: String,
    term: i64,
    group: Arc<ConsumerGroupMetadata>,
    /// Whether a transaction is open. Between calls, that means that it holds staged messages.
    in_transaction: bool,
}

/// The result of adding a batch to the transaction.
enum Produced {
    /// The whole batch is in the open transaction. If a cursor was written too, this is its offset.
    All(Option<i64>),
    /// None of the batch is in the transaction, because these messages were rejected.
    Nothing(Vec<(usize, Rejection)>),
}

impl TransactionalKafka {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        Ok(Self(Arc::new(Cluster::new(settings)?)))
    }
}

#[async_trait]
impl OnceSink for TransactionalKafka {
    async fn claim(
        &self,
        checkpoint_key: &CheckpointKey,
        term: i64,
    ) -> Result<(Box<dyn Claim>, Stored), Failure> {
        let checkpoint_key = checkpoint_key.to_string();
        // With sparse connections, librdkafka never reconnects for a commit that loses its broker.
        let extra =
            [("transactional.id", &*checkpoint_key), ("enable.sparse.connections", "false")];
        let producer = Producer::new(&self.0, Linger::Briefly, &extra)?;
        producer.check().await?;
        let closing_admin = cursors::ensure_topic(&producer).await?;
        let (cluster, name) = (self.0.clone(), checkpoint_key.clone());
        producer.call(|inner| inner.init_transactions(TIMEOUT)).await?;
        let (group, stored) = producer
            .call(move |_| cursors::read(cluster.config(), &cluster.settings.cursor_topic, &name))
            .await?;
        producer.join(closing_admin).await?;
        let claim = KafkaClaim {
            producer,
            checkpoint_key,
            term,
            group: Arc::new(group),
            in_transaction: false,
        };
        Ok((Box::new(claim), stored))
    }

    async fn check(&self) -> Result<(), Failure> {
        Producer::new(&self.0, Linger::Never, &[])?.check().await
    }
}

impl KafkaClaim {
    /// Adds `messages`, and the cursor at `position`, to the transaction.
    async fn produce(
        &mut self,
        messages: &[Message],
        position: Option<&str>,
    ) -> Result<Produced, Failure> {
        let producer = &self.producer;
        let addresses = route(producer, messages).await?;
        // Reject before producing anything. Aborted records still take space in the log, and
        // `read_uncommitted` consumers see them.
        let unrouted = addresses.iter().map(|to| to.as_ref().err().cloned()).enumerate();
        let mut rejected: Vec<_> =
            unrouted.filter_map(|(index, why)| Some((index, why?))).collect();
        if !rejected.is_empty() {
            return Ok(Produced::Nothing(rejected));
        }
        let order = by_partition(messages, &addresses);
        let addresses: Vec<_> = addresses.into_iter().flatten().collect();
        let has_staged = std::mem::replace(&mut self.in_transaction, true);
        if !has_staged {
            if producer.batch_size < producer.cluster.batch_size() {
                return Err(producer.failure("reconnecting to try larger batches again"));
            }
            producer.call(|inner| inner.begin_transaction()).await?;
        }
        let mut pending = PendingReports::with_capacity(messages.len() + 1);
        let (mut sizes, mut error) = (vec![0; messages.len()], None);
        for index in order {
            match producer.enqueue(&addresses[index], &messages[index], index, &mut pending) {
                Ok(Ok(size)) => sizes[index] = size,
                Ok(Err(code)) => error = Some(code),
                Err(rejection) => rejected.push((index, rejection)),
            }
        }
        let cursor = position.map(|position| format!("{} {position}", self.term));
        let queued = cursor.map(|cursor| {
            producer.enqueue_cursor(&self.checkpoint_key, &cursor, messages.len(), &mut pending)
        });
        let mut cursor_offset = None;
        for (index, result) in producer.collect(pending).await? {
            match (addresses.get(index), result) {
                (None, Ok(offset)) => cursor_offset = Some(offset),
                (Some(_), Ok(_)) => {}
                (to, Err(code)) => {
                    match to.and_then(|to| producer.classify_error(to, sizes[index], code)) {
                        Some(rejection) => rejected.push((index, rejection)),
                        // One failed record makes librdkafka purge its queue, and the purged
                        // records are reported first. Prefer the error that caused the purge.
                        None if error.is_none_or(|first| first == Code::PurgeQueue) => {
                            error = Some(code)
                        }
                        None => {}
                    }
                }
            }
        }
        match (rejected.first(), error) {
            (Some((_, rejection)), _) if has_staged => {
                Err(self.producer.failure(&rejection.reason))
            }
            (Some(_), _) => {
                self.producer.call(|inner| inner.abort_transaction(TIMEOUT)).await?;
                self.in_transaction = false;
                Ok(Produced::Nothing(rejected))
            }
            // A refused record leaves a gap in the producer's sequence numbers, which can remain
            // after the abort. Only a new producer is sure to work.
            (None, Some(Code::PurgeQueue)) => queued.transpose().and(Err(self
                .producer
                .failure("reconnecting because the broker refused an earlier record"))),
            (None, Some(code)) => queued.transpose().and(Err(self.producer.failure(code))),
            (None, None) => queued.transpose().and(Ok(Produced::All(cursor_offset))),
        }
    }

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
                // librdkafka counts the last delivery report as outstanding for a moment after its
                // callback has run. A commit that starts in that moment sleeps for 100 ms, so wait
                // for the count to reach zero.
                let since = std::time::Instant::now();
                while inner.in_flight_count() > 0 && since.elapsed().as_millis() < 20 {
                    std::thread::yield_now();
                }
                inner.commit_transaction(TIMEOUT)
            })
            .await
    }
}

/// Aborts the open transaction. The next claim would abort it too, but claiming needs the database,
/// which may be down, and `read_committed` consumers are blocked until then.
impl Drop for KafkaClaim {
    fn drop(&mut self) {
        if self.in_transaction {
            self.producer.abandon_transaction();
        }
    }
}

#[async_trait]
impl Claim for KafkaClaim {
    async fn stage(&mut self, messages: &[Message]) -> Result<Stage, Failure> {
        Ok(match self.produce(messages, None).await? {
            Produced::All(_) => Stage::Staged,
            Produced::Nothing(rejected) => Stage::Rejected(rejected),
        })
    }

    async fn commit(&mut self, messages: &[Message], position: &str) -> Result<Commit, Failure> {
        match self.produce(messages, Some(position)).await? {
            Produced::Nothing(rejected) => Ok(Commit::Rejected(rejected)),
            Produced::All(offset) => {
                self.finish(offset.ok_or_else(|| self.producer.failure(Code::Fail))?).await?;
                self.in_transaction = false;
                Ok(Commit::Stored)
            }
        }
    }
}
