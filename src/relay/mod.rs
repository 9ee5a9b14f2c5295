//! The relay: one session with the database after another, until it is told to stop.

mod session;
mod shard;

use std::sync::Arc;

use pgcourier_sinks::Failure;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, ConfigError, SinkConfig};
use crate::delivery::SinkState;
use crate::feed::Budget;
use crate::metrics::Metrics;
use crate::postgres::{Fatal, explain};
use crate::retry::Alarm;
use crate::telemetry::Telemetry;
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
    let failed = |error| RunError::Failed(explain(&error));
    let telemetry = config.otlp_url.as_deref().map(Telemetry::start).transpose().map_err(failed)?;
    let result = tokio::select! {
        result = supervise(&config, &telemetry, &stopping) => result.map_err(failed),
        never = forward => never,
    };
    if let Some(telemetry) = telemetry {
        telemetry.stop().await;
    }
    result
}

async fn supervise(
    config: &Config,
    telemetry: &Option<Telemetry>,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let metrics = Arc::new(Metrics::new());
    let state = |sink: &SinkConfig| {
        let (budget, meters) =
            (Budget::for_one_of(config.sinks.len()), metrics.of_sink(&sink.name));
        Arc::new(SinkState::new(sink.clone(), budget, meters, telemetry.clone()))
    };
    let sinks: Vec<_> = config.sinks.iter().map(state).collect();
    let _http = crate::http::serve(config, metrics.clone()).await?;
    let _checks: JoinSet<()> = sinks.iter().cloned().map(check).collect();
    let mut retry = Alarm::new("the database").retry();
    let mut first = true;
    loop {
        let error = match stop.run_until_cancelled(Session::open(config, first)).await {
            None => return Ok(()),
            Some(Err(error)) => error,
            Some(Ok(session)) => {
                first = false;
                retry.worked();
                metrics.connected.set(1);
                let ended = session.run(config, &sinks, &metrics, stop).await;
                metrics.connected.set(0);
                match ended {
                    Ok(()) if stop.is_cancelled() => return Ok(()),
                    Ok(()) => continue,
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
        match sink.config.destination.check().await {
            Ok(()) => return retry.worked(),
            Err(failure) => tokio::time::sleep(retry.failed(&failure.to_string())).await,
        }
    }
}
