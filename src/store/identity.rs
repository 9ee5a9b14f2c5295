//! The relay's statements about restores and copies. `migrations/definitions/identity.sql` explains both.

use anyhow::{Context, Result};
use uuid::Uuid;

use super::status::Identity;
use crate::postgres::{Client, Pool};

/// Gives the database a new id if it is a copy. Returns what was found before that.
pub(crate) async fn settle(pool: &Pool) -> Result<Identity> {
    let row = pool.query_one("SELECT @schema@.settle_identity()", &[]).await?;
    let found: Option<serde_json::Value> = row.get(0);
    Ok(serde_json::from_value(found.context("the table installation or home has no row")?)?)
}

pub(crate) async fn current(pool: &Pool) -> Result<Uuid> {
    Ok(pool.query_one("SELECT id FROM @schema@.installation", &[]).await?.get(0))
}

/// Gives the database a new id. Returns false, and changes nothing, if it no longer has the `old` one.
pub(crate) async fn replace(pool: &Pool, old: Uuid) -> Result<bool> {
    Ok(pool.query_one("SELECT @schema@.new_identity($1)", &[&old]).await?.get(0))
}

/// Whether it is less than an hour since a relay found the database promoted, restored or restarted.
pub(crate) async fn has_just_moved(pool: &Pool) -> Result<bool> {
    let sql = "SELECT coalesce(moved_at > now() - interval '1 hour', false) FROM @schema@.home";
    Ok(pool.query_one(sql, &[]).await?.get(0))
}

/// Fails if the tables are not those that `pool` began with.
pub(crate) async fn require_same_tables(pool: &Pool) -> Result<()> {
    pool.query("SELECT @schema@.same_tables()", &[]).await.map(drop)
}

/// Whether a relay has used these very tables before.
pub(crate) async fn tables_are_known(client: &Client) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM @schema@.home WHERE tables_version = @schema@.tables_version())";
    Ok(client.text_row(sql).await? == ["t"])
}

/// How much of the schema exists.
pub(crate) struct Contents {
    /// It has no table or function, or does not exist.
    pub(crate) is_empty: bool,
    /// What it has is pgcourier's, rather than something else's.
    pub(crate) is_ours: bool,
    /// The stream has a usable index. A restore drops it before any table, and finishes it after all
    /// rows, sequences and primary keys.
    pub(crate) is_indexed: bool,
    /// This role may read the schema's version. A restore grants privileges last.
    pub(crate) is_readable: bool,
    /// Whether pg_restore is connected to this database.
    pub(crate) has_pg_restore: bool,
}

/// It reads only the catalogs, so it works with any version of the schema and any privileges.
pub(crate) async fn contents(client: &Client) -> Result<Contents> {
    let sql = format!(
        "WITH schema AS (SELECT oid FROM pg_namespace WHERE nspname = '{}'),
              relations AS (SELECT c.oid, relname, relnamespace FROM pg_class c JOIN schema s ON s.oid = relnamespace),
              functions AS (SELECT proname FROM pg_proc JOIN schema s ON s.oid = pronamespace)
         SELECT NOT EXISTS (SELECT FROM relations) AND NOT EXISTS (SELECT FROM functions),
                EXISTS (SELECT FROM functions WHERE proname IN ('era_start', 'epoch_on')),
                EXISTS (SELECT FROM relations r JOIN pg_index ON indrelid = r.oid WHERE relname = 'stream' AND indisvalid),
                EXISTS (SELECT FROM relations WHERE relname = 'migrations'
                        AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT')),
                EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pg_restore')",
        client.schema.name()
    );
    let row = client.text_row(&sql).await?;
    let [is_empty, is_ours, is_indexed, is_readable, has_pg_restore] =
        std::array::from_fn(|column| row[column] == "t");
    Ok(Contents { is_empty, is_ours, is_indexed, is_readable, has_pg_restore })
}
