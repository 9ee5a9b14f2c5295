//! The status report, as data.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Printed by `status --json` and served at `/v1/status`, so fields may be added but never changed.
#[derive(Deserialize, Serialize)]
pub(crate) struct Status {
    pub(crate) time: Timestamp,
    pub(crate) shards: u16,
    pub(crate) sinks: Vec<Sink>,
    pub(crate) open_transactions: Vec<OpenTransaction>,
    pub(crate) captures: Vec<Capture>,
    #[serde(default)]
    pub(crate) problems: Vec<Problem>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Sink {
    pub(crate) name: String,
    pub(crate) source: Option<String>,
    pub(crate) paused: bool,
    pub(crate) relays: Vec<String>,
    pub(crate) delivered: i64,
    pub(crate) backlog: i64,
    pub(crate) oldest_seconds: f64,
    pub(crate) held_channels: i64,
    pub(crate) first_held: Vec<String>,
    pub(crate) dead_letters: i64,
    pub(crate) replay_left: i64,
    pub(crate) pins_retention: bool,
    pub(crate) overtaken_at: Option<Timestamp>,
    pub(crate) differing_settings: Vec<String>,
    pub(crate) shards: Vec<Shard>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Shard {
    pub(crate) shard: u16,
    pub(crate) leader: Option<String>,
    pub(crate) feed: Option<String>,
    pub(crate) backlog: i64,
    pub(crate) oldest_seconds: f64,
    pub(crate) holes: i64,
    pub(crate) held_channels: i64,
    pub(crate) dead_letters: i64,
    pub(crate) last_error: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct OpenTransaction {
    pub(super) pid: Option<i32>,
    pub(super) prepared_as: Option<String>,
    pub(super) role: Option<String>,
    pub(super) application: Option<String>,
    pub(super) seconds: Option<f64>,
    pub(super) shards: Vec<u16>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Capture {
    pub(crate) name: String,
    pub(super) relation: String,
    pub(crate) kind: String,
    pub(crate) via: String,
    pub(super) exclude: Vec<String>,
    pub(super) columns: Vec<String>,
    pub(crate) state: String,
    pub(crate) backfilled: i64,
    pub(crate) slot: Option<String>,
    pub(crate) retained_bytes: Option<i64>,
    pub(crate) last_error: Option<String>,
}

/// Something that needs attention, and what to type.
#[derive(Deserialize, Serialize)]
pub(crate) struct Problem {
    pub(crate) problem: String,
    pub(crate) fix: String,
}

impl Problem {
    pub(crate) fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }
}
