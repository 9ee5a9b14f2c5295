//! The records that hold one cursor.
//!
//! | record | key | value |
//! |---|---|---|
//! | head | the checkpoint key | the term, then a space and the position if there is one |
//! | part | the checkpoint key, `/` and a number from 0 | a piece of the [packed](super::packing) position |
//!
//! A position has parts only if it does not fit in the head. The head then has a header that says
//! where they are, and a placeholder for the position. The first release cannot parse the placeholder,
//! so it warns and continues from the database's cursor.
//!
//! All of a cursor's records are written by one transaction, and under the same keys as the cursor
//! before. Compaction keeps the last committed record of each key, and so the whole of the last cursor.

use super::packing;

pub(super) const PARTS_HEADER: &str = "courier-parts";
const PLACEHOLDER: &str = "(in parts)";

/// What a batch of one record takes beside the checkpoint key and the value, rounded up.
const OVERHEAD: usize = 100;

/// Where a cursor's parts are, as the value of [`PARTS_HEADER`].
#[derive(Clone, Copy)]
pub(super) struct Parts {
    pub(super) count: usize,
    pub(super) first_offset: i64,
}

impl Parts {
    pub(super) fn parse(header: &[u8]) -> Option<Self> {
        let (count, first_offset) = str::from_utf8(header).ok()?.split_once(' ')?;
        Some(Self { count: count.parse().ok()?, first_offset: first_offset.parse().ok()? })
    }
}

impl std::fmt::Display for Parts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.count, self.first_offset)
    }
}

/// The values of a cursor's records.
pub(in crate::kafka) struct Encoded {
    pub(super) head: String,
    pub(super) parts: Vec<Vec<u8>>,
}

impl Encoded {
    /// Splits the cursor so that no record takes more than `limit` bytes in a batch of its own.
    pub(super) fn new(key: &str, term: i64, position: Option<&str>, limit: usize) -> Self {
        let room = limit.saturating_sub(key.len() + OVERHEAD).max(OVERHEAD);
        let Some(position) = position else { return Self::whole(term.to_string()) };
        let term = format!("{term} ");
        if term.len() + position.len() <= room {
            return Self::whole(term + position);
        }
        let parts = packing::pack(position).chunks(room).map(Vec::from).collect();
        Self { head: term + PLACEHOLDER, parts }
    }

    fn whole(head: String) -> Self {
        Self { head, parts: Vec::new() }
    }

    /// What the largest of the records takes in a batch of its own.
    pub(super) fn largest(&self, key: &str) -> usize {
        self.parts.first().map_or(0, Vec::len).max(self.head.len()) + key.len() + OVERHEAD
    }
}

pub(super) fn part_key(checkpoint_key: &str, index: usize) -> String {
    format!("{checkpoint_key}/{index}")
}

/// The term and the position in a head's value.
pub(super) fn parse_head(value: &[u8]) -> Option<(i64, Option<String>)> {
    let value = String::from_utf8_lossy(value);
    let mut words = value.splitn(2, ' ');
    Some((words.next()?.parse().ok()?, words.next().map(String::from)))
}
