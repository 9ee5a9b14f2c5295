//! The table `capture_sections`, and what it takes to compare its sections with the database.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::Value;
use tokio_postgres::types::Type;

use super::captures::{Existing, Spec};
use crate::postgres::Client;

/// A table that could be captured.
pub(crate) struct Candidate {
    pub(crate) oid: u32,
    /// `schema.table`.
    pub(crate) name: String,
    /// The same as in SQL.
    pub(crate) quoted: String,
    /// Whether no pattern with a `*` selects it. That is so for an extension's own table, and for a partition that
    /// was detached from a captured table, since it has that table's private columns.
    pub(crate) needs_naming: bool,
    /// Those of the columns that were asked about which it has.
    pub(crate) columns: Vec<String>,
}

pub(crate) struct StoredSection {
    pub(crate) name: String,
    pub(crate) settings: Value,
    pub(crate) declared_at: Timestamp,
    pub(crate) problems: Value,
}

pub(crate) struct Captured {
    pub(crate) capture: Existing,
    /// `None` if the table has been dropped.
    pub(crate) oid: Option<u32>,
    pub(crate) stores_text: bool,
    /// The partitions that it has or has had.
    pub(crate) partitions: Vec<u32>,
}

/// Every table that is not a partition, temporary, PostgreSQL's own or in a schema of pgcourier's. It needs
/// no schema of ours.
pub(crate) async fn candidates(client: &Client, columns: &[&str]) -> Result<Vec<Candidate>> {
    let sql = "
        SELECT c.oid, nspname || '.' || relname, format('%I.%I', nspname, relname),
               c.oid IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e'),
               ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attname = ANY ($1::name[]))
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p') AND NOT relispartition AND relpersistence <> 't' AND c.oid >= 16384
          AND n.oid NOT IN (SELECT pronamespace FROM pg_proc WHERE proname = 'capture_publication')
        ORDER BY 2";
    let rows = client.ask(sql, &[(&columns, Type::TEXT_ARRAY)]).await?;
    Ok(Vec::from_iter(rows.iter().map(|row| Candidate {
        oid: row.get(0),
        name: row.get(1),
        quoted: row.get(2),
        needs_naming: row.get(3),
        columns: row.get(4),
    })))
}

pub(crate) async fn captured(client: &Client) -> Result<Vec<Captured>> {
    let sql = "SELECT name, via, spec, section, stores_text, (SELECT oid FROM pg_class WHERE oid = relation) AS oid,
                      array_remove(former_partitions::oid[] || ARRAY(SELECT jsonb_object_keys(watched -> 'tables')::oid), relation::oid) AS partitions
               FROM @schema@.captures ORDER BY name";
    let rows = client.ask(sql, &[]).await?;
    Ok(Vec::from_iter(rows.iter().map(|row| Captured {
        capture: Existing::from_row(row),
        oid: row.get("oid"),
        stores_text: row.get("stores_text"),
        partitions: row.get("partitions"),
    })))
}

pub(crate) async fn stored(client: &Client) -> Result<Vec<StoredSection>> {
    let rows = client
        .ask("SELECT name, settings, declared_at, problems FROM @schema@.capture_sections", &[])
        .await?;
    Ok(Vec::from_iter(rows.iter().map(|row| StoredSection {
        name: row.get(0),
        settings: row.get(1),
        declared_at: row.get(2),
        problems: row.get(3),
    })))
}

/// `newly_matched` are the tables that these settings match and the section's last ones did not.
pub(crate) async fn store(
    client: &Client,
    name: &str,
    settings: &Value,
    newly_matched: &[u32],
) -> Result<()> {
    let sql = "INSERT INTO @schema@.capture_sections AS s (name, settings, older_tables) VALUES ($1, $2, $3::regclass[])
               ON CONFLICT (name) DO UPDATE
               SET settings = excluded.settings, declared_at = now(), older_tables = s.older_tables || excluded.older_tables
               WHERE s.settings <> excluded.settings";
    client
        .ask(
            sql,
            &[(&name, Type::TEXT), (settings, Type::JSONB), (&newly_matched, Type::OID_ARRAY)],
        )
        .await
        .map(drop)
}

pub(crate) async fn set_problems(client: &Client, name: &str, problems: &Value) -> Result<()> {
    let sql = "UPDATE @schema@.capture_sections SET problems = $2 WHERE name = $1";
    client.ask(sql, &[(&name, Type::TEXT), (problems, Type::JSONB)]).await.map(drop)
}

/// Adds or changes the capture of `table`, and makes it the section's, all in one transaction.
pub(crate) async fn apply(
    client: &Client,
    section: &str,
    table: &str,
    via: &str,
    spec: &Spec,
    stores_text: bool,
) -> Result<()> {
    let sql = "SELECT @schema@.declare_capture($1, $2::regclass, $3, $4, $5)::text";
    let params = [
        (&section as _, Type::TEXT),
        (&table as _, Type::TEXT),
        (&via as _, Type::TEXT),
        (&spec.0 as _, Type::JSONB),
        (&stores_text as _, Type::BOOL),
    ];
    client.ask(sql, &params).await.map(drop)
}

/// The captures of these sections that wait for their backfill, unless another session is running those.
pub(crate) async fn awaiting_backfill(
    client: &Client,
    sections: &[String],
) -> Result<Vec<Existing>> {
    let sql = "SELECT name, via, spec, section FROM @schema@.captures c
               WHERE section = ANY ($1) AND @schema@.awaits_backfill(c) AND NOT EXISTS (
                   SELECT FROM @schema@.advisory_locks WHERE key = @schema@.lock_key('declared backfills') AND pid <> pg_backend_pid())
               ORDER BY name";
    Ok(client
        .ask(sql, &[(&sections, Type::TEXT_ARRAY)])
        .await?
        .iter()
        .map(Existing::from_row)
        .collect())
}

/// Whether this session is now the one that runs those backfills.
pub(crate) async fn try_lock_backfills(client: &Client) -> Result<bool> {
    Ok(client
        .text_row("SELECT pg_try_advisory_lock(@schema@.lock_key('declared backfills'))")
        .await?
        == ["t"])
}

/// Has the server end the session, and so release its locks, if this process freezes.
pub(crate) async fn end_when_idle(client: &Client) -> Result<()> {
    client.batch("SET idle_session_timeout = '60s'").await
}
