//! The permanent slot of logical capture, and appending what is read from it.

use anyhow::Result;
use tokio_postgres::types::PgLsn;

use crate::postgres::{Client, DETECT_DISCONNECT, Pool, Replication};

/// Whether the server could count our walsender as a synchronous standby. If it did, every commit in
/// the cluster would wait for the relay.
const COULD_BE_SYNCHRONOUS: &str = r#"
    regexp_split_to_array(lower(current_setting('synchronous_standby_names')), '[\s,()"]+')
        && ARRAY['*', lower(current_setting('application_name'))]"#;

/// A change's place in the WAL: its transaction's commit LSN, and its number in that transaction.
pub(crate) type ChangeId = (u64, i64);

pub(crate) struct Slot {
    pub(crate) name: String,
    /// Starts the prefix of the WAL messages that carry backfilled rows, so that nobody can forge one.
    pub(crate) secret: String,
    /// The last change that is in the stream.
    pub(crate) appended: ChangeId,
    /// Whether PostgreSQL has dropped or invalidated it, or it is [unreadable](mark_unreadable).
    pub(crate) lost: bool,
    pub(crate) could_be_synchronous: bool,
    publications: String,
}

/// Changes to add to the stream.
pub(crate) struct Changes {
    /// The last change that was appended before these.
    pub(crate) from: ChangeId,
    /// The last of these.
    pub(crate) to: ChangeId,
    /// Each table's columns and changes, as JSON.
    pub(crate) tables: String,
}

/// The slot, if any table is captured through it.
pub(crate) async fn slot(pool: &Pool) -> Result<Option<Slot>> {
    let sql = format!(
        "SELECT name, secret::text, commit_lsn, number, lost, {COULD_BE_SYNCHRONOUS} AS synchronous,
                format('%I,%I', @schema@.capture_publication(true), @schema@.capture_publication(false)) AS publications
         FROM @schema@.capture_slot JOIN @schema@.capture_slot_state USING (name)
         WHERE EXISTS (SELECT FROM @schema@.captures WHERE via = 'logical')"
    );
    Ok(pool.query(&sql, &[]).await?.pop().map(|row| Slot {
        name: row.get("name"),
        secret: row.get("secret"),
        appended: (row.get::<_, PgLsn>("commit_lsn").into(), row.get("number")),
        lost: row.get("lost"),
        could_be_synchronous: row.get("synchronous"),
        publications: row.get("publications"),
    }))
}

/// Starts streaming, with values as text in formats that do not depend on the role's settings.
pub(crate) async fn start(connection: &mut Replication, slot: &Slot) -> Result<()> {
    let formats = "SET search_path = pg_catalog; SET DateStyle = ISO; SET IntervalStyle = postgres;
                   SET extra_float_digits = 1; SET bytea_output = hex";
    connection.query(formats).await?;
    let options =
        format!("proto_version '1', messages 'true', publication_names '{}'", slot.publications);
    connection.start(&slot.name, &options).await
}

/// Appends `changes` and records how far they go, in one transaction.
pub(crate) async fn append(
    pool: &Pool,
    slot: &str,
    Changes { from, to, tables }: Changes,
) -> Result<()> {
    let sql = "SELECT @schema@.append_captured($1, $2, $3, $4, $5, $6::text::jsonb)::text";
    let (from_lsn, to_lsn) = (PgLsn::from(from.0), PgLsn::from(to.0));
    pool.query_slow(sql, &[&slot, &from_lsn, &from.1, &to_lsn, &to.1, &tables]).await.map(drop)
}

/// Makes the slot count as lost, so that `capture add` replaces it.
pub(crate) async fn mark_unreadable(pool: &Pool, slot: &str) -> Result<()> {
    let sql = "UPDATE @schema@.capture_slot SET unreadable = true WHERE name = $1";
    pool.query(sql, &[&slot]).await.map(drop)
}

/// Sets or clears the error that `status` shows.
pub(crate) async fn report(pool: &Pool, error: Option<&str>) -> Result<()> {
    let sql =
        "UPDATE @schema@.capture_slot SET last_error = $1 WHERE last_error IS DISTINCT FROM $1";
    pool.query(sql, &[&error]).await.map(drop)
}

pub(crate) async fn could_be_synchronous(client: &Client) -> Result<bool> {
    Ok(client.text_row(&format!("SELECT {COULD_BE_SYNCHRONOUS}")).await? == ["t"])
}

/// The name of the slot to create, unless a usable one exists.
pub(crate) async fn plan_slot(client: &Client) -> Result<Option<String>> {
    let name = client.text_row("SELECT @schema@.plan_capture_slot()").await?.remove(0);
    Ok(Some(name).filter(|name| !name.is_empty()))
}

pub(crate) async fn create_slot(client: &Client, name: &str) -> Result<()> {
    client.batch(DETECT_DISCONNECT).await?;
    client.batch(&format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")).await
}

/// Drops the slot if no capture uses it any more.
pub(crate) async fn retire_slot(client: &Client) -> Result<()> {
    client.batch("SELECT @schema@.retire_capture_slot()").await
}

/// How far the WAL has been flushed, as text.
pub(crate) async fn end_of_wal(client: &Client) -> Result<String> {
    Ok(client.text_row("SELECT pg_current_wal_flush_lsn()").await?.remove(0))
}

/// Whether the slot has been read up to the position `end`, and whether a relay is reading it.
pub(crate) async fn progress(client: &Client, end: &str) -> Result<(bool, bool)> {
    let sql = format!(
        "SELECT bool_or(confirmed_flush_lsn >= '{end}'),
                bool_or(NOT lost) AND @schema@.lock_key('maintenance') IN (SELECT key FROM @schema@.advisory_locks)
         FROM @schema@.capture_slot_state"
    );
    let row = client.text_row(&sql).await?;
    Ok((row[0] == "t", row[1] == "t"))
}
