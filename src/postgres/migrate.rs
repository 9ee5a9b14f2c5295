//! Installing and upgrading the schema.

use anyhow::{Context, Result};
use tokio_postgres::error::SqlState;

use super::{Client, Fatal, Schema, explain};

struct Migration {
    name: &'static str,
    sql: &'static str,
    /// The lowest [`LATEST`] that a relay may have and still use the schema after this migration.
    oldest_relay: u32,
}

macro_rules! migration {
    ($name:literal, oldest_relay = $oldest:literal) => {
        Migration {
            name: $name,
            sql: include_str!(concat!("../../migrations/", $name, ".sql")),
            oldest_relay: $oldest,
        }
    };
}

const MIGRATIONS: &[Migration] = &[
    migration!("0001_stream", oldest_relay = 1),
    migration!("0002_publish", oldest_relay = 1),
    migration!("0003_publish_batch", oldest_relay = 1),
    migration!("0004_cursors", oldest_relay = 1),
    migration!("0005_dead_letters", oldest_relay = 1),
    migration!("0006_state", oldest_relay = 1),
    migration!("0007_reading", oldest_relay = 1),
    migration!("0008_timers", oldest_relay = 1),
    migration!("0009_maintenance", oldest_relay = 1),
    migration!("0010_capture", oldest_relay = 1),
    migration!("0011_capture_logical", oldest_relay = 1),
    migration!("0012_capture_setup", oldest_relay = 1),
    migration!("0013_replay", oldest_relay = 1),
    migration!("0014_reshard", oldest_relay = 1),
    migration!("0015_status", oldest_relay = 1),
    migration!("0016_access", oldest_relay = 1),
];

/// The schema version that this relay needs.
pub(crate) const LATEST: u32 = MIGRATIONS.len() as u32;

/// CREATE SCHEMA IF NOT EXISTS would ask for a privilege that a prepared schema makes needless.
const PREAMBLE: &str = "DO $$
BEGIN
    IF to_regnamespace('@schema@') IS NULL THEN
        CREATE SCHEMA @schema@;
    ELSIF EXISTS (SELECT FROM pg_class WHERE relnamespace = to_regnamespace('@schema@'))
       OR EXISTS (SELECT FROM pg_proc WHERE pronamespace = to_regnamespace('@schema@')) THEN
        RAISE duplicate_schema USING MESSAGE = 'schema @schema@ is in use by something else';
    END IF;
END $$;

CREATE TABLE @schema@.migrations (
    version      integer PRIMARY KEY,
    oldest_relay integer NOT NULL,
    applied_at   timestamptz NOT NULL DEFAULT now()
);
";

/// For functions that turn rows into JSON, so that a row reads the same whoever wrote it.
const ROW_TEXT_SETTINGS: &str = "SET TimeZone = 'UTC' SET DateStyle = 'ISO' \
    SET IntervalStyle = 'postgres' SET extra_float_digits = 1 SET bytea_output = 'hex'";

/// The SQL that takes the schema from version `after` to [`LATEST`].
pub(crate) fn script(schema: &Schema, shards: u16, after: u32) -> String {
    let mut script = String::from(if after == 0 { PREAMBLE } else { "" });
    for (version, Migration { name, sql, oldest_relay }) in
        (1..).zip(MIGRATIONS).skip(after as usize)
    {
        script += &format!(
            "\n-- {name}\n\n{sql}\n\
             REVOKE ALL ON ALL FUNCTIONS IN SCHEMA @schema@ FROM PUBLIC;\n\
             INSERT INTO @schema@.migrations (version, oldest_relay) VALUES ({version}, {oldest_relay});\n"
        );
    }
    let script = script.replace("@row_text_settings@", ROW_TEXT_SETTINGS);
    schema.sql(&script.replace("@shards@", &shards.to_string()))
}

/// The installed version, 0 for none. A schema that this relay must not use is an error.
pub(crate) async fn installed(client: &Client) -> Result<u32> {
    // A catalog query, because a lookup by name can answer from a cache that predates our lock.
    let exists = format!(
        "SELECT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                        WHERE n.nspname = '{}' AND c.relname = 'migrations')",
        client.schema.name()
    );
    if client.text_row(&exists).await? == ["f"] {
        return Ok(0);
    }
    let row = client.text_row(
        "SELECT coalesce(max(version), 0), coalesce(max(oldest_relay), 0) FROM @schema@.migrations",
    );
    let row = row.await.map_err(|error| fatal_if_permanent(error, client))?;
    let (version, oldest_relay): (u32, u32) = (row[0].parse()?, row[1].parse()?);
    if oldest_relay > LATEST {
        let problem = format!(
            "schema {:?} is at version {version}, too new for this pgcourier, which knows {LATEST}",
            client.schema.name()
        );
        return Err(Fatal::new(problem, "upgrade pgcourier").into());
    }
    Ok(version)
}

/// Fails unless the schema is ready for this relay.
pub(crate) async fn check(client: &Client) -> Result<u32> {
    let name = client.schema.name();
    let problem = match installed(client).await? {
        0 => format!("schema {name:?} is not installed"),
        version if version < LATEST => {
            format!("schema {name:?} is at version {version}, and {LATEST} is needed")
        }
        version => return Ok(version),
    };
    Err(Fatal::new(problem, "run pgcourier migrate").into())
}

/// Applies what is missing in one transaction, and returns the version found.
pub(crate) async fn apply(client: &Client, shards: u16) -> Result<u32> {
    let found = installed(client).await?;
    if found >= LATEST {
        return Ok(found);
    }
    client
        .batch(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL statement_timeout = 0;
             SET LOCAL lock_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '5s';
             SELECT pg_advisory_xact_lock(hashtextextended('pgcourier @schema@ migrate', 0))",
        )
        .await?;
    let found = installed(client).await?;
    // COMMIT travels with the script, so that no lock on the stream waits for this process.
    let script = format!(
        "SET LOCAL lock_timeout = '50ms'; {} COMMIT",
        script(&client.schema, shards, found)
    );
    let Err(error) = client.batch(&script).await else { return Ok(found) };
    let problem = match error.downcast_ref().and_then(tokio_postgres::Error::code) {
        Some(&SqlState::LOCK_NOT_AVAILABLE) => {
            "cannot migrate beside a transaction that uses the schema; nothing changed, so try again"
        }
        _ => "cannot migrate",
    };
    Err(fatal_if_permanent(error, client)).context(problem)
}

pub(crate) fn fatal_if_permanent(error: anyhow::Error, client: &Client) -> anyhow::Error {
    let hint = match error.downcast_ref().and_then(tokio_postgres::Error::code) {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            "to install, have an administrator run: CREATE SCHEMA @schema@ AUTHORIZATION <this role>; \
             to use another role's install, have it run: SELECT @schema@.grant_access('<this role>', 'relay')"
        }
        Some(&SqlState::DUPLICATE_SCHEMA | &SqlState::UNDEFINED_COLUMN) => {
            "set schema under [database] to a name that is free"
        }
        _ => return error,
    };
    Fatal::new(explain(&error), client.schema.sql(hint)).into()
}
