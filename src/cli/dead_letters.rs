//! `pgcourier dead-letters`: lists, shows, retries and discards the messages that sinks rejected.

use anyhow::Result;
use clap::{Args, Subcommand};

use super::output::{print, print_table};
use crate::postgres::Client;
use crate::store::admin::dead_letters::{DeadLetterFilter, Verdict};
use crate::store::status::counted;

#[derive(Args)]
pub(super) struct Options {
    #[command(subcommand)]
    action: Action,
    /// Only the dead letters of this sink
    #[arg(long, global = true, value_name = "NAME")]
    sink: Option<String>,
    /// Only the dead letters on this channel
    #[arg(long, global = true)]
    channel: Option<String>,
}

#[derive(Subcommand)]
enum Action {
    /// List the rejected messages, and how many later messages are waiting behind each
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
        /// The maximum number to list
        #[arg(long, default_value_t = 1000)]
        limit: u32,
    },
    /// Print one dead letter as JSON, including its payload
    Show {
        /// The dead letter's id, as list shows it, or the message's UUID
        id: String,
    },
    /// Send a rejected message again, followed by the messages waiting behind it
    Retry(Target),
    /// Delete a rejected message permanently, and deliver the messages waiting behind it
    Discard(Target),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Target {
    /// The dead letter's id, as list shows it, or the message's UUID
    id: Option<String>,
    /// Every rejected message, or those that match --sink and --channel
    #[arg(long)]
    all: bool,
}

pub(super) async fn run(client: &Client, Options { action, sink, channel }: Options) -> Result<()> {
    if let Some(sink) = &sink {
        super::sinks::require(client, sink).await?;
    }
    let filter = DeadLetterFilter { client, sink, channel };
    let (target, verdict, verb) = match action {
        Action::List { json, limit } => return list(&filter, json, limit as usize).await,
        Action::Show { id } => return print(filter.show(&id).await?),
        Action::Retry(target) => (target, Verdict::Retry, "retried"),
        Action::Discard(target) => (target, Verdict::Discard, "discarded"),
    };
    let count = filter.mark(target.id.as_deref(), verdict).await?;
    print(format_args!(
        "marked {} to be {verb}; a running relay does that within a second",
        counted(count, "dead letter")
    ))
}

async fn list(filter: &DeadLetterFilter<'_>, json: bool, limit: usize) -> Result<()> {
    let (objects, more) = filter.list(limit).await?;
    if more {
        tracing::warn!(
            limit,
            "there are more dead letters than shown; raise --limit, or filter with --sink or --channel"
        );
    }
    if json {
        return print(format_args!("[{}]", objects.join(",\n ")));
    }
    if objects.is_empty() {
        return print("no dead letters");
    }
    let columns =
        ["id", "sink", "channel", "offset", "state", "waiting", "attempts", "parked_at", "error"];
    let dead_letters: Vec<serde_json::Value> =
        objects.iter().map(|object| serde_json::from_str(object)).collect::<Result<_, _>>()?;
    let cell = |value: &serde_json::Value| match value {
        serde_json::Value::Null => String::new(),
        serde_json::Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    print_table(columns, dead_letters.iter().map(|row| columns.map(|column| cell(&row[column]))))
}
