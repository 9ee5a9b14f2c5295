//! The relay: one session with the database after another, until it is told to stop.

mod audit;
mod identity;
mod restore;
mod session;
mod shard_store;

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::join_all;
use pgcourier_sinks::Failure;
use session::Session;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::delivery::SinkState;
use crate::feed::{Budget, LargeRows};
use crate::metrics::Metrics;
use crate::postgres::{Fatal, explain};
use crate::registry::BuiltSink;
use crate::retry::Alarm;
use crate::tasks::{Task, catch_panic};
use crate::telemetry::Telemetry;

/// Relays to `sinks` until `stop` completes, then drains, checkpoints and unlocks.
pub(crate) async fn serve(
    config: &Config,
    sinks: &[BuiltSink],
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let stopping = CancellationToken::new();
    let forward = async {
        stop.await;
        tracing::info!("stopping");
        stopping.cancel();
        std::future::pending().await
    };
    let telemetry = config.telemetry.traces_url().map(Telemetry::start).transpose()?;
    let result = tokio::select! {
        result = supervise(config, sinks, &telemetry, &stopping) => result,
        never = forward => never,
    };
    if let Some(telemetry) = telemetry {
        telemetry.stop().await;
    }
    result
}

/// Runs what outlives a database session, beside the sessions. If any of it dies, so does the relay.
async fn supervise(
    config: &Config,
    sinks: &[BuiltSink],
    telemetry: &Option<Telemetry>,
    stop: &CancellationToken,
) -> Result<()> {
    let metrics = Arc::new(Metrics::new());
    let large_rows = LargeRows::for_sinks(sinks.len());
    let state = |sink: &BuiltSink| {
        let (budget, meters) = (Budget::new(&large_rows), metrics.of_sink(&sink.name));
        Arc::new(SinkState::new(sink.clone(), budget, meters, telemetry.clone()))
    };
    let sinks: Vec<_> = sinks.iter().map(state).collect();
    let listener = crate::http::serve(config, metrics.clone()).await?;
    let listener_failure = async {
        match listener {
            Some(handle) => Task::adopt("the HTTP listener", handle).failure().await,
            None => std::future::pending().await,
        }
    };
    let checks = join_all(sinks.iter().cloned().map(check));
    let mut checks = Task::spawn("checking the sinks", async {
        checks.await;
        std::future::pending().await
    });
    let logs = join_all(sinks.iter().map(|sink| sink.dead_letter_log.run()));
    let logs = async {
        logs.await;
        std::future::pending().await
    };
    let result = tokio::select! {
        result = run_sessions(config, &sinks, &metrics, stop) => result,
        error = listener_failure => Err(error),
        error = checks.failure() => Err(error),
        never = logs => never,
    };
    sinks.iter().for_each(|sink| sink.dead_letter_log.flush());
    result
}

async fn run_sessions(
    config: &Config,
    sinks: &[Arc<SinkState>],
    metrics: &Arc<Metrics>,
    stop: &CancellationToken,
) -> Result<()> {
    let built: Vec<_> = sinks.iter().map(|sink| sink.config.clone()).collect();
    let mut retry = Alarm::new("the database").retry();
    let mut started_at = None;
    loop {
        let opening = Session::open(config, &built, started_at);
        let error = match stop.run_until_cancelled(opening).await {
            None => return Ok(()),
            Some(Err(error)) => error,
            Some(Ok(session)) => {
                started_at.get_or_insert(session.opened_at);
                retry.worked();
                metrics.connected.set(1);
                let ended = session.run(sinks, metrics, stop).await;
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

/// Tries to reach the sink until that works, so that a wrong address is logged even if nothing has
/// been published yet.
async fn check(sink: Arc<SinkState>) {
    let mut retry = sink.alarm.retry();
    while let Err(error) = catch_panic(async { Ok(sink.config.check().await?) }).await {
        tokio::time::sleep(retry.failed(&error.to_string())).await;
    }
    retry.worked();
}
