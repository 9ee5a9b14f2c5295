//! Starting new epochs on demand. `migrations/definitions/stream.sql` explains epochs.

use anyhow::Result;

use crate::postgres::Client;

/// Gives every channel a new epoch.
pub(crate) async fn rotate(client: &Client) -> Result<()> {
    client.batch("SELECT @schema@.rotate_epoch()").await
}
