//! `pgcourier capture`: adds, lists and removes captured tables, and clears their alarms.

use anyhow::{Result, bail, ensure};

use super::output::{Form, print, print_json, print_problems, print_table};
use crate::Config;
use crate::capture::slot;
use crate::postgres::{Client, Connector, Fatal, is_busy, migrate};
use crate::store::admin::captures::{self, Existing, Spec, Table};
use crate::store::status::{self, Capture};

/// The columns of an outbox table, by the names that Debezium gives them.
const ROLES: [&str; 5] = ["id", "aggregatetype", "aggregateid", "type", "payload"];

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Start capturing a table's changes, or backfill a table that is already captured
    Add(Add),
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
        locking: Locking,
    },
}

#[derive(clap::Args)]
pub(super) struct Add {
    /// The table's name as in SQL: orders, sales.orders, '"Order"'
    table: String,
    /// Treat the table as an outbox with Debezium's columns: each inserted row is one message
    #[arg(long)]
    outbox: bool,
    /// Use column NAME as the outbox's id, aggregatetype, aggregateid, type or payload; may be repeated
    #[arg(long, value_name = "ROLE=NAME", requires = "outbox", value_parser = role)]
    column: Vec<(String, String)>,
    /// Columns to leave out of the messages
    #[arg(long, value_name = "COLUMN,…", value_delimiter = ',', conflicts_with = "outbox")]
    exclude: Vec<String>,
    /// Capture with a trigger, or from the WAL by logical decoding [default: trigger]
    #[arg(long, value_parser = ["trigger", "logical"])]
    via: Option<String>,
    /// How the stream stores large batches of its JSON: text is faster, but is not in the column payload, and
    /// the first release's relay sends it as bytes [default: jsonb, or what it was]
    #[arg(long, value_parser = ["jsonb", "text"])]
    store: Option<String>,
    /// Also publish the rows that are already in the table; resumes an interrupted backfill
    #[arg(long)]
    backfill: bool,
    #[command(flatten)]
    locking: Locking,
}

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Locking {
    /// How long each attempt to lock the table may block the application's writes
    #[arg(long, default_value = "40ms", value_name = "DURATION")]
    lock_timeout: humantime::Duration,
}

fn role(text: &str) -> Result<(String, String), String> {
    let pair = super::publish::pair(text).ok().filter(|(role, _)| ROLES.contains(&role.as_str()));
    pair.ok_or_else(|| format!("expected ROLE=NAME, where ROLE is one of {}", ROLES.join(", ")))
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
            let capture = add(&client, &options).await?;
            if let Some(store) = &options.store {
                captures::set_stores_text(&client, &capture.name, store == "text").await?;
            }
            captures::unlock(&client).await?;
            warn_of_bypasses(&client, &capture.name).await?;
            match options.backfill {
                true => super::backfill::run(&client, connector, &capture).await,
                false => Ok(()),
            }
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

/// Adds the capture unless it exists already.
async fn add(client: &Client, options: &Add) -> Result<Existing> {
    match captures::find_table(client, &options.table).await? {
        Table::Missing => bail!(
            "there is no table {}\nhint: write the name as in SQL: include its schema, and use double quotes if it has capital letters",
            options.table
        ),
        Table::Captured(existing) => check_existing(client, options, existing).await,
        Table::NotCaptured => add_new(client, options).await,
    }
}

/// The spec of the capture that `options` ask for.
async fn requested_spec(client: &Client, options: &Add, via: &str) -> Result<Spec> {
    let outbox = options.outbox.then_some(&options.column[..]);
    captures::build_spec(client, &options.table, via, outbox, &options.exclude).await
}

/// Handles `capture add` for a table that is already captured, as when resuming a backfill.
///
/// Options that are given must match the existing capture, and those left out keep their values. A
/// logical capture gets a new replication slot if it has lost its own.
async fn check_existing(
    client: &Client,
    options: &Add,
    Existing { name, via, spec }: Existing,
) -> Result<Existing> {
    let columns_given = !options.column.is_empty() || !options.exclude.is_empty();
    ensure!(
        options.via.as_ref().is_none_or(|asked| *asked == via)
            && (!options.outbox || spec.is_outbox())
            && (!columns_given
                || requested_spec(client, options, &via).await?.has_same_columns(&spec)),
        "{name} is already captured with different options\nhint: to change them, run pgcourier capture remove first"
    );
    let broken = problem_in(client, &name, &["detached", "rekeyed", "unidentified"]).await?;
    if let Some(status::Problem { problem, fix, .. }) = broken {
        bail!(Fatal::new(problem, fix));
    }
    if via == "logical" {
        slot::ensure(client).await?;
    }
    print(format_args!("{name} is already captured via {via}"))?;
    Ok(Existing { name, via, spec })
}

/// If this fails, the replication slot is dropped again unless another capture uses it.
async fn add_new(client: &Client, options: &Add) -> Result<Existing> {
    let via = options.via.as_deref().unwrap_or("trigger");
    let logical = via == "logical";
    let spec = requested_spec(client, options, via).await?;
    let name = spec.name();
    ensure!(
        !options.backfill || spec.has_key() || !spec.is_outbox(),
        "cannot backfill {name}: it has no primary key, which an outbox's rows are published in the order of"
    );
    ensure!(
        !captures::is_name_taken(client, name).await?,
        "the name {name} is taken by the capture of a table that was since renamed or dropped\nhint: run pgcourier capture remove {name} first"
    );
    let added = async {
        if logical {
            slot::ensure(client).await?;
        }
        let add = || captures::add(client, &options.table, via, &spec);
        with_table_lock(client, options.locking, add).await
    };
    if let Err(error) = added.await {
        slot::retire(client).await?;
        return Err(error);
    }
    let warning = if logical {
        "; its replication slot retains WAL whenever no relay is running"
    } else {
        ""
    };
    print(format_args!("capturing {name} via {via}{warning}"))?;
    if !spec.has_key() && !spec.is_outbox() {
        let identity = if logical { ", and it now has REPLICA IDENTITY FULL" } else { "" };
        eprintln!("note: it has no key, so all its changes are on the channel {name}:{identity}");
    }
    Ok(Existing { name: name.into(), via: via.into(), spec })
}

/// What is wrong with the capture `name`, if it is in one of these `states`.
async fn problem_in(
    client: &Client,
    name: &str,
    states: &[&str],
) -> Result<Option<status::Problem>> {
    let captures = status::load(client).await?.captures;
    let found = captures.iter().find(|found| found.name == name && states.contains(&&*found.state));
    Ok(found.and_then(Capture::problem))
}

/// Says so if some of the table's rows are in tables that the capture does not cover.
async fn warn_of_bypasses(client: &Client, name: &str) -> Result<()> {
    if let Some(status::Problem { problem, fix, .. }) =
        problem_in(client, name, &["bypassed"]).await?
    {
        eprintln!("warning: {problem}\nhint: {fix}");
    }
    Ok(())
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

async fn remove(client: &Client, table: &str, locking: Locking) -> Result<()> {
    let Some(Existing { name, via, .. }) = captures::find(client, table).await? else {
        // An earlier command may have removed the capture and then failed to drop its slot.
        slot::retire(client).await?;
        bail!(not_captured(table));
    };
    if via == "logical" && !slot::drains(client).await? {
        eprintln!(
            "warning: no relay has read the replication slot to its end, so the unread changes of {name} will not be published"
        );
    }
    with_table_lock(client, locking, || captures::remove(client, &name)).await?;
    slot::retire(client).await?;
    print(format_args!("no longer capturing {name}"))
}

/// Makes a change that locks the captured table, without blocking the application for long.
///
/// Suppose a long transaction has written to the table. Our lock request waits for it, and every
/// later write queues behind our request. So each attempt gives up after `--lock-timeout`, which
/// lets those writes through, and is repeated after a pause.
async fn with_table_lock<F: Future<Output = Result<()>>>(
    client: &Client,
    locking: Locking,
    change: impl Fn() -> F,
) -> Result<()> {
    captures::set_lock_timeout(client, Some(*locking.lock_timeout)).await?;
    let result = slot::while_busy(change).await;
    captures::set_lock_timeout(client, None).await?;
    match result {
        Err(error) if is_busy(&error) => bail!(Fatal::new(
            "timed out waiting for other transactions to unlock the table; nothing was changed",
            "try again when those transactions have ended, or raise --lock-timeout"
        )),
        result => result,
    }
}
