//! `pgcourier replay`. It asks, and watches; the relays do the rest, also if it is interrupted.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use tokio_postgres::types::Type;

use super::output::{Progress, plain, print};
use super::sinks;
use crate::ConfigError;
use crate::postgres::Client;

/// The rows left, whether a leader has yet to act, and what the sink is waiting for, if anything.
const LEFT: &str = "
    SELECT @schema@.replay_left($1), EXISTS (SELECT FROM @schema@.replays WHERE sink = $1 AND state <> 'begun'),
           CASE WHEN (SELECT paused FROM @schema@.sinks WHERE name = $1) THEN 'the sink is resumed'
                WHEN @schema@.member_key($1) NOT IN (SELECT key FROM @schema@.advisory_locks) THEN 'a relay runs that sink'
                ELSE (SELECT 'the sink works again: ' || min(last_error) FROM @schema@.cursors WHERE sink = $1) END";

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
    let sink = (name as _, Type::TEXT);
    if options.cancel {
        client.ask("SELECT @schema@.cancel_replay($1)::text", std::slice::from_ref(&sink)).await?;
    } else {
        let bounds = [
            (&since as _, Type::TIMESTAMPTZ),
            (&options.to as _, Type::TIMESTAMPTZ),
            (&options.channel as _, Type::TEXT),
        ];
        client
            .ask(
                "SELECT @schema@.ask_replay($1, $2, $3, $4)::text",
                &[&[sink.clone()][..], &bounds].concat(),
            )
            .await?;
    }
    let look = async || {
        let row = client.ask(LEFT, std::slice::from_ref(&sink)).await?.swap_remove(0);
        anyhow::Ok((
            row.get::<_, i64>(0) as u64,
            row.get::<_, bool>(1),
            row.get::<_, Option<String>>(2),
        ))
    };
    let (total, asked, obstacle) = look().await?;
    match obstacle {
        _ if total == 0 && !asked && options.cancel => {
            return print(format_args!("{name} is not replaying"));
        }
        _ if total == 0 && !asked => {
            return print("the stream has no rows from that time; nothing was replayed");
        }
        Some(obstacle) => {
            return print(format_args!("asked for it; it happens when {}", plain(&obstacle)));
        }
        None if options.no_wait => {
            return print("asked for it; pgcourier status shows how far it is");
        }
        None => {}
    }
    let mut progress = Progress::new(total)?;
    while let (left, asked, obstacle) = look().await?
        && (left > 0 || asked)
    {
        progress.show(
            total.saturating_sub(left),
            obstacle.map_or("", |_| "(waiting; see pgcourier status)"),
        );
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    drop(progress);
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
