//! The relay: one session with the database after another, until it is told to stop.

mod session;
mod shard;

use std::sync::Arc;

use pgcourier_sinks::Failure;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, ConfigError, Destination};
use crate::delivery::SinkState;
use crate::feed::Budget;
use crate::metrics::Metrics;
use crate::postgres::{Fatal, explain};
use crate::retry::Alarm;
use session::Session;

/// Why the relay could not go on. An outage of the database or a broker is never such a reason.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// The configuration names no database or no sink.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// Someone has to act first, as when the schema is too new. The text says how.
    #[error("{0}")]
    Failed(String),
}

/// Runs the relay until `stop` completes, then drains, checkpoints and unlocks.
///
/// It needs a Tokio runtime, and logs through `tracing`.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> Result<(), RunError> {
    config.database.target()?;
    if config.sinks.is_empty() {
        let hint = "pass --sink stdout, or add a [sinks.NAME] table to the file";
        return Err(ConfigError::new("no sink is configured", hint).into());
    }
    let stopping = CancellationToken::new();
    let forward = async {
        stop.await;
        tracing::info!("stopping");
        stopping.cancel();
        std::future::pending().await
    };
    tokio::select! {
        result = supervise(&config, &stopping) => result.map_err(|error| RunError::Failed(explain(&error))),
        never = forward => never,
    }
}

async fn supervise(config: &Config, stop: &CancellationToken) -> anyhow::Result<()> {
    let state = |sink| {
        SinkState::new(sink, Budget::for_one_of(config.sinks.len()), config.source.batch_size)
    };
    let sinks: Vec<_> = config.sinks.iter().cloned().map(state).map(Arc::new).collect();
    let metrics = Arc::new(Metrics::new());
    let _http = match &config.listen {
        Some(address) => Some(crate::http::serve(address, metrics.clone()).await?),
        None => None,
    };
    let _checks: JoinSet<()> = sinks.iter().cloned().map(check).collect();
    let (mut retry, mut first) = (Alarm::new("the database").retry(), true);
    loop {
        let error = match stop.run_until_cancelled(Session::open(config, first)).await {
            None => return Ok(()),
            Some(Err(error)) => error,
            Some(Ok(session)) => {
                first = false;
                retry.worked();
                match session.run(config, &sinks, &metrics, stop).await {
                    Ok(()) => return Ok(()),
                    Err(error) => error,
                }
            }
        };
        if error.is::<Fatal>() || error.is::<Failure>() {
            return Err(error);
        }
        stop.run_until_cancelled(tokio::time::sleep(retry.failed(&explain(&error)))).await;
    }
}

/// Reaches the sink once, so that a wrong address shows before anything is published.
async fn check(sink: Arc<SinkState>) {
    let mut retry = sink.alarm.retry();
    loop {
        let checked = match &sink.config.destination {
            Destination::AtLeastOnce(sink) => sink.check().await,
            Destination::Once(sink) => sink.check().await,
        };
        match checked {
            Ok(()) => return retry.worked(),
            Err(failure) => tokio::time::sleep(retry.failed(&failure.to_string())).await,
        }
    }
}
