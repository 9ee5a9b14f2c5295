//! Publishing, keyed state, history and timers, from Rust.
//!
//! This module re-exports the crate `pgcourier-client`. An application that does not embed the relay
//! can depend on that crate instead, and compile far less.
//!
//! [`Store`] has a method for each SQL function. There are three stores:
//!
//! - [`PgStore::on`] runs the calls on your own tokio-postgres client or transaction.
//! - [`PgStore::connect`] and [`PgStore::configured`] open their own connections, and can also
//!   [`Subscribe`] to a channel. The second can read from replicas.
//! - [`MemoryStore`] needs no database, and is meant for unit tests.
//!
//! ```
//! use futures_util::StreamExt;
//! use pgcourier::channels::{MemoryStore, Position, Put, Store, Subscribe};
//! use serde_json::json;
//!
//! # #[tokio::main] async fn main() -> Result<(), pgcourier::channels::Error> {
//! let store = MemoryStore::new();
//! store.put(Put::new("scores", "ann", json!({"points": 3})).score(3)).await?;
//!
//! let mut changes = store.subscribe("scores", Position::default());
//! assert_eq!(changes.next().await.unwrap()?.key.as_deref(), Some("ann"));
//! # Ok(()) }
//! ```

use pgcourier_client::internal::DatabaseConfig;
pub use pgcourier_client::{
    Connections, Data, Entry, Error, Executor, Headers, History, Json, KeyMode, MemoryStore,
    Message, Order, Outcome, Page, PgStore, Position, Publish, Put, Remove, Schedule, State, Store,
    Subscribe, Suppressed, Top,
};

use crate::config::{Config, ConfigError};

/// The former name of [`Message`].
#[deprecated(note = "renamed to `Message`")]
pub type Publication = Message;

/// Connections to the primary and the replicas in `[database]`. Each is opened when first used.
pub(crate) fn connections(Config { database, .. }: &Config) -> Result<Connections, ConfigError> {
    Ok(Connections::new(database.target()?, &database.replica_targets()?, &database.schema))
}

impl DatabaseConfig for Config {
    fn connections(&self) -> Result<Connections, Error> {
        connections(self).map_err(|error| Error::Invalid(error.to_string()))
    }
}

/// Compiles and runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct Manual;
