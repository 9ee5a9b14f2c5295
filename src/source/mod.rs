//! The table that a relay reads: our own stream, or one of Centrifugo's.
//!
//! Everything in which they differ is behind the [`Source`] trait.

mod centrifugo;
mod interface;
mod stream;

use std::sync::Arc;

use anyhow::Result;
pub(crate) use interface::{Notifications, Source};

use crate::config;
use crate::postgres::Client;

/// The source that `[source]` names.
pub(crate) async fn open(client: &Client, config: &config::Source) -> Result<Arc<dyn Source>> {
    Ok(match config.centrifugo_table() {
        Some(table) => Arc::new(centrifugo::Centrifugo::find(client, table).await?),
        None => Arc::new(stream::Stream),
    })
}
