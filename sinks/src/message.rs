//! One publication, as a sink receives it.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;
use uuid::Uuid;

/// A committed publication.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The same on every delivery of this publication.
    pub id: Uuid,
    /// The unit of order.
    pub channel: String,
    /// The position on the channel; absent when published with `sequenced => false`.
    pub offset: Option<i64>,
    /// Names the run of offsets that `offset` belongs to.
    pub epoch: Option<String>,
    /// The publication's `key`.
    pub key: Option<String>,
    /// The publication's `type`.
    pub kind: Option<String>,
    /// The publication's headers and the sink's `add_headers`.
    pub headers: BTreeMap<String, String>,
    /// Absent for a removal.
    pub payload: Option<Payload>,
    /// The key's earlier payload, where the publisher asked for it.
    pub previous: Option<Payload>,
    /// Whether this announces that `key` was removed.
    pub removed: bool,
    /// When it was published, which is before its transaction committed.
    pub time: Timestamp,
    /// The shard that holds the channel.
    pub shard: u16,
    /// The row's place in its shard. Publishers may reuse an `id`; the stream never reuses this.
    pub seq: i64,
    /// 0, or the number of the replay that sends it again. Deduplication must not match across values.
    pub generation: i64,
}

/// A payload's bytes, which nothing between the database and the broker parses.
#[derive(Clone, PartialEq, Eq)]
pub enum Payload {
    /// JSON text on one line, as PostgreSQL prints it.
    Json(Bytes),
    /// Any bytes.
    Binary(Bytes),
}

impl Message {
    /// The channel up to its first `:`.
    pub fn namespace(&self) -> &str {
        self.channel.split_once(':').map_or(&self.channel, |(namespace, _)| namespace)
    }
}

impl Payload {
    /// The bytes, of either kind.
    pub fn bytes(&self) -> &Bytes {
        match self {
            Self::Json(bytes) | Self::Binary(bytes) => bytes,
        }
    }
}

/// Shows the size alone, so that logging a message cannot leak its payload.
impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Payload({} bytes)", self.bytes().len())
    }
}
