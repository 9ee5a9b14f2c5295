//! The relay: one session with the database after another, until it is told to stop.

mod session;
mod shard;

use std::sync::Arc;

use pgcourier_sinks::Failure;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::delivery::SinkState;
use crate::feed::Budget;
use crate::metrics::Metrics;
use crate::postgres::{Fatal, explain};
use crate::registry::BuiltSink;
use crate::retry::Alarm;
use crate::telemetry::Telemetry;
use session::Session;

/// Relays to `sinks` until `stop` completes, then drains, checkpoints and unlocks.
pub(crate) async fn serve(
    config: &Config,
    sinks: &[BuiltSink],
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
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

async fn supervise(
    config: &Config,
    built: &[BuiltSink],
    telemetry: &Option<Telemetry>,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let metrics = Arc::new(Metrics::new());
    let state = |sink: &BuiltSink| {
        let (budget, meters) = (Budget::for_one_of(built.len()), metrics.of_sink(&sink.name));
        Arc::new(SinkState::new(sink.clone(), budget, meters, telemetry.clone()))
    };
    let sinks: Vec<_> = built.iter().map(state).collect();
    let _http = crate::http::serve(config, metrics.clone()).await?;
    let _checks: JoinSet<()> = sinks.iter().cloned().map(check).collect();
    let mut retry = Alarm::new("the database").retry();
    let mut first = true;
    loop {
        let error = match stop.run_until_cancelled(Session::open(config, built, first)).await {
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
