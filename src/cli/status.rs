//! `pgcourier status`: prints each shard of each sink, the captures, and what needs attention.

use anyhow::{Result, ensure};

use super::output::{Form, print, print_json, print_problems, print_table};
use crate::postgres::Client;
use crate::store::status::{self, Status, age, counted};

#[derive(clap::Args)]
pub(super) struct Options {
    /// Exit with status 1 if anything needs attention
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    form: Form,
}

pub(super) async fn run(client: &Client, Options { check, form }: Options) -> Result<()> {
    let status = status::load(client).await?;
    match form.json {
        true => print_json(&status)?,
        false => print_text(&status)?,
    }
    let count = status.problems.len() as u64;
    ensure!(!check || count == 0, "found {}", counted(count, "problem"));
    Ok(())
}

fn print_text(status: &Status) -> Result<()> {
    let rows = status.sinks.iter().flat_map(|sink| {
        sink.shards.iter().map(|shard| {
            [
                sink.name.clone(),
                shard.shard.to_string(),
                shard
                    .leader
                    .clone()
                    .unwrap_or_else(|| if sink.paused { "(paused)" } else { "(none)" }.into()),
                shard.feed.clone().unwrap_or_default(),
                shard.backlog.to_string(),
                if shard.backlog > 0 { age(shard.oldest_seconds) } else { String::new() },
                shard.held_channels.to_string(),
                if shard.last_error.is_some() && sink.reports_errors() { "see below" } else { "" }
                    .into(),
            ]
        })
    });
    match status.sinks.is_empty() {
        true => print("no sink has run yet; start a relay with pgcourier run")?,
        false => print_table(
            ["sink", "shard", "leader", "feed", "backlog", "lag", "held channels", "last error"],
            rows,
        )?,
    }
    if !status.captures.is_empty() {
        print("")?;
        super::capture::print_list(&status.captures)?;
    }
    for sink in status.sinks.iter().filter(|sink| sink.is_finished_trial()) {
        print(format_args!(
            "\nsink {0:?} is left from a run with --sink stdout, and its backlog is kept for \
             retention.keep after that run; to drop it now, run: pgcourier sinks remove {0}",
            sink.name
        ))?;
    }
    if status.problems.is_empty() && !status.sinks.is_empty() {
        print("\nnothing needs attention")?;
    }
    print_problems(&status.problems)
}
