//! `pgcourier capture`: adds, lists and removes captured tables, and clears their alarms.

mod add;

use anyhow::{Result, bail};

use super::output::{Form, print, print_json, print_problems, print_table};
use crate::Config;
use crate::capture::setup::{Locked, Locking};
use crate::capture::slot;
use crate::postgres::{Client, Connector, Fatal, migrate};
use crate::store::admin::captures::{self, Existing};
use crate::store::status::{self, Capture};

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Start capturing the changes of tables, or change or backfill tables that are already captured
    Add(Box<add::Options>),
    /// List the captured tables
    List(Form),
    /// Clear the alarm about changes that a capture has missed, without a backfill
    Accept {
        /// The name that capture list shows, or the table's name as in SQL
        table: String,
        /// Also raise no alarm in future when a partition is dropped, detached or truncated
        #[arg(long)]
        removed_partitions: bool,
    },
    /// Stop capturing a table, and remove its trigger, or the replication slot if no other capture uses it
    Remove {
        /// The name that capture list shows, or the table's name as in SQL
        table: String,
        #[command(flatten)]
        locking: LockTimeout,
    },
}

#[derive(Clone, Copy, clap::Args)]
pub(super) struct LockTimeout {
    /// How long each attempt to lock the table may block the application's writes
    #[arg(long, default_value = "40ms", value_name = "DURATION")]
    lock_timeout: humantime::Duration,
}

impl LockTimeout {
    async fn run<F: Future<Output = Result<()>>>(
        self,
        client: &Client,
        change: impl Fn() -> F,
    ) -> Result<()> {
        match (Locking { attempt: *self.lock_timeout, total: slot::TIMEOUT })
            .run(client, change)
            .await
        {
            Err(error) if error.is::<Locked>() => {
                bail!(Fatal::new(
                    error.to_string(),
                    "try again when those transactions have ended, or raise --lock-timeout"
                ))
            }
            result => result,
        }
    }
}

pub(super) async fn run(config: &Config, action: Action) -> Result<()> {
    let (connector, client) =
        Connector::find_primary(&config.database.target()?, &config.database.schema).await?;
    match action {
        Action::Add(_) if config.database.migrate => {
            migrate::apply(&client, config.database.shards).await?
        }
        _ => migrate::check(&client).await?,
    };
    let lock_captures = async || {
        connector.require_own_sessions(&client).await?;
        captures::lock(&client).await
    };
    match action {
        Action::List(form) => list(&client, form).await,
        Action::Add(options) => {
            lock_captures().await?;
            add::run(&client, connector, &options).await
        }
        Action::Accept { table, removed_partitions } => {
            accept(&client, &table, removed_partitions).await
        }
        Action::Remove { table, locking } => {
            lock_captures().await?;
            remove(&client, &table, locking).await
        }
    }
}

async fn list(client: &Client, form: Form) -> Result<()> {
    let captures = status::load(client).await?.captures;
    match form.json {
        true => print_json(&captures),
        false if captures.is_empty() => print("no tables are captured"),
        false => print_list(&captures).and_then(|()| {
            print_problems(&Vec::from_iter(captures.iter().filter_map(Capture::problem)))
        }),
    }
}

pub(super) fn print_list(captures: &[Capture]) -> Result<()> {
    let rows = captures.iter().map(|capture| {
        let retained = capture.retained_bytes.map(|bytes| format!("{} MB", bytes >> 20));
        [
            &capture.name,
            &capture.kind,
            &capture.via,
            &capture.state,
            &capture.slot.clone().unwrap_or_default(),
            &retained.unwrap_or_default(),
        ]
        .map(String::clone)
    });
    print_table(["capture", "kind", "via", "state", "slot", "retained WAL"], rows)
}

/// What is wrong with the first of the captures `names` that is in one of these `states`.
async fn problem_in(
    client: &Client,
    names: &[&str],
    states: &[&str],
) -> Result<Option<status::Problem>> {
    let captures = status::load(client).await?.captures;
    let found = captures
        .iter()
        .find(|found| names.contains(&&*found.name) && states.contains(&&*found.state));
    Ok(found.and_then(Capture::problem))
}

async fn accept(client: &Client, table: &str, removed_partitions: bool) -> Result<()> {
    let Some(Existing { name, .. }) = captures::find(client, table).await? else {
        bail!(not_captured(table))
    };
    match captures::accept_missed_changes(client, &name, removed_partitions).await? {
        true => print(format_args!(
            "cleared the alarm of {name}; the changes that it missed stay unpublished"
        )),
        false => print(format_args!("{name} has no alarm about missed changes")),
    }
}

fn not_captured(table: &str) -> String {
    format!("{table} is not captured\nhint: to see the captured tables, run pgcourier capture list")
}

async fn remove(client: &Client, table: &str, locking: LockTimeout) -> Result<()> {
    let Some(Existing { name, via, section, .. }) = captures::find(client, table).await? else {
        // An earlier command may have removed the capture and then failed to drop its slot.
        slot::retire(client).await?;
        bail!(not_captured(table));
    };
    if via == "logical" && !slot::drains(client).await? {
        eprintln!(
            "warning: no relay has read the replication slot to its end, so the unread changes of {name} will not be published"
        );
    }
    locking.run(client, || captures::remove(client, &name)).await?;
    slot::retire(client).await?;
    if let Some(section) = section {
        eprintln!(
            "note: a relay captures it again for as long as its [captures.{section}] selects it"
        );
    }
    print(format_args!("no longer capturing {name}"))
}
