//! The arguments of each call. Each method sets the SQL argument of the same name, except that
//! `kind` sets `type`, which is a keyword in Rust.

use std::time::Duration;

use jiff::Timestamp;
use uuid::Uuid;

use crate::json::Json;
use crate::payload::{Data, Headers};
use crate::reply::Position;

/// Makes a put conditional on whether the key exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyMode {
    /// Only if the key is missing.
    IfNew,
    /// Only if the key exists.
    IfExists,
}

/// The order of a channel's keys. A missing score counts as 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// By the key's bytes.
    Key,
    /// By score, then by key.
    Score,
    /// The reverse of [`Order::Score`].
    ScoreDescending,
}

/// Defines a struct with a constructor for its required arguments and a method for each optional one.
macro_rules! request {
    ($(#[$doc:meta])* $name:ident($($required:ident: $required_type:ty),+) { $($optional:ident: $optional_type:ty),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name {
            $(pub(crate) $required: $required_type,)+
            $(pub(crate) $optional: Option<$optional_type>,)+
        }

        impl $name {
            /// A request with only the required arguments.
            pub fn new($($required: impl Into<$required_type>),+) -> Self {
                Self { $($required: $required.into(),)+ $($optional: None,)+ }
            }

            $(
                #[doc = concat!("Sets `", stringify!($optional), "`.")]
                pub fn $optional(mut self, $optional: impl Into<$optional_type>) -> Self {
                    self.$optional = Some($optional.into());
                    self
                }
            )+
        }
    };
}

request! {
    /// The arguments of `publish`.
    Publish(channel: String, payload: Data) {
        key: String, kind: String, headers: Headers, id: Uuid, idempotency_key: String, sequenced: bool,
    }
}

request! {
    /// The arguments of `put`. `expected` sets `expected_offset` and `expected_epoch`.
    Put(channel: String, key: String, payload: Data) {
        kind: String, headers: Headers, idempotency_key: String, sequenced: bool, ttl: Duration,
        key_mode: KeyMode, refresh_ttl: bool, expected: Position, version: i64, version_epoch: String,
        score: i64, with_previous: bool, or_fail: bool,
    }
}

request! {
    /// The arguments of `remove`. `expected` sets `expected_offset` and `expected_epoch`.
    Remove(channel: String, key: String) {
        headers: Headers, idempotency_key: String, expected: Position, or_fail: bool,
    }
}

request! {
    /// The arguments of `state`. To get the next page, set `after` to the last entry's `cursor`.
    State(channel: String) {
        key: String, after: String, max_rows: i32, order_by: Order, epoch: String,
    }
}

request! {
    /// The arguments of `history`.
    History(channel: String) {
        after_offset: i64, before_offset: i64, epoch: String, max_rows: i32, newest_first: bool,
    }
}

request! {
    /// The arguments of `schedule`.
    Schedule(channel: String, payload: Json, deliver_at: Timestamp) {
        key: String, kind: String, headers: Headers, idempotency_key: String,
    }
}

impl History {
    /// Sets `after_offset` and `epoch`.
    pub fn after(self, position: Position) -> Self {
        Self { after_offset: Some(position.offset), epoch: position.epoch, ..self }
    }
}
