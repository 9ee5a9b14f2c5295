//! The relay's cursors, as transactions store them in Kafka.
//!
//! Each transaction writes the cursor as a record in the cursor topic. It also commits that
//! record's offset for a consumer group named after the checkpoint key, as a pointer to the record.
//!
//! Two simpler ways do not work. The metadata of a committed offset is too small for a cursor with
//! many gaps. Scanning the topic for the latest cursor would have to wait for the open transactions
//! of other shards and sinks.

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerGroupMetadata};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};
use tokio::task::JoinHandle;

use super::cluster::describe;
use super::producer::{CALL_TIMEOUT, Producer, TIMEOUT};
use super::reports::Context;
use crate::{Failure, Stored};

/// Creates the cursor topic. This must happen before any client asks for it by name, because the
/// broker might then create it automatically, without compaction.
///
/// Returns the task that closes the admin client. That takes up to 100 ms, so the caller joins it later.
pub(super) async fn ensure_topic(producer: &Producer) -> Result<JoinHandle<()>, Failure> {
    let cluster = &producer.cluster;
    let name = &cluster.settings.cursor_topic;
    let admin: AdminClient<_> = cluster
        .config()
        .create_with_context(Context::default())
        .map_err(|error| cluster.failure(describe(&error)))?;
    let topic = NewTopic::new(name, 1, TopicReplication::Fixed(-1))
        .set("cleanup.policy", "compact")
        .set("segment.bytes", "16777216");
    let options =
        AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT));
    // The result comes from the admin client's own thread. If that has died, it never comes.
    let created = tokio::time::timeout(CALL_TIMEOUT, admin.create_topics([&topic], &options)).await;
    let closing_admin = tokio::task::spawn_blocking(move || drop(admin));
    // What matters is that the topic now exists. Creating it fails if it already did, or if the
    // user may not create topics.
    match producer.partitions(name).await? {
        Ok(_) => Ok(closing_admin),
        Err(code) => {
            let refusal = created.ok().and_then(|results| results.ok()?.pop()?.err());
            let code = refusal.map_or(code, |(_, code)| code);
            Err(cluster.failure(format_args!("cannot use the cursor topic {name:?}: {code}")))
        }
    }
}

/// Reads the last committed cursor of `checkpoint_key`. The record's value is the term, a space and
/// the position.
pub(super) fn read(
    mut config: ClientConfig,
    topic: &str,
    checkpoint_key: &str,
) -> KafkaResult<(ConsumerGroupMetadata, Stored)> {
    let consumer: BaseConsumer<_> = config
        .set("group.id", checkpoint_key)
        .set("enable.auto.commit", "false")
        .set("auto.offset.reset", "error")
        .set("enable.partition.eof", "true")
        .set("fetch.wait.max.ms", "10")
        .set("queued.min.messages", "1")
        .create_with_context(Context::default())?;
    let group = consumer.group_metadata().ok_or(KafkaError::Global(Code::UnknownGroup))?;
    let mut list = TopicPartitionList::new();
    list.add_partition(topic, 0);
    // The consumer is `read_committed`, so this waits until the key's last transaction has ended.
    let list = consumer.committed_offsets(list, TIMEOUT)?;
    let entry =
        list.find_partition(topic, 0).ok_or(KafkaError::OffsetFetch(Code::UnknownPartition))?;
    entry.error()?;
    let Offset::Offset(offset) = entry.offset() else { return Ok((group, Stored::default())) };
    drop(consumer);
    // The record is known to be committed. Read it as `read_uncommitted`, or an open transaction of
    // another shard, earlier in the partition, would hide it.
    let consumer: BaseConsumer<_> =
        config.set("isolation.level", "read_uncommitted").create_with_context(Context::default())?;
    consumer.assign(&list)?;
    let value = match consumer.poll(TIMEOUT) {
        Some(Ok(record))
            if record.offset() == offset && record.key() == Some(checkpoint_key.as_bytes()) =>
        {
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
