//! `pgcourier capture add`.

use anyhow::{Result, bail, ensure};

use super::{LockTimeout, problem_in};
use crate::capture::{setup, slot};
use crate::cli::output::print;
use crate::cli::publish::pair;
use crate::config::{Mask, OUTBOX_ROLES};
use crate::postgres::{Client, Connector, Fatal};
use crate::store::admin::captures::{self, ColumnOptions, Existing, Spec, Table};
use crate::store::status::Problem;

#[derive(clap::Args)]
pub(in crate::cli) struct Options {
    /// Each table's name as in SQL: orders, sales.orders, '"Order"'
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<String>,
    /// Treat the table as an outbox with Debezium's columns: each inserted row is one message
    #[arg(long)]
    outbox: bool,
    /// Use column NAME as the outbox's id, aggregatetype, aggregateid, type or payload; may be repeated
    #[arg(long, value_name = "ROLE=NAME", requires = "outbox", value_parser = role)]
    column: Vec<(String, String)>,
    /// Send another column of the outbox as a header; may be repeated
    #[arg(long, value_name = "HEADER=COLUMN", requires = "outbox", value_parser = pair)]
    header: Vec<(String, String)>,
    /// Columns to leave out of the messages; they need not exist yet
    #[arg(long, value_name = "COLUMN,…", value_delimiter = ',', conflicts_with = "outbox")]
    exclude: Vec<String>,
    /// The only columns to publish, which must include the key
    #[arg(long, value_name = "COLUMN,…", value_delimiter = ',', conflicts_with_all = ["outbox", "exclude"])]
    include: Vec<String>,
    /// Replace a column's values, where HOW is hash, null or redact; may be repeated
    #[arg(long, value_name = "COLUMN=HOW", value_delimiter = ',', conflicts_with = "outbox", value_parser = mask)]
    mask: Vec<(String, Mask)>,
    /// The key for hashes [default: a random key that the database keeps]
    #[arg(long, value_name = "KEY", env = "PGCOURIER_MASK_KEY", hide_env_values = true)]
    mask_key: Option<String>,
    /// If the table is already captured, give it exactly these column options, without missing a change
    #[arg(long)]
    update: bool,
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
    locking: LockTimeout,
}

fn role(text: &str) -> Result<(String, String), String> {
    let pair = pair(text).ok().filter(|(role, _)| OUTBOX_ROLES.contains(&role.as_str()));
    pair.ok_or_else(|| {
        format!("expected ROLE=NAME, where ROLE is one of {}", OUTBOX_ROLES.join(", "))
    })
}

fn mask(text: &str) -> Result<(String, Mask), String> {
    let known = |(column, how): (&str, &str)| {
        Some((column.into(), Mask::NAMES.iter().find(|(name, _)| *name == how)?.1))
    };
    text.rsplit_once('=')
        .and_then(known)
        .ok_or_else(|| "expected COLUMN=HOW, where HOW is hash, null or redact".into())
}

/// What the command is to do for one table.
enum Work {
    Add(Spec),
    Update(Existing, Spec),
    Keep(Existing),
}

/// The session must hold the lock on captures. All tables are checked before any is changed.
pub(super) async fn run(client: &Client, connector: Connector, options: &Options) -> Result<()> {
    let columns = column_options(client, options).await?;
    for table in &options.tables {
        prepare(client, options, &columns, table).await?;
    }
    let mut added: Vec<Existing> = Vec::new();
    for table in &options.tables {
        let capture = match prepare(client, options, &columns, table).await? {
            Work::Add(spec) => add_new(client, options, table, spec).await?,
            Work::Update(capture, spec) => update(client, options, capture, spec).await?,
            // The same table may be given twice.
            Work::Keep(capture) if added.iter().any(|earlier| earlier.name == capture.name) => {
                continue;
            }
            Work::Keep(capture) => keep(client, capture).await?,
        };
        if let Some(store) = &options.store {
            captures::set_stores_text(client, &capture.name, store == "text").await?;
        }
        added.push(capture);
    }
    captures::unlock(client).await?;
    for column in columns
        .named_columns()
        .filter(|name| !added.iter().any(|capture| capture.spec.has_column(name)))
    {
        eprintln!(
            "warning: there is no column {column} yet\nhint: check its spelling and its case, unless it is yet to be added"
        );
    }
    let names = Vec::from_iter(added.iter().map(|capture| &*capture.name));
    if let Some(Problem { problem, fix, .. }) = problem_in(client, &names, &["bypassed"]).await? {
        eprintln!("warning: {problem}\nhint: {fix}");
    }
    match options.backfill {
        true => crate::cli::backfill::run(client, connector, &added).await,
        false => Ok(()),
    }
}

async fn column_options(client: &Client, options: &Options) -> Result<ColumnOptions> {
    let mask_key = match options.mask.iter().any(|(_, mask)| *mask == Mask::Hash) {
        true => {
            ensure!(options.mask_key.as_deref() != Some(""), "the mask key is empty");
            Some(captures::store_mask_key(client, options.mask_key.as_deref()).await?)
        }
        false => None,
    };
    // A space after a comma must not leave a private column unnamed.
    let names = |names: &[String]| {
        names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect()
    };
    Ok(ColumnOptions {
        outbox: options.outbox.then(|| options.column.iter().cloned().collect()),
        headers: options.header.iter().cloned().collect(),
        exclude: names(&options.exclude),
        include: (!options.include.is_empty()).then(|| names(&options.include)),
        mask: options.mask.iter().map(|(name, mask)| (name.trim().into(), *mask)).collect(),
        mask_key,
    })
}

/// For a table that is already captured, as when resuming a backfill, options that are given must match, and
/// those left out keep their values.
async fn prepare(
    client: &Client,
    options: &Options,
    columns: &ColumnOptions,
    table: &str,
) -> Result<Work> {
    let capture = match captures::find_table(client, table).await? {
        Table::Missing => bail!(
            "there is no table {table}\nhint: write the name as in SQL: include its schema, and use double quotes if it has capital letters"
        ),
        Table::NotCaptured => {
            let spec = captures::build_spec(
                client,
                table,
                options.via.as_deref().unwrap_or("trigger"),
                columns,
            )
            .await?;
            setup::check_new(client, &spec, options.backfill).await?;
            return Ok(Work::Add(spec));
        }
        Table::Captured(capture) => capture,
    };
    let Existing { name, via, spec, section } = &capture;
    ensure!(
        options.via.as_ref().is_none_or(|asked| asked == via)
            && (!options.outbox || spec.is_outbox()),
        "{name} is already captured with different options\nhint: to change them, run pgcourier capture remove first"
    );
    let are_given = columns.named_columns().next().is_some()
        || !options.column.is_empty()
        || !options.header.is_empty();
    if spec.has_options(columns) || !(are_given || options.update) {
        return Ok(Work::Keep(capture));
    }
    if let Some(section) = section {
        bail!(
            "{name} is already captured with different options\nhint: change them in [captures.{section}]"
        );
    }
    ensure!(
        options.update,
        "{name} is already captured with different options\nhint: to change them, add --update"
    );
    let spec = captures::build_spec(client, table, via, columns).await?;
    Ok(Work::Update(capture, spec))
}

/// A logical capture gets a new replication slot if it has lost its own.
async fn keep(client: &Client, capture: Existing) -> Result<Existing> {
    let broken =
        problem_in(client, &[&capture.name], &["detached", "rekeyed", "unidentified"]).await?;
    if let Some(Problem { problem, fix, .. }) = broken {
        bail!(Fatal::new(problem, fix));
    }
    if capture.via == "logical" {
        slot::ensure(client, |text| eprintln!("{text}")).await?;
    }
    print(format_args!("{} is already captured via {}", capture.name, capture.via))?;
    Ok(capture)
}

async fn update(
    client: &Client,
    options: &Options,
    capture: Existing,
    spec: Spec,
) -> Result<Existing> {
    options.locking.run(client, || captures::change(client, &capture.name, &spec)).await?;
    print(format_args!("changed the capture of {}", capture.name))?;
    Ok(Existing { spec, ..capture })
}

/// If this fails, the replication slot is dropped again unless another capture uses it.
async fn add_new(client: &Client, options: &Options, table: &str, spec: Spec) -> Result<Existing> {
    let via = options.via.as_deref().unwrap_or("trigger");
    let (logical, name) = (via == "logical", spec.name());
    let added = async {
        if logical {
            slot::ensure(client, |text| eprintln!("{text}")).await?;
        }
        options.locking.run(client, || captures::add(client, table, via, &spec)).await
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
    Ok(Existing { name: name.into(), via: via.into(), spec, section: None })
}
