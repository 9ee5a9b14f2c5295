//! `pgcourier replay`. It asks, and watches; the relays do the rest, also if it is interrupted.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::output::{Progress, plain, print};
use super::sinks;
use crate::ConfigError;
use crate::postgres::Client;
use crate::store::admin::replays::{self, Blocker, Selection};

#[derive(clap::Args)]
pub(super) struct Options {
    sink: String,
    /// earliest, a time with its zone such as 2026-01-05T10:00:00Z, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = start, required_unless_present = "cancel")]
    from: Option<Start>,
    /// Leave out what was published at this time or later
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Option<Timestamp>,
    /// Only these channels; * stands for any text
    #[arg(long, value_name = "PATTERN")]
    channel: Option<String>,
    /// Return at once
    #[arg(long)]
    no_wait: bool,
    /// End the sink's unfinished replay
    #[arg(long, conflicts_with_all = ["from", "to", "channel"])]
    cancel: bool,
}

#[derive(Clone)]
struct Start(Option<Timestamp>);

fn start(text: &str) -> Result<Start, &'static str> {
    (text != "earliest").then(|| time(text)).transpose().map(Start)
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || Timestamp::now().checked_sub(humantime::parse_duration(text).ok()?).ok();
    text.parse()
        .ok()
        .or_else(ago)
        .ok_or("write a time with its zone, such as 2026-01-05T10:00:00Z, or an age such as 2h")
}

pub(super) async fn run(client: &Client, options: Options) -> Result<()> {
    let (name, since) = (&options.sink, options.from.and_then(|start| start.0));
    ensure!(
        since.is_none_or(|since| since < options.to.unwrap_or_else(Timestamp::now)),
        ConfigError::new(
            "--from is not before the end",
            "give a time in the past, and before --to"
        )
    );
    let before = sinks::state(client, name).await?;
    if options.cancel {
        replays::cancel(client, name).await?;
    } else {
        let channels = options.channel.as_deref();
        replays::request(client, name, Selection { since, until: options.to, channels }).await?;
    }
    let state = replays::state(client, name).await?;
    match &state.blocker {
        _ if state.is_finished() && options.cancel => {
            return print(format_args!("{name} is not replaying"));
        }
        _ if state.is_finished() => {
            return print("the stream has no rows from that time; nothing was replayed");
        }
        Some(blocker) => {
            return print(format_args!("asked for it; it happens when {}", condition(blocker)));
        }
        None if options.no_wait => {
            return print("asked for it; pgcourier status shows how far it is");
        }
        None => {}
    }
    let total = state.rows_left;
    watch(client, name, total).await?;
    if options.cancel {
        return print(format_args!("{name} is no longer replaying"));
    }
    let after = sinks::state(client, name).await?;
    print(format_args!(
        "replayed to {name}: about {total} rows were gone through, and {} messages sent meanwhile",
        after.delivered - before.delivered
    ))?;
    match after.dead_letters {
        0 => Ok(()),
        count => print(format_args!(
            "its {count} dead letter(s) were not sent; see pgcourier dead-letters list"
        )),
    }
}

/// Shows progress until the replay of about `total` rows has finished.
async fn watch(client: &Client, name: &str, total: u64) -> Result<()> {
    let mut progress = Progress::new(total)?;
    while let state = replays::state(client, name).await?
        && !state.is_finished()
    {
        progress.show(
            total.saturating_sub(state.rows_left),
            state.blocker.map_or("", |_| "(waiting; see pgcourier status)"),
        );
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

/// What must happen before a blocked replay can advance.
fn condition(blocker: &Blocker) -> String {
    match blocker {
        Blocker::Paused => "the sink is resumed".into(),
        Blocker::NoRelay => "a relay runs that sink".into(),
        Blocker::Failing(error) => format!("the sink works again: {}", plain(error)),
    }
}
