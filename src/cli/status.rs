//! `pgcourier status`: prints each shard of each sink, the captures, and what needs attention.

use anyhow::Result;

use super::output::{Form, print, print_json, print_problems, print_table};
use crate::postgres::Client;
use crate::store::status::{self, age};

pub(super) async fn run(client: &Client, form: Form) -> Result<()> {
    let status = status::load(client).await?;
    if form.json {
        return print_json(&status);
    }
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
                shard.last_error.clone().unwrap_or_default(),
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
    if status.problems.is_empty() && !status.sinks.is_empty() {
        print("\nnothing needs attention")?;
    }
    print_problems(&status.problems)
}
