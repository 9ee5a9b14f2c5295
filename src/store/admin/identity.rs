//! Saying whether this database is a copy. `migrations/definitions/identity.sql` explains identity.

use anyhow::{Context, Result};

use crate::postgres::Client;
use crate::store::status::Identity;

pub(crate) async fn load(client: &Client) -> Result<Identity> {
    let row = client.text_row("SELECT @schema@.identity_status()").await?;
    serde_json::from_str(&row[0]).context("cannot read the installation's identity")
}

/// Makes this database the home of the id that it has.
pub(crate) async fn keep(client: &Client) -> Result<()> {
    client.batch("SELECT @schema@.keep_identity()").await
}

/// Gives this database a new id.
pub(crate) async fn renew(client: &Client) -> Result<()> {
    client.batch("SELECT @schema@.new_identity()").await
}
