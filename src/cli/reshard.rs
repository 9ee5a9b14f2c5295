//! `pgcourier reshard`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::output::print;
use crate::postgres::{Client, explain, is_busy, is_denied};
use crate::store::admin::shards;
use crate::store::status::{self, Sink};

/// Under load a sink is never owed nothing; with nothing older than this, it has drained.
const DRAINED_SECONDS: f64 = 2.0;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The new number of shards, 1 to 256
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    count: u16,
    /// Give up after this long, having changed nothing
    #[arg(long, default_value = "60s", value_name = "DURATION")]
    timeout: humantime::Duration,
}

pub(super) async fn run(client: &Client, Options { count, timeout }: Options) -> Result<()> {
    let start = Instant::now();
    loop {
        let status = status::load(client).await?;
        if status.shards == count {
            return print(format_args!("there are {count} shards already"));
        }
        let obstacle = match status.sinks.iter().find_map(obstacle) {
            Some(obstacle) => obstacle,
            None => match shards::reshard(client, count).await {
                Ok(()) => {
                    return print(format_args!(
                        "resharded from {} to {count}; relays follow by themselves",
                        status.shards
                    ));
                }
                Err(error) if is_busy(&error) => {
                    "a transaction that has published stays open".into()
                }
                Err(error) if is_denied(&error) => {
                    bail!("{}\nhint: run it as the role that installed the schema", explain(&error))
                }
                Err(error) => return Err(error),
            },
        };
        if start.elapsed() >= *timeout {
            bail!(
                "gave up, and changed nothing: {obstacle}\nhint: see pgcourier status, or raise --timeout"
            );
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn obstacle(sink: &Sink) -> Option<String> {
    let Sink { name, backlog, .. } = sink;
    (sink.source.is_none() && sink.oldest_seconds > DRAINED_SECONDS)
        .then(|| format!("sink {name} has not drained; {backlog} wait"))
}
