//! Changing the number of shards. `migrations/definitions/reshard.sql` explains how each channel's
//! order is kept.

use anyhow::Result;

use crate::postgres::Client;

/// Switches to `count` shards in one transaction.
///
/// Fails with a lock error, having changed nothing, if a transaction that has published is still
/// open. The caller can then try again.
pub(crate) async fn reshard(client: &Client, count: u16) -> Result<()> {
    client.batch(&format!("SET LOCAL lock_timeout = '1s'; SELECT @schema@.reshard({count})")).await
}
