//! A command's connection to the database.

use anyhow::Result;

use crate::config::Config;
use crate::config::file::Needs;
use crate::loader::Loader;
use crate::postgres::{Client, Connector};

/// Connects to the primary. Commands use only unnamed statements, so they work through a pooler.
pub(super) async fn primary(config: &Config) -> Result<Client> {
    Ok(Connector::find_primary(&config.database.target()?, &config.database.schema).await?.1)
}

/// Connects to the primary, and checks that the schema is installed and has a usable version.
pub(super) async fn connect(loader: Loader) -> Result<Client> {
    let client = primary(&loader.load_only(Needs::Primary)?).await?;
    crate::postgres::migrate::check(&client).await?;
    Ok(client)
}
