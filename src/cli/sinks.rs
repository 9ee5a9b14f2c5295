//! `pgcourier sinks`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::output::{Form, print, print_json, print_table};
use crate::postgres::Client;
use crate::store::admin::sinks;
use crate::store::status::{self, Sink, age};

/// Longer than the default `drain_timeout`.
const PAUSE_PATIENCE: Duration = Duration::from_secs(15);

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// List the sinks that have a cursor
    List(Form),
    /// Stop delivering to a sink, on every relay; its rows are kept
    Pause { name: String },
    /// Go on from where it was paused
    Resume { name: String },
    /// Forget a sink's cursor and dead letters, once no relay has it
    Remove { name: String },
}

pub(super) async fn run(client: &Client, action: Action) -> Result<()> {
    match action {
        Action::List(form) => list(client, form).await,
        Action::Pause { name } => pause(client, &name).await,
        Action::Resume { name } => {
            set_paused(client, &name, false).await?;
            print(format_args!("resumed {name}"))
        }
        Action::Remove { name } => remove(client, &name).await,
    }
}

/// Fails unless there is a sink called `name`.
pub(super) async fn require(client: &Client, name: &str) -> Result<()> {
    let names = sinks::names(client).await?;
    ensure!(
        names.iter().any(|known| known == name),
        "there is no sink named {name:?}\nhint: the sinks are {names:?}"
    );
    Ok(())
}

pub(super) async fn state(client: &Client, name: &str) -> Result<Sink> {
    require(client, name).await?;
    let found = status::load(client).await?.sinks.into_iter().find(|sink| sink.name == name);
    found.with_context(|| format!("sink {name} was removed meanwhile"))
}

async fn list(client: &Client, form: Form) -> Result<()> {
    let sinks = status::load(client).await?.sinks;
    if form.json {
        return print_json(&sinks);
    }
    let rows = sinks.iter().map(|sink| {
        let state = match (sink.paused, sink.relays.is_empty()) {
            (true, _) => "paused",
            (false, true) => "no relay",
            (false, false) => "running",
        };
        let [relays, delivered, backlog, letters] =
            [sink.relays.len() as i64, sink.delivered, sink.backlog, sink.dead_letters]
                .map(|count| count.to_string());
        [
            sink.name.clone(),
            state.into(),
            relays,
            delivered,
            backlog,
            age(sink.oldest_seconds),
            letters,
        ]
    });
    print_table(["sink", "state", "relays", "delivered", "backlog", "oldest", "dead letters"], rows)
}

async fn set_paused(client: &Client, name: &str, paused: bool) -> Result<()> {
    require(client, name).await?;
    sinks::set_paused(client, name, paused).await
}

async fn pause(client: &Client, name: &str) -> Result<()> {
    set_paused(client, name, true).await?;
    let start = Instant::now();
    while sinks::has_leader(client, name).await? {
        if start.elapsed() > PAUSE_PATIENCE {
            return print(format_args!("paused {name}; a last batch is still in flight"));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    print(format_args!("paused {name}; its rows are kept until pgcourier sinks resume {name}"))
}

async fn remove(client: &Client, name: &str) -> Result<()> {
    let Sink { relays, backlog, dead_letters, .. } = state(client, name).await?;
    ensure!(
        sinks::remove_if_unused(client, name).await?,
        "sink {name} is in use by {}\nhint: take it out of their configuration and restart them first, or use sinks pause",
        relays.join(", ")
    );
    print(format_args!(
        "removed {name}, with {backlog} undelivered publication(s) and {dead_letters} dead letter(s)"
    ))
}
