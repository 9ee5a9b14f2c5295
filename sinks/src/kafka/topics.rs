//! The topics that one producer has written to, and what they have accepted from it so far.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use bytes::Bytes;

pub(super) const NAME_RULE: &str =
    "a topic is 1 to 249 letters, digits, dots, _ and -, and does not start with __";

/// For how long to rely on what a topic has accepted. Its limits can change.
const TTL: Duration = Duration::from_secs(60);

pub(super) fn is_legal(name: &str) -> bool {
    (1..=249).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && !name.starts_with("__")
        && !matches!(name, "." | "..")
}

#[derive(Default)]
pub(super) struct Topics(HashMap<String, (Instant, Arc<Topic>)>);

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
    pub(super) key: Option<Bytes>,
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
    /// Topic `name`, if the producer has lately seen it with this many `partitions`.
    pub(super) fn get(&self, name: &str, partitions: usize) -> Option<Arc<Topic>> {
        let (since, topic) = self.0.get(name)?;
        (since.elapsed() < TTL && topic.written.len() == partitions).then(|| topic.clone())
    }

    pub(super) fn insert(&mut self, name: &str, partitions: usize) -> Arc<Topic> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (since, _)| since.elapsed() < TTL);
        }
        let topic = Topic::new(name, partitions);
        self.0.insert(name.into(), (Instant::now(), topic.clone()));
        topic
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.0.remove(name);
    }
}
