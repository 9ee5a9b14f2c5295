//! `pgcourier dead-letters`. `retry` and `discard` only mark rows; each shard's leader acts on them.

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use comfy_table::{Table, presets};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::print;
use crate::postgres::Client;

const CHOSEN: &str = "($1 IS NULL OR d.sink = $1) AND ($2 IS NULL OR d.channel = $2)
    AND ($3 IS NULL OR d.letter::text = $3 OR d.id::text = lower($3))";

const AMBIGUOUS: &str = "that message is parked more than once; add --sink, or use the letter's id";

const SUMMARY: &str = "
    d.letter AS id, d.sink, d.channel, d.channel_offset AS offset, d.id AS message_id,
    CASE WHEN d.discarded THEN 'discarding' WHEN d.error IS NULL THEN 'waiting'
         WHEN d.holds THEN 'held' ELSE 'skipped' END AS state,
    (SELECT count(*) FROM @schema@.dead_letters w
     WHERE d.holds AND w.holds AND w.sink = d.sink AND w.channel = d.channel AND w.seq > d.seq) AS waiting,
    d.error, d.attempts, d.parked_at, d.attempted_at, d.retry_at";

const CONTENT: &str =
    "d.epoch, d.key, d.type, d.headers, d.removed, d.created_at, d.payload AS data,
    translate(encode(d.payload_bytes, 'base64'), E'\\n', '') AS data_base64, d.previous,
    translate(encode(d.previous_bytes, 'base64'), E'\\n', '') AS previous_base64";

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

struct Letters<'a> {
    client: &'a Client,
    sink: Option<String>,
    channel: Option<String>,
}

pub(super) async fn run(client: &Client, Options { action, sink, channel }: Options) -> Result<()> {
    let letters = Letters { client, sink, channel };
    if let Some(sink) = &letters.sink {
        let known = letters.query("SELECT FROM @schema@.sinks WHERE name = $1", None).await?;
        ensure!(!known.is_empty(), "there is no sink named {sink:?}");
    }
    match action {
        Action::List { json, limit } => letters.list(json, limit as usize).await,
        Action::Show { id } => letters.show(&id).await,
        Action::Retry(which) => letters.mark(which.id.as_deref(), false).await,
        Action::Discard(which) => letters.mark(which.id.as_deref(), true).await,
    }
}

impl Letters<'_> {
    async fn query(&self, sql: &str, id: Option<&str>) -> Result<Vec<Row>> {
        let sql = self.client.schema.sql(sql);
        let params = [
            (&self.sink as _, Type::TEXT),
            (&self.channel as _, Type::TEXT),
            (&id as _, Type::TEXT),
        ];
        Ok(self.client.raw.query_typed(&sql, &params).await?)
    }

    async fn list(&self, json: bool, limit: usize) -> Result<()> {
        let sql = format!(
            "SELECT row_to_json(l)::text FROM (SELECT {SUMMARY} FROM @schema@.dead_letters d
             WHERE {CHOSEN} AND d.error IS NOT NULL ORDER BY d.letter LIMIT {limit} + 1) AS l"
        );
        let rows = self.query(&sql, None).await?;
        if rows.len() > limit {
            tracing::warn!(
                limit,
                "there are more letters; raise --limit, or narrow with --sink or --channel"
            );
        }
        let objects: Vec<&str> = rows.iter().take(limit).map(|row| row.get(0)).collect();
        if json {
            return print(format_args!("[{}]", objects.join(",\n ")));
        }
        if objects.is_empty() {
            return print("no dead letters");
        }
        let columns = [
            "id",
            "sink",
            "channel",
            "offset",
            "state",
            "waiting",
            "attempts",
            "parked_at",
            "error",
        ];
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(columns.map(str::to_uppercase));
        for object in objects {
            let letter: serde_json::Value = serde_json::from_str(object)?;
            table.add_row(columns.map(|column| cell(&letter[column])));
        }
        print(table.trim_fmt())
    }

    async fn show(&self, id: &str) -> Result<()> {
        let sql = format!(
            "SELECT row_to_json(l, true)::text
             FROM (SELECT {SUMMARY}, {CONTENT} FROM @schema@.dead_letters d WHERE {CHOSEN} LIMIT 2) AS l"
        );
        let rows = self.query(&sql, Some(id)).await?;
        ensure!(rows.len() < 2, AMBIGUOUS);
        print(rows.first().with_context(|| unknown(id))?.get::<_, &str>(0))
    }

    async fn mark(&self, id: Option<&str>, discard: bool) -> Result<()> {
        if id.is_some() {
            let matches = self
                .query(&format!("SELECT FROM @schema@.dead_letters d WHERE {CHOSEN} LIMIT 2"), id)
                .await?;
            ensure!(matches.len() < 2, AMBIGUOUS);
        }
        let sql = format!(
            "WITH marked AS (
                 UPDATE @schema@.dead_letters d SET retry_at = now(), discarded = {discard}
                 WHERE {CHOSEN} AND d.error IS NOT NULL AND NOT d.discarded RETURNING 1)
             SELECT (SELECT count(*) FROM marked),
                    (SELECT bool_or(d.discarded) FROM @schema@.dead_letters d WHERE $3 IS NOT NULL AND {CHOSEN})"
        );
        let rows = self.query(&sql, id).await?;
        let count: i64 = rows[0].get(0);
        match (id.filter(|_| count == 0), rows[0].get(1)) {
            (Some(id), None) => bail!(unknown(id)),
            (Some(id), Some(true)) => bail!("letter {id:?} is being discarded"),
            (Some(id), Some(false)) => bail!(
                "letter {id:?} was not rejected; it waits behind one that dead-letters list shows"
            ),
            (None, _) => {}
        }
        let verb = if discard { "discard" } else { "retry" };
        print(format_args!("marked {count} for {verb}; a running relay acts within a second"))
    }
}

fn unknown(id: &str) -> String {
    format!("there is no dead letter {id:?}; see pgcourier dead-letters list")
}

/// Control characters are escaped, so that a channel's name cannot drive the terminal.
fn cell(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::Null => String::new(),
        serde_json::Value::String(text) => text
            .chars()
            .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
            .collect(),
        other => other.to_string(),
    }
}
