//! A sink that is ready for the relay to use.

use std::sync::Arc;

use pgcourier_sinks::{Failure, OnceSink, Sink};

use crate::config::{OnReject, Route, Start};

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

#[derive(Clone)]
pub(crate) enum Destination {
    AtLeastOnce(Arc<dyn Sink>),
    /// Exactly once.
    Once(Arc<dyn OnceSink>),
}

impl Destination {
    /// Connects to the broker without sending a message.
    pub(crate) async fn check(&self) -> Result<(), Failure> {
        match self {
            Self::AtLeastOnce(sink) => sink.check().await,
            Self::Once(sink) => sink.check().await,
        }
    }
}
