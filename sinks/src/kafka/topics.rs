//! A producer's cache of topics: their partition counts, and what they have accepted so far.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;

use crate::Rejection;

pub(super) const NAME_RULE: &str =
    "a topic is 1 to 249 letters, digits, dots, _ and -, and does not start with __";

const FOUND_TTL: Duration = Duration::from_secs(60);
const MISSING_TTL: Duration = Duration::from_millis(500);

pub(super) fn is_legal(name: &str) -> bool {
    (1..=249).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && !name.starts_with("__")
        && !matches!(name, "." | "..")
}

/// The rejection for messages to topic `name`, if `code` says that the topic is at fault.
pub(super) fn topic_rejection(name: &str, code: Code) -> Option<Rejection> {
    match code {
        Code::UnknownTopicOrPartition | Code::UnknownTopic => {
            Some(Rejection::transient(format!("topic {name:?} does not exist")))
        }
        Code::TopicAuthorizationFailed => {
            Some(Rejection::transient(format!("the Kafka user may not write to topic {name:?}")))
        }
        Code::InvalidTopic => {
            Some(Rejection::permanent(format!("the broker refuses the topic name {name:?}")))
        }
        _ => None,
    }
}

/// A topic, or why it cannot be written to.
pub(super) type Lookup = Result<Arc<Topic>, Rejection>;

#[derive(Default)]
pub(super) struct Topics(HashMap<String, (Instant, Lookup)>);

pub(super) struct Topic {
    pub(super) name: String,
    /// For each partition, whether it has accepted a record from this producer. Only after that
    /// does the broker check sequence numbers, and so refuse a batch that follows a refused one.
    written: Vec<AtomicBool>,
    /// The size of the largest record that the topic has accepted.
    largest: AtomicUsize,
}

/// Where a message goes.
pub(super) struct Address {
    pub(super) topic: Arc<Topic>,
    pub(super) partition: usize,
    pub(super) key: String,
}

impl Topic {
    pub(super) fn new(name: &str, partitions: usize) -> Arc<Self> {
        let written = (0..partitions).map(|_| false.into()).collect();
        Arc::new(Self { name: name.into(), written, largest: 0.into() })
    }

    /// The partition that Java's producer chooses for `key`.
    pub(super) fn partition_for(&self, key: &[u8]) -> usize {
        (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % self.written.len()
    }

    /// Whether `partition` has accepted any record, and the topic has accepted one of at least
    /// `size` bytes.
    pub(super) fn has_accepted(&self, partition: usize, size: usize) -> bool {
        size <= self.largest.load(Relaxed) && self.written[partition].load(Relaxed)
    }

    pub(super) fn record_accepted(&self, partition: usize, size: usize) {
        if !self.has_accepted(partition, size) {
            self.largest.fetch_max(size, Relaxed);
            self.written[partition].store(true, Relaxed);
        }
    }
}

impl Topics {
    /// The cached lookup of a topic, and whether it is recent enough to use.
    pub(super) fn get(&self, name: &str) -> Option<(Lookup, bool)> {
        let (fetched_at, found) = self.0.get(name)?;
        let ttl = if found.is_ok() { FOUND_TTL } else { MISSING_TTL };
        Some((found.clone(), fetched_at.elapsed() < ttl))
    }

    pub(super) fn insert(&mut self, name: &str, found: Lookup) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (fetched_at, _)| fetched_at.elapsed() < 2 * FOUND_TTL);
        }
        self.0.insert(name.into(), (Instant::now(), found));
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.0.remove(name);
    }
}
