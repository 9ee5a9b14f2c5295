//! `pgcourier capture`. The steps are the functions of `migrations/0012_capture_setup.sql`.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tokio_postgres::types::{Json, ToSql, Type};

use super::output::{Form, print, print_json, print_problems, print_table};
use crate::Config;
use crate::capture::slot;
use crate::postgres::{Client, Connector, Fatal, is_busy, migrate};
use crate::store::status::{self, Capture};

const ROLES: [&str; 5] = ["id", "aggregatetype", "aggregateid", "type", "payload"];

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Capture a table, or backfill one that is captured
    Add(Add),
    /// List the captured tables
    List(Form),
    /// Stop capturing a table, and remove its trigger or slot
    Remove {
        table: String,
        #[command(flatten)]
        locking: Locking,
    },
}

#[derive(clap::Args)]
pub(super) struct Add {
    /// As in SQL: orders, sales.orders, '"Order"'
    table: String,
    /// Its inserts are events, in Debezium's layout
    #[arg(long)]
    outbox: bool,
    /// The outbox's column for id, aggregatetype, aggregateid, type or payload; may be repeated
    #[arg(long, value_name = "ROLE=NAME", requires = "outbox", value_parser = role)]
    column: Vec<(String, String)>,
    /// Columns to leave out
    #[arg(long, value_name = "COLUMN,…", value_delimiter = ',', conflicts_with = "outbox")]
    exclude: Vec<String>,
    /// How changes are found [default: trigger]
    #[arg(long, value_parser = ["trigger", "logical"])]
    via: Option<String>,
    /// Publish the existing rows too, or go on doing that
    #[arg(long)]
    backfill: bool,
    #[command(flatten)]
    locking: Locking,
}

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Locking {
    /// The longest that each try at the table's lock may hold up its writers
    #[arg(long, default_value = "40ms", value_name = "DURATION")]
    lock_timeout: humantime::Duration,
}

fn role(text: &str) -> Result<(String, String), String> {
    let pair = super::publish::pair(text).ok().filter(|(role, _)| ROLES.contains(&role.as_str()));
    pair.ok_or_else(|| format!("write ROLE=NAME, with one of the roles {}", ROLES.join(", ")))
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
    let take_turn = async || {
        connector.require_own_sessions(&client).await?;
        client.batch("SET statement_timeout = 0; SET lock_timeout = 0; SET default_transaction_isolation = 'read committed';
                      SELECT pg_advisory_lock(@schema@.lock_key('capture'))").await
    };
    match action {
        Action::List(form) => list(&client, form).await,
        Action::Add(options) => {
            take_turn().await?;
            let name = add(&client, &options).await?;
            client.batch("SELECT pg_advisory_unlock_all()").await?;
            if options.backfill { super::backfill::run(&client, &name).await } else { Ok(()) }
        }
        Action::Remove { table, locking } => {
            take_turn().await?;
            remove(&client, &table, locking).await
        }
    }
}

async fn list(client: &Client, form: Form) -> Result<()> {
    let captures = status::load(client).await?.captures;
    match form.json {
        true => print_json(&captures),
        false if captures.is_empty() => print("no table is captured"),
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

/// How a table is captured already.
struct Existing {
    name: String,
    via: String,
    spec: Value,
}

/// Returns the capture's name.
async fn add(client: &Client, options: &Add) -> Result<String> {
    let sql = "SELECT to_regclass($1) IS NOT NULL, c.name, c.via, c.spec
               FROM (SELECT) AS one LEFT JOIN @schema@.captures c ON c.relation = to_regclass($1)";
    let found = client.ask(sql, &[(&options.table, Type::TEXT)]).await?.swap_remove(0);
    ensure!(
        found.get::<_, bool>(0),
        "there is no table {}\nhint: name it as in SQL, with its schema, and double quotes if it has capitals",
        options.table
    );
    match found.get("name") {
        Some(name) => {
            confirm(
                client,
                options,
                Existing { name, via: found.get("via"), spec: found.get("spec") },
            )
            .await
        }
        None => add_new(client, options).await,
    }
}

/// The `spec` of the capture that `options` ask for.
async fn describe(client: &Client, options: &Add, via: &str) -> Result<Value> {
    let outbox = options.outbox.then(|| Json(BTreeMap::from_iter(options.column.clone())));
    let params = [
        (&options.table as _, Type::TEXT),
        (&(via == "logical") as _, Type::BOOL),
        (&outbox as _, Type::JSONB),
        (&options.exclude as _, Type::TEXT_ARRAY),
    ];
    Ok(client.ask("SELECT @schema@.capture_spec($1::regclass, $2, $3, $4)", &params).await?[0]
        .get(0))
}

/// Options that are left out stay as they are, and the others must be the same.
async fn confirm(
    client: &Client,
    options: &Add,
    Existing { name, via, spec }: Existing,
) -> Result<String> {
    let restated = !options.column.is_empty() || !options.exclude.is_empty();
    let names = |spec: &Value| (spec["outbox"].clone(), spec["exclude"].clone());
    ensure!(
        options.via.as_ref().is_none_or(|asked| *asked == via)
            && (!options.outbox || spec.get("outbox").is_some())
            && (!restated || names(&describe(client, options, &via).await?) == names(&spec)),
        "{name} is captured in another way already\nhint: run pgcourier capture remove first"
    );
    let captures = status::load(client).await?.captures;
    let broken = captures.iter().find(|found| {
        found.name == name && ["detached", "rekeyed", "unidentified"].contains(&&*found.state)
    });
    if let Some(status::Problem { problem, fix }) = broken.and_then(Capture::problem) {
        bail!(Fatal::new(problem, fix));
    }
    if via == "logical" {
        slot::ensure(client).await?;
    }
    print(format_args!("{name} is captured via {via}")).map(|()| name.clone())
}

async fn add_new(client: &Client, options: &Add) -> Result<String> {
    let via = options.via.as_deref().unwrap_or("trigger");
    let logical = via == "logical";
    let spec = describe(client, options, via).await?;
    let name = spec["name"].as_str().unwrap_or_default();
    ensure!(
        !options.backfill || spec["key"][0].is_string(),
        "cannot backfill {name}: it has no primary key to go by"
    );
    let clash =
        client.ask("SELECT FROM @schema@.captures WHERE name = $1", &[(&name, Type::TEXT)]).await?;
    ensure!(
        clash.is_empty(),
        "an earlier table was captured as {name}\nhint: run pgcourier capture remove {name} first"
    );
    let added = async {
        if logical {
            slot::ensure(client).await?;
        }
        let params =
            [(&options.table as _, Type::TEXT), (&via as _, Type::TEXT), (&spec as _, Type::JSONB)];
        between_writers(
            client,
            options.locking,
            "SELECT @schema@.add_capture($1::regclass, $2, $3)::text",
            &params,
        )
        .await
    };
    if let Err(error) = added.await {
        slot::retire(client).await?;
        return Err(error);
    }
    let caveat = if logical { "; its slot retains WAL while no relay runs" } else { "" };
    print(format_args!("capturing {name} via {via}{caveat}")).map(|()| name.into())
}

async fn remove(client: &Client, table: &str, locking: Locking) -> Result<()> {
    let sql = "SELECT name, via = 'logical' FROM @schema@.captures
               WHERE CASE WHEN EXISTS (SELECT FROM @schema@.captures WHERE name = $1) THEN name = $1 ELSE relation = to_regclass($1) END";
    let Some(found) = client.ask(sql, &[(&table, Type::TEXT)]).await?.pop() else {
        slot::retire(client).await?;
        bail!("{table} is not captured\nhint: see pgcourier capture list");
    };
    let name: &str = found.get(0);
    if found.get(1) && !slot::drains(client).await? {
        eprintln!(
            "no relay has read the slot to its end; the changes of {name} that are still in it are not published"
        );
    }
    between_writers(
        client,
        locking,
        "SELECT @schema@.remove_capture($1)::text",
        &[(&name, Type::TEXT)],
    )
    .await?;
    slot::retire(client).await?;
    print(format_args!("no longer capturing {name}"))
}

async fn between_writers(
    client: &Client,
    locking: Locking,
    sql: &str,
    params: &[(&(dyn ToSql + Sync), Type)],
) -> Result<()> {
    client
        .batch(&format!("SET lock_timeout = {}", locking.lock_timeout.as_millis().max(1)))
        .await?;
    let result = slot::while_busy(async || client.ask(sql, params).await.map(drop)).await;
    client.batch("SET lock_timeout = 0").await?;
    match result {
        Err(error) if is_busy(&error) => bail!(Fatal::new(
            "gave up, and changed nothing: other transactions keep the table locked",
            "try again when they have ended, or raise --lock-timeout"
        )),
        result => result,
    }
}
