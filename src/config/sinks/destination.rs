//! A built sink of either kind.

use std::sync::Arc;

use pgcourier_sinks::{Failure, OnceSink, Sink};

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
