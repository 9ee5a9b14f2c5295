//! Adding and removing captures, with the functions in `migrations/definitions/capture_setup.sql`.
//!
//! These take a session lock and change session settings, so the connection must not be a
//! transaction pooler's.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tokio_postgres::types::{Json, Type};

use crate::postgres::{Client, NO_TRANSACTION_TIMEOUT};

/// What to capture of a table: its name, primary key and columns. The `capture_spec` function
/// builds it, and `captures.spec` stores it.
pub(crate) struct Spec(Value);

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

    /// Whether both exclude the same columns and use the same outbox columns.
    pub(crate) fn has_same_columns(&self, other: &Self) -> bool {
        ["outbox", "exclude"].iter().all(|field| self.0[field] == other.0[field])
    }
}

/// A capture that has been added.
pub(crate) struct Existing {
    pub(crate) name: String,
    /// `trigger` or `logical`.
    pub(crate) via: String,
    pub(crate) spec: Spec,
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
    let sql = "SELECT to_regclass($1) IS NOT NULL AS found, c.name, c.via, c.spec
               FROM (SELECT) AS one LEFT JOIN @schema@.captures c ON c.relation = to_regclass($1)";
    let row = client.ask(sql, &[(&table, Type::TEXT)]).await?.swap_remove(0);
    Ok(match (row.get("found"), row.get("name")) {
        (false, _) => Table::Missing,
        (true, None) => Table::NotCaptured,
        (true, Some(name)) => {
            Table::Captured(Existing { name, via: row.get("via"), spec: Spec(row.get("spec")) })
        }
    })
}

/// Finds a capture by its name or, failing that, by its table's. The two differ once the table has
/// been renamed, and only the first still works once it has been dropped.
pub(crate) async fn find(client: &Client, name_or_table: &str) -> Result<Option<Existing>> {
    let sql = "SELECT name, via, spec FROM @schema@.captures
               WHERE CASE WHEN EXISTS (SELECT FROM @schema@.captures WHERE name = $1) THEN name = $1
                          ELSE relation = to_regclass($1) END";
    let row = client.ask(sql, &[(&name_or_table, Type::TEXT)]).await?.pop();
    Ok(row.map(|row| Existing { name: row.get(0), via: row.get(1), spec: Spec(row.get(2)) }))
}

pub(crate) async fn is_name_taken(client: &Client, name: &str) -> Result<bool> {
    let sql = "SELECT FROM @schema@.captures WHERE name = $1";
    Ok(!client.ask(sql, &[(&name, Type::TEXT)]).await?.is_empty())
}

/// Builds the spec for capturing `table`, or fails with the reason why it cannot be captured.
///
/// `outbox` is `None` for an ordinary table. For an outbox it pairs roles, such as `payload`, with
/// the columns that have them; a role that is not listed uses the column of the same name.
pub(crate) async fn build_spec(
    client: &Client,
    table: &str,
    via: &str,
    outbox: Option<&[(String, String)]>,
    exclude: &[String],
) -> Result<Spec> {
    let outbox = outbox.map(|columns| Json(BTreeMap::from_iter(columns.iter().cloned())));
    let params = [
        (&table as _, Type::TEXT),
        (&(via == "logical") as _, Type::BOOL),
        (&outbox as _, Type::JSONB),
        (&exclude as _, Type::TEXT_ARRAY),
    ];
    let sql = "SELECT @schema@.capture_spec($1::regclass, $2, $3, $4)";
    Ok(Spec(client.ask(sql, &params).await?[0].get(0)))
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
