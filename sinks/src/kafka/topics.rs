//! What a producer knows of each topic.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::Rejection;

pub(super) const NAME_RULE: &str =
    "a topic is 1 to 249 letters, digits, dots, _ and -, and does not start with __";

const KNOWN_FOR: Duration = Duration::from_secs(60);
const MISSING_FOR: Duration = Duration::from_millis(500);

pub(super) fn is_legal(name: &str) -> bool {
    (1..=249).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && !name.starts_with("__")
        && !matches!(name, "." | "..")
}

/// A topic, or why it cannot be written to.
pub(super) type Found = Result<Arc<Topic>, Rejection>;

#[derive(Default)]
pub(super) struct Topics(HashMap<String, (Instant, Found)>);

pub(super) struct Topic {
    pub(super) name: String,
    /// For each partition, whether it has taken a record from this producer. Only then does the
    /// broker check sequence numbers, and refuse a batch that follows a refused one.
    written: Vec<AtomicBool>,
    /// The size of the largest record that it has taken.
    largest: AtomicUsize,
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

    /// Whether `partition` has taken a record, and the topic one of at least `size` bytes.
    pub(super) fn has_taken(&self, partition: usize, size: usize) -> bool {
        size <= self.largest.load(Relaxed) && self.written[partition].load(Relaxed)
    }

    pub(super) fn note_taken(&self, partition: usize, size: usize) {
        if !self.has_taken(partition, size) {
            self.largest.fetch_max(size, Relaxed);
            self.written[partition].store(true, Relaxed);
        }
    }
}

impl Topics {
    /// What was last learned of a topic, and whether that is recent enough to use.
    pub(super) fn get(&self, name: &str) -> Option<(Found, bool)> {
        let (learned, found) = self.0.get(name)?;
        let lasts = if found.is_ok() { KNOWN_FOR } else { MISSING_FOR };
        Some((found.clone(), learned.elapsed() < lasts))
    }

    pub(super) fn learn(&mut self, name: &str, found: Found) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (learned, _)| learned.elapsed() < 2 * KNOWN_FOR);
        }
        self.0.insert(name.into(), (Instant::now(), found));
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.0.remove(name);
    }
}
