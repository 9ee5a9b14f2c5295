//! What the calls return.

use jiff::Timestamp;
use uuid::Uuid;

use crate::payload::{Data, Headers};

/// A place on a channel. The default is the start of one that is unused.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The offset of the last publication before this place.
    pub offset: i64,
    /// Offsets are comparable within an epoch. Where this is absent, none is checked.
    pub epoch: Option<String>,
}

/// What a publish, a put or a remove did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The publication's id; for a repeated idempotency key, the original's.
    pub id: Option<Uuid>,
    /// Its position, if it is sequenced.
    pub position: Option<Position>,
    /// Why nothing was published.
    pub suppressed: Option<Suppressed>,
    /// After a position mismatch on a key that exists: its payload, and the position to expect.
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
    /// Just after its latest publication.
    pub position: Position,
    /// How many keys it has.
    pub keys: i64,
}

/// Some of a channel's keys.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// In the order asked for.
    pub entries: Vec<Entry>,
    /// The channel's position when they were read, even if there are none.
    pub position: Position,
}

/// One key.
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
    /// When a relay is to remove it.
    pub expires_at: Option<Timestamp>,
    /// Pass it as `after` for the page that follows this entry.
    pub cursor: String,
}

/// One row of a channel's history.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The id that sinks see too.
    pub id: Uuid,
    /// Its offset and epoch: where to resume after it.
    pub position: Position,
    /// Its `key`.
    pub key: Option<String>,
    /// Its `type`.
    pub kind: Option<String>,
    /// Its headers.
    pub headers: Headers,
    /// Absent for the removal of `key`.
    pub payload: Option<Data>,
    /// The key's earlier payload, if the put asked for it.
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
