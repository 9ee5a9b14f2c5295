//! `pgcourier dead-letters`.

use anyhow::Result;
use clap::{Args, Subcommand};

use super::output::{print, print_table};
use crate::postgres::Client;
use crate::store::admin::dead_letters::{DeadLetterFilter, Verdict};

#[derive(Args)]
pub(super) struct Options {
    #[command(subcommand)]
    action: Action,
    /// Only this sink's letters
    #[arg(long, global = true, value_name = "NAME")]
    sink: Option<String>,
    /// Only this channel's letters
    #[arg(long, global = true)]
    channel: Option<String>,
}

#[derive(Subcommand)]
enum Action {
    /// List the rejected messages, and how many wait behind each
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
        /// The most to list
        #[arg(long, default_value_t = 1000)]
        limit: u32,
    },
    /// Print a letter whole, as JSON
    Show {
        /// The letter's id, or the message's
        id: String,
    },
    /// Send a rejected message again, and then those behind it
    Retry(Which),
    /// Drop a rejected message for good, and release those behind it
    Discard(Which),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Which {
    /// The letter's id, or the message's
    id: Option<String>,
    /// Every rejected message that --sink and --channel allow
    #[arg(long)]
    all: bool,
}

pub(super) async fn run(client: &Client, Options { action, sink, channel }: Options) -> Result<()> {
    if let Some(sink) = &sink {
        super::sinks::require(client, sink).await?;
    }
    let letters = DeadLetterFilter { client, sink, channel };
    let (which, verdict, verb) = match action {
        Action::List { json, limit } => return list(&letters, json, limit as usize).await,
        Action::Show { id } => return print(letters.show(&id).await?),
        Action::Retry(which) => (which, Verdict::Retry, "retry"),
        Action::Discard(which) => (which, Verdict::Discard, "discard"),
    };
    let count = letters.mark(which.id.as_deref(), verdict).await?;
    print(format_args!("marked {count} for {verb}; a running relay acts within a second"))
}

async fn list(letters: &DeadLetterFilter<'_>, json: bool, limit: usize) -> Result<()> {
    let (objects, more) = letters.list(limit).await?;
    if more {
        tracing::warn!(
            limit,
            "there are more letters; raise --limit, or narrow with --sink or --channel"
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
    let letters: Vec<serde_json::Value> =
        objects.iter().map(|object| serde_json::from_str(object)).collect::<Result<_, _>>()?;
    let cell = |value: &serde_json::Value| match value {
        serde_json::Value::Null => String::new(),
        serde_json::Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    print_table(columns, letters.iter().map(|letter| columns.map(|column| cell(&letter[column]))))
}
