//! Adding, changing and removing captures, with the functions in `migrations/definitions/capture_setup.sql`.
//!
//! These take a session lock and change session settings, so the connection must not be a
//! transaction pooler's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use postgres_protocol::escape::escape_identifier;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_postgres::Row;
use tokio_postgres::types::{Json, Type};

use crate::config::{Mask, name_of};
use crate::postgres::{Client, NO_TRANSACTION_TIMEOUT};

/// Which columns of a table are published, and how. The SQL function `requested_spec` takes it, and a spec has
/// the same fields.
#[derive(Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ColumnOptions {
    /// For an outbox, roles such as `payload` with their columns. Any other role has the column of its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) outbox: Option<BTreeMap<String, String>>,
    pub(crate) headers: BTreeMap<String, String>,
    pub(crate) exclude: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) include: Option<BTreeSet<String>>,
    pub(crate) mask: BTreeMap<String, Mask>,
    /// The id of a row in `mask_keys`.
    pub(crate) mask_key: Option<i32>,
}

impl ColumnOptions {
    /// The columns that are included, excluded or masked. A table need not have them.
    pub(crate) fn named_columns(&self) -> impl Iterator<Item = &str> {
        self.include
            .iter()
            .flatten()
            .chain(&self.exclude)
            .chain(self.mask.keys())
            .map(String::as_str)
    }

    fn renamed_roles(&self) -> Option<Vec<(&String, &String)>> {
        Some(self.outbox.as_ref()?.iter().filter(|(role, column)| role != column).collect())
    }
}

impl std::fmt::Display for ColumnOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = (self.include.iter().flatten().map(|name| format!("include {name}")))
            .chain(self.exclude.iter().map(|name| format!("exclude {name}")))
            .chain(self.mask.iter().map(|(name, how)| {
                format!("mask {name} by {}", name_of(*how, Mask::NAMES).unwrap_or_default())
            }))
            .chain(
                self.outbox
                    .iter()
                    .flatten()
                    .chain(&self.headers)
                    .map(|(name, column)| format!("{name} from {column}")),
            );
        let text = Vec::from_iter(parts).join(", ");
        f.write_str(if text.is_empty() { "no column options" } else { &text })
    }
}

/// What to capture of a table: its name, primary key and columns. The `capture_spec` function
/// builds it, and `captures.spec` stores it.
pub(crate) struct Spec(pub(super) Value);

impl Spec {
    /// The capture's name, which is `schema.table`.
    pub(crate) fn name(&self) -> &str {
        self.0["name"].as_str().unwrap_or_default()
    }

    pub(crate) fn is_outbox(&self) -> bool {
        self.0.get("outbox").is_some()
    }

    pub(crate) fn has_key(&self) -> bool {
        self.0["key"][0].is_string()
    }

    pub(crate) fn has_column(&self, name: &str) -> bool {
        self.0["columns"].get(name).is_some()
    }

    /// The column that plays `role` in an outbox.
    pub(crate) fn column_of(&self, role: &str) -> Option<&str> {
        self.0["outbox"][role].as_str()
    }

    pub(crate) fn schema_and_table(&self) -> (String, String) {
        ["schema", "table"].map(|field| self.0[field].as_str().unwrap_or_default().into()).into()
    }

    pub(crate) fn has_options(&self, wanted: &ColumnOptions) -> bool {
        ColumnOptions::deserialize(&self.0).is_ok_and(|own| {
            own.renamed_roles() == wanted.renamed_roles()
                && ColumnOptions { outbox: wanted.outbox.clone(), ..own } == *wanted
        })
    }
}

/// A capture that has been added.
pub(crate) struct Existing {
    pub(crate) name: String,
    /// `trigger` or `logical`.
    pub(crate) via: String,
    pub(crate) spec: Spec,
    /// The `[captures.NAME]` that declares it.
    pub(crate) section: Option<String>,
}

impl Existing {
    pub(super) fn from_row(row: &Row) -> Self {
        Self {
            name: row.get("name"),
            via: row.get("via"),
            spec: Spec(row.get("spec")),
            section: row.get("section"),
        }
    }
}

/// Whether a table exists, and whether it is captured.
pub(crate) enum Table {
    Missing,
    NotCaptured,
    Captured(Existing),
}

/// Waits until no other command is adding or removing a capture, and keeps them out until
/// [`unlock`] or the end of the session. Also overrides the role's timeouts and isolation level.
pub(crate) async fn lock(client: &Client) -> Result<()> {
    client.batch(NO_TRANSACTION_TIMEOUT).await?;
    let sql = "SET statement_timeout = 0; SET lock_timeout = 0;
               SET default_transaction_isolation = 'read committed';
               SELECT pg_advisory_lock(@schema@.lock_key('capture'))";
    client.batch(sql).await
}

pub(crate) async fn unlock(client: &Client) -> Result<()> {
    client.batch("SELECT pg_advisory_unlock_all()").await
}

/// Limits how long each later statement of this session waits for a lock. `None` is no limit.
pub(crate) async fn set_lock_timeout(client: &Client, timeout: Option<Duration>) -> Result<()> {
    // PostgreSQL reads 0 as no limit, so a shorter timeout than 1 ms is rounded up.
    let milliseconds = timeout.map_or(0, |timeout| timeout.as_millis().max(1));
    client.batch(&format!("SET lock_timeout = {milliseconds}")).await
}

/// Looks up `table`, which is written as in SQL.
pub(crate) async fn find_table(client: &Client, table: &str) -> Result<Table> {
    let sql = "SELECT to_regclass($1) IS NOT NULL AS found, c.name, c.via, c.spec, c.section
               FROM (SELECT) AS one LEFT JOIN @schema@.captures c ON c.relation = to_regclass($1)";
    let row = client.ask(sql, &[(&table, Type::TEXT)]).await?.swap_remove(0);
    Ok(match (row.get("found"), row.get::<_, Option<&str>>("name")) {
        (false, _) => Table::Missing,
        (true, None) => Table::NotCaptured,
        (true, Some(_)) => Table::Captured(Existing::from_row(&row)),
    })
}

/// Finds a capture by its name or, failing that, by its table's. The two differ once the table has
/// been renamed, and only the first still works once it has been dropped.
pub(crate) async fn find(client: &Client, name_or_table: &str) -> Result<Option<Existing>> {
    let sql = "SELECT name, via, spec, section FROM @schema@.captures
               WHERE CASE WHEN EXISTS (SELECT FROM @schema@.captures WHERE name = $1) THEN name = $1
                          ELSE relation = to_regclass($1) END";
    let row = client.ask(sql, &[(&name_or_table, Type::TEXT)]).await?.pop();
    Ok(row.as_ref().map(Existing::from_row))
}

pub(crate) async fn is_name_taken(client: &Client, name: &str) -> Result<bool> {
    let sql = "SELECT FROM @schema@.captures WHERE name = $1";
    Ok(!client.ask(sql, &[(&name, Type::TEXT)]).await?.is_empty())
}

/// Builds the spec for capturing `table`, or fails with the reason why it cannot be captured.
pub(crate) async fn build_spec(
    client: &Client,
    table: &str,
    via: &str,
    options: &ColumnOptions,
) -> Result<Spec> {
    let options = Json(serde_json::to_value(options)?);
    let params = [
        (&table as _, Type::TEXT),
        (&(via == "logical") as _, Type::BOOL),
        (&options as _, Type::JSONB),
    ];
    let sql = "SELECT @schema@.requested_spec($1::regclass, $2, $3)";
    Ok(Spec(client.ask(sql, &params).await?[0].get(0)))
}

/// Returns the key's id. `None` stands for the installation's random key.
pub(crate) async fn store_mask_key(client: &Client, secret: Option<&str>) -> Result<i32> {
    let sql = "SELECT @schema@.store_mask_key($1)";
    Ok(client.ask(sql, &[(&secret.map(str::as_bytes), Type::BYTEA)]).await?[0].try_get(0)?)
}

pub(crate) async fn find_mask_key(client: &Client, secret: &str) -> Result<Option<i32>> {
    Ok(client
        .ask("SELECT @schema@.find_mask_key($1)", &[(&secret.as_bytes(), Type::BYTEA)])
        .await?[0]
        .get(0))
}

/// Of `table`, which is written as in SQL.
pub(crate) async fn schema_and_table(client: &Client, table: &str) -> Result<(String, String)> {
    let sql = "SELECT object_names[1], object_names[2] FROM pg_identify_object_as_address('pg_class'::regclass, $1::regclass, 0)";
    let row = client.ask(sql, &[(&table, Type::TEXT)]).await?.swap_remove(0);
    Ok((row.try_get(0)?, row.try_get(1)?))
}

/// The values that `column` has in the first 10,000 rows of `table`, which is written as in SQL or as an oid.
pub(crate) async fn sample_values(
    client: &Client,
    table: &str,
    column: &str,
) -> Result<Vec<String>> {
    let table: String =
        client.ask("SELECT $1::regclass::text", &[(&table, Type::TEXT)]).await?[0].get(0);
    let column = escape_identifier(column);
    let sql = format!(
        "SELECT DISTINCT value FROM (SELECT {column}::text FROM {table} LIMIT 10000) AS sample (value) WHERE value <> ''"
    );
    Ok(client.raw.query_typed(&sql, &[]).await?.iter().map(|row| row.get(0)).collect())
}

/// Gives the capture called `name` the column options of `spec`. This may lock its table for a moment.
pub(crate) async fn change(client: &Client, name: &str, spec: &Spec) -> Result<()> {
    let sql = "SELECT @schema@.change_capture($1, $2)::text";
    client.ask(sql, &[(&name, Type::TEXT), (&spec.0, Type::JSONB)]).await.map(drop)
}

/// Starts capturing `table`. This locks the table against writers for a moment.
pub(crate) async fn add(client: &Client, table: &str, via: &str, spec: &Spec) -> Result<()> {
    let sql = "SELECT @schema@.add_capture($1::regclass, $2, $3)::text";
    let params = [(&table as _, Type::TEXT), (&via as _, Type::TEXT), (&spec.0 as _, Type::JSONB)];
    client.ask(sql, &params).await.map(drop)
}

/// Ends the capture called `name`. This may lock its table for a moment.
pub(crate) async fn remove(client: &Client, name: &str) -> Result<()> {
    client.ask("SELECT @schema@.remove_capture($1)::text", &[(&name, Type::TEXT)]).await.map(drop)
}

/// Clears the alarm about changes that the capture has missed, and returns whether it had one.
pub(crate) async fn accept_missed_changes(
    client: &Client,
    name: &str,
    removed_partitions: bool,
) -> Result<bool> {
    let sql = "SELECT @schema@.accept_missed_changes($1, $2) IS true";
    Ok(client.ask(sql, &[(&name, Type::TEXT), (&removed_partitions, Type::BOOL)]).await?[0].get(0))
}

pub(crate) async fn set_stores_text(client: &Client, name: &str, stores_text: bool) -> Result<()> {
    let sql = "UPDATE @schema@.captures SET stores_text = $2 WHERE name = $1";
    client.ask(sql, &[(&name, Type::TEXT), (&stores_text, Type::BOOL)]).await.map(drop)
}
