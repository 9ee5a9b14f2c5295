//! `pgcourier run`.

use anyhow::{Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::Loader;

#[derive(clap::Args)]
pub(super) struct Options {
    /// A sink beside the file's: stdout, redis://…, nats://… or kafka://host:port/topic
    #[arg(long, value_name = "URL")]
    sink: Vec<String>,
}

/// SIGTERM and SIGINT.
pub(super) struct Signals(Signal, Signal);

impl Signals {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?))
    }

    pub(super) async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

pub(super) async fn run(loader: Loader, options: Options) -> Result<()> {
    let mut signals = Signals::new()?;
    let config = options.sink.into_iter().fold(loader, Loader::sink_url).load()?;
    let stop = CancellationToken::new();
    let two_signals = async {
        signals.next().await;
        stop.cancel();
        signals.next().await;
    };
    tokio::select! {
        result = crate::run(config, stop.cancelled()) => Ok(result?),
        () = two_signals => bail!("stopped by a second signal; what was in flight will be sent again"),
    }
}
