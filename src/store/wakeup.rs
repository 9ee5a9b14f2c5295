//! The statements behind `feed::wakeup`. The lock's key is named `bell`, and is shared with the
//! publishing functions and with relays of other versions.

use anyhow::Result;

use crate::postgres::Client;

/// Who had the wakeup lock when we tried to take it.
pub(crate) enum Holder {
    /// It was free, and is now ours.
    Us,
    /// Publishing transactions share it.
    Publishers,
    AnotherRelay,
}

pub(crate) async fn try_lock(client: &Client) -> Result<Holder> {
    let sql = "
        SELECT CASE WHEN pg_try_advisory_lock(@schema@.lock_key('bell')) THEN 'us'
                    WHEN pg_try_advisory_xact_lock_shared(@schema@.lock_key('bell')) THEN 'publishers'
                    ELSE 'another relay' END";
    Ok(match client.query_one(sql, &[]).await?.get(0) {
        "us" => Holder::Us,
        "publishers" => Holder::Publishers,
        _ => Holder::AnotherRelay,
    })
}

/// Also notifies the relays that were relying on us to hold it.
pub(crate) async fn unlock(client: &Client) -> Result<()> {
    let sql = "SELECT pg_advisory_unlock(@schema@.lock_key('bell')), pg_notify('pgcourier @schema@', '')::text";
    client.query(sql, &[]).await.map(drop)
}

pub(crate) async fn allows_prepared_transactions(client: &Client) -> Result<bool> {
    Ok(client.text_row("SHOW max_prepared_transactions").await? != ["0"])
}

/// The channel on which the publishing functions notify.
pub(crate) fn channel(client: &Client) -> String {
    client.schema.sql("pgcourier @schema@")
}

pub(crate) async fn listen(client: &Client, channel: &str) -> Result<()> {
    client.batch(&format!("LISTEN {}", postgres_protocol::escape::escape_identifier(channel))).await
}
