//! What the calls return.

use jiff::Timestamp;
use uuid::Uuid;

use crate::payload::{Data, Headers};

/// A position on a channel, from which reading can resume. The default is the channel's start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The offset of the last message before this position.
    pub offset: i64,
    /// Offsets can be compared only within one epoch. If this is `None`, the epoch is not checked.
    pub epoch: Option<String>,
}

/// What a publish, a put or a remove did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The message's id. If the idempotency key was used before, the id of the original message.
    pub id: Option<Uuid>,
    /// The message's position, unless it was published with `sequenced(false)`.
    pub position: Option<Position>,
    /// If nothing was published, the reason.
    pub suppressed: Option<Suppressed>,
    /// After a position mismatch on a key that exists: the key's current payload, and the position
    /// to pass as `expected` in a retry.
    pub current: Option<(Data, Position)>,
}

/// Why a call published nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Suppressed {
    /// The idempotency key was used before.
    Idempotency,
    /// The version is not above the stored one.
    Version,
    /// The key exists, and the mode is `IfNew`.
    KeyExists,
    /// The key is missing.
    KeyNotFound,
    /// The key's last change is not at the expected position.
    PositionMismatch,
}

/// A channel's position and size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Top {
    /// The position just after its latest message.
    pub position: Position,
    /// How many keys it has.
    pub keys: i64,
}

/// One page of a channel's keys.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// The keys, in the requested order.
    pub entries: Vec<Entry>,
    /// The channel's position when the page was read. An empty page has it too.
    pub position: Position,
}

/// One key of a channel's state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The key.
    pub key: String,
    /// Its payload.
    pub payload: Data,
    /// Its `type`.
    pub kind: Option<String>,
    /// Its headers.
    pub headers: Headers,
    /// The offset of its last change, if it is sequenced.
    pub offset: Option<i64>,
    /// Its score.
    pub score: Option<i64>,
    /// When its `ttl` runs out. A relay then removes it.
    pub expires_at: Option<Timestamp>,
    /// Pass it as `after` for the page that follows this entry.
    pub cursor: String,
}

/// One message in a channel's history.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its id, which is the same in every sink.
    pub id: Uuid,
    /// Its offset and epoch. Resume from here to read the messages after it.
    pub position: Position,
    /// Its `key`.
    pub key: Option<String>,
    /// Its `type`.
    pub kind: Option<String>,
    /// Its headers.
    pub headers: Headers,
    /// Its payload, or `None` if the message records the removal of `key`.
    pub payload: Option<Data>,
    /// The key's previous payload, if the put set `with_previous`.
    pub previous: Option<Data>,
    /// When it was published.
    pub time: Timestamp,
}

impl Suppressed {
    pub(crate) fn named(name: &str) -> Option<Self> {
        match name {
            "idempotency" => Some(Self::Idempotency),
            "version" => Some(Self::Version),
            "key_exists" => Some(Self::KeyExists),
            "key_not_found" => Some(Self::KeyNotFound),
            "position_mismatch" => Some(Self::PositionMismatch),
            _ => None,
        }
    }
}
