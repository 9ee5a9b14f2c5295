//! Building sinks from their configuration.

use std::sync::Arc;

use pgcourier_sinks::{Failure, OnceSink, Sink};

use crate::config::{OnReject, Route, Start};

#[derive(Clone)]
pub(crate) struct BuiltSink {
    /// Owns the cursor.
    pub(crate) name: String,
    /// From `--sink`: forgotten once unused.
    pub(crate) ephemeral: bool,
    pub(crate) route: Route,
    pub(crate) start: Start,
    pub(crate) on_reject: OnReject,
    pub(crate) destination: Destination,
    /// For finding relays that disagree about this sink.
    pub(crate) digests: serde_json::Value,
}

#[derive(Clone)]
pub(crate) enum Destination {
    AtLeastOnce(Arc<dyn Sink>),
    Once(Arc<dyn OnceSink>),
}

impl Destination {
    /// Reaches the broker without sending.
    pub(crate) async fn check(&self) -> Result<(), Failure> {
        match self {
            Self::AtLeastOnce(sink) => sink.check().await,
            Self::Once(sink) => sink.check().await,
        }
    }
}
