//! A sink that is ready for the relay to use.

use crate::config::{Destination, OnReject, Route, Start};

#[derive(Clone)]
pub(crate) struct BuiltSink {
    /// The name that its cursors are stored under.
    pub(crate) name: String,
    /// Whether it comes from `--sink`, so that the database forgets it once it is unused.
    pub(crate) ephemeral: bool,
    pub(crate) route: Route,
    pub(crate) start: Start,
    pub(crate) on_reject: OnReject,
    pub(crate) destination: Destination,
    /// A hash of each setting, for finding relays that configure this sink differently.
    pub(crate) digests: serde_json::Value,
}
