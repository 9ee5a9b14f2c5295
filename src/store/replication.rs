//! The publication and the temporary slot through which logical mode reads a source's table.

use anyhow::Result;
use tokio_postgres::types::PgLsn;

use crate::postgres::{Pool, Replication};

/// Makes sure that a publication has the inserts into `table`, or into our stream if that is `None`.
/// Returns the publication's name.
pub(crate) async fn ensure_publication(pool: &Pool, table: Option<&str>) -> Result<String> {
    let sql = "SELECT CASE WHEN $1::text IS NULL THEN @schema@.ensure_publication() ELSE @schema@.publish_inserts($1::regclass) END";
    Ok(pool.query_one(sql, &[&table]).await?.get(0))
}

/// The quoted names of the database and of the role that owns `table`, or else our stream.
pub(crate) async fn database_and_owner(
    pool: &Pool,
    table: Option<&str>,
) -> Result<(String, String)> {
    let sql = "SELECT quote_ident(current_database()), relowner::regrole::text
               FROM pg_class WHERE oid = coalesce($1::text, '@schema@.stream')::regclass";
    let row = pool.query_one(sql, &[&table]).await?;
    Ok((row.get(0), row.get(1)))
}

pub(crate) async fn has_synchronous_standbys(pool: &Pool) -> Result<bool> {
    let sql = "SELECT current_setting('synchronous_standby_names') <> ''";
    Ok(pool.query_one(sql, &[]).await?.get(0))
}

/// How far the WAL has been flushed to disk.
pub(crate) async fn flushed_position(pool: &Pool) -> Result<u64> {
    Ok(pool.query_one("SELECT pg_current_wal_flush_lsn()", &[]).await?.get::<_, PgLsn>(0).into())
}

/// Creating a slot waits for running transactions. The SQL function notices if the relay dies during
/// that wait, whereas the replication command would go on waiting, and outlive the relay.
pub(crate) async fn create_temporary_slot(connection: &mut Replication, slot: &str) -> Result<()> {
    let sql = format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput', true)");
    connection.query(&sql).await.map(drop)
}

/// Starts streaming, with values in binary format.
pub(crate) async fn start(
    connection: &mut Replication,
    slot: &str,
    publication: &str,
) -> Result<()> {
    let options =
        format!("proto_version '1', binary 'true', publication_names '\"{publication}\"'");
    connection.start(slot, 0, &options).await
}
