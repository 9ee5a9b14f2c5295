//! What an error reply from Redis is about.

use redis::ServerError;

use crate::Rejection;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// An ACL denies this channel or key.
    Denied,
    /// Another node of the cluster has the slot.
    Moved,
    /// The slot is being migrated, or no node has it.
    Slot,
    /// The server is at `maxmemory`.
    Memory,
    /// The server takes nothing for now. The other nodes of a cluster may.
    Server,
    /// No server will take anything from this user for now.
    Everything,
    /// It could be about anything, including the message.
    Unknown,
}

impl Refusal {
    pub(super) fn of(error: &ServerError) -> Self {
        let says = |text| error.details().is_some_and(|details| details.contains(text));
        match error.code() {
            "NOPERM" if says("to access") => Self::Denied,
            "MOVED" => Self::Moved,
            "CLUSTERDOWN" if says("slot not served") => Self::Slot,
            "ASK" | "TRYAGAIN" => Self::Slot,
            "OOM" => Self::Memory,
            "BUSY" | "FENCED" | "LOADING" | "MASTERDOWN" | "MISCONF" | "NOREPLICAS"
            | "NOSCRIPT" | "READONLY" | "REDIRECT" => Self::Server,
            "CLUSTERDOWN" | "DENIED" | "NOAUTH" | "NOPERM" | "WRONGPASS" => Self::Everything,
            "ERR" if says("unknown command") => Self::Everything,
            _ => Self::Unknown,
        }
    }
}

/// The rejection for an error that we do not recognise.
pub(super) fn unexplained(error: &str) -> Rejection {
    Rejection::unexplained(format!("Redis refused the message: {}", redact(error)))
}

/// The error as Redis wrote it, fit for a log.
pub(super) fn text(error: &ServerError) -> String {
    redact(format!("{} {}", error.code(), error.details().unwrap_or_default()).trim_end())
}

/// The error for an unknown command quotes its arguments, which could be a payload.
pub(super) fn redact(text: &str) -> String {
    text.split(", with args").next().unwrap_or_default().chars().take(300).collect()
}
