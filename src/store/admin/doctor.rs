//! The statements behind `pgcourier doctor`. They change nothing, and work through a pooler.

use anyhow::{Result, ensure};

use crate::postgres::Client;

/// The server's version, the database and the role, as one phrase.
pub(crate) async fn describe_connection(client: &Client) -> Result<String> {
    let sql = "SELECT format('PostgreSQL %s, database %I, as %I',
                             current_setting('server_version'), current_database(), current_user)";
    Ok(client.text_row(sql).await?.remove(0))
}

pub(crate) struct WalSettings {
    pub(crate) wal_level: String,
    pub(crate) free_slots: i64,
}

pub(crate) async fn wal_settings(client: &Client) -> Result<WalSettings> {
    let sql = "SELECT current_setting('wal_level'), current_setting('max_replication_slots')::integer - count(*)
               FROM pg_replication_slots";
    let row = client.text_row(sql).await?;
    Ok(WalSettings { wal_level: row[0].clone(), free_slots: row[1].parse()? })
}

/// Whether this role may create objects in the schema, or create the schema if there is none.
pub(crate) async fn may_install(client: &Client) -> Result<bool> {
    let sql = "SELECT coalesce(has_schema_privilege(to_regnamespace('@schema@'), 'CREATE'),
                               has_database_privilege(current_database(), 'CREATE'))";
    Ok(client.text_row(sql).await? == ["t"])
}

/// The statement with which an administrator lets this role install the schema.
pub(crate) async fn statement_to_allow_install(client: &Client) -> Result<String> {
    let role = client.text_row("SELECT quote_ident(current_user)").await?.remove(0);
    Ok(client.schema.sql("CREATE SCHEMA @schema@ AUTHORIZATION ") + &role)
}

/// Whether this role has the privileges that a relay needs.
pub(crate) async fn may_relay(client: &Client) -> Result<bool> {
    let sql = "SELECT has_table_privilege('@schema@.stream', 'SELECT')
                      AND has_table_privilege('@schema@.cursors', 'UPDATE')
                      AND has_function_privilege('@schema@.begin_term'::regproc, 'EXECUTE')";
    Ok(client.text_row(sql).await? == ["t"])
}

/// The statement with which the schema's owner gives a role those privileges.
pub(crate) fn statement_to_allow_relay(client: &Client) -> String {
    client.schema.sql("SELECT @schema@.grant_access('<this role>', 'relay')")
}

/// Computes an epoch as `publish` does, and says what changes it.
pub(crate) async fn describe_epochs(client: &Client) -> Result<String> {
    let sql = "SELECT @schema@.epoch_on(@schema@.primary_timeline(), 0) IS NOT NULL,
                      @schema@.follows_failover() AND @schema@.timeline() IS NULL";
    let row = client.text_row(sql).await?;
    ensure!(row[0] == "t", "messages would get no epoch");
    Ok(match row[1] == "t" {
        true => "works, but this server hides its timeline, so run pgcourier rotate-epoch after a failover",
        false => "works",
    }
    .into())
}
