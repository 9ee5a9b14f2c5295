//! What a producer knows of each topic.

use std::collections::HashMap;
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

/// The partition that Java's producer chooses for `key`.
pub(super) fn partition_for(key: &[u8], partitions: usize) -> usize {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % partitions
}

#[derive(Default)]
pub(super) struct Topics(HashMap<String, Entry>);

struct Entry {
    learned: Instant,
    topic: Result<Topic, Rejection>,
}

pub(super) struct Topic {
    /// For each partition, whether it has taken a record from this producer. Only then does the
    /// broker check sequence numbers, and refuse a batch that follows a refused one.
    pub(super) written: Vec<bool>,
    /// The size of the largest record that it has taken.
    pub(super) largest: usize,
}

impl Topics {
    pub(super) fn is_fresh(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|entry| {
            entry.learned.elapsed() < if entry.topic.is_ok() { KNOWN_FOR } else { MISSING_FOR }
        })
    }

    pub(super) fn get(&mut self, name: &str) -> Option<Result<&mut Topic, Rejection>> {
        Some(self.0.get_mut(name)?.topic.as_mut().map_err(|rejection| rejection.clone()))
    }

    pub(super) fn learn(&mut self, name: String, partitions: Result<usize, Rejection>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, entry| entry.learned.elapsed() < 2 * KNOWN_FOR);
        }
        let topic = partitions.map(|count| Topic { written: vec![false; count], largest: 0 });
        self.0.insert(name, Entry { learned: Instant::now(), topic });
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.0.remove(name);
    }
}
