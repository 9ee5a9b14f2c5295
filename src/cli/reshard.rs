//! `pgcourier reshard`: waits until every sink has caught up, then changes the number of shards.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::output::print;
use crate::postgres::{Client, explain, is_busy, is_denied};
use crate::store::admin::shards;
use crate::store::status::{self, Sink, counted};

/// Under load a sink's backlog is never empty. So a sink counts as drained when its oldest
/// undelivered message is no older than this.
const DRAINED_SECONDS: f64 = 2.0;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The new number of shards, 1 to 256
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    count: u16,
    /// How long to keep trying; if it times out, nothing is changed
    #[arg(long, default_value = "60s", value_name = "DURATION")]
    timeout: humantime::Duration,
}

pub(super) async fn run(client: &Client, Options { count, timeout }: Options) -> Result<()> {
    let start = Instant::now();
    loop {
        let status = status::load(client).await?;
        if status.shards == count {
            return print(format_args!(
                "the number of shards is already {count}; nothing was changed"
            ));
        }
        let obstacle = match status.sinks.iter().find_map(undrained) {
            Some(obstacle) => obstacle,
            None => match shards::reshard(client, count).await {
                Ok(()) => {
                    return print(format_args!(
                        "resharded from {} to {}; running relays switch over automatically",
                        status.shards, counted(count, "shard")
                    ));
                }
                Err(error) if is_busy(&error) => {
                    "resharding is blocked while a transaction that has published messages stays open".into()
                }
                Err(error) if is_denied(&error) => {
                    bail!("{}\nhint: run this command as the role that installed the schema", explain(&error))
                }
                Err(error) => return Err(error),
            },
        };
        if start.elapsed() >= *timeout {
            bail!(
                "timed out, and nothing was changed: {obstacle}\nhint: run pgcourier status for details, or raise --timeout"
            );
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// Says why the reshard must wait for `sink`, if it must. A sink that reads a Centrifugo table is
/// not affected by our shards.
fn undrained(sink: &Sink) -> Option<String> {
    let Sink { name, backlog, .. } = sink;
    (sink.source.is_none() && !sink.is_finished_trial() && sink.oldest_seconds > DRAINED_SECONDS)
        .then(|| {
            format!("sink {name} has not drained its backlog of {}", counted(*backlog, "message"))
        })
}
