//! Publish to a pgcourier outbox in PostgreSQL, and read its keyed state and history.
//!
//! [`Store`] has a method for each of pgcourier's SQL functions. There are three stores:
//!
//! - [`PgStore::on`] runs the calls on your own tokio-postgres client or transaction.
//! - `PgStore::connect` opens its own connections, and can also [`Subscribe`] to a channel. It needs
//!   the Cargo feature `connect`, which brings in OpenSSL.
//! - [`MemoryStore`] needs no database, and is meant for unit tests.
//!
//! ```
//! use pgcourier_client::{Error, PgStore, Publish, Store};
//! use serde_json::json;
//!
//! async fn ship(client: &mut tokio_postgres::Client, order: i64) -> Result<(), Error> {
//!     let transaction = client.transaction().await?;
//!     transaction.execute("UPDATE orders SET shipped = true WHERE id = $1", &[&order]).await?;
//!     let message = Publish::new(format!("orders:{order}"), json!({"id": order})).kind("OrderShipped");
//!     PgStore::on(&transaction).publish(message).await?;
//!     Ok(transaction.commit().await?)
//! }
//! ```
//!
//! The relay that delivers the messages is the crate `pgcourier`, which re-exports this API as
//! `pgcourier::channels`.

#![forbid(unsafe_code)]

#[cfg(feature = "connect")]
mod connect;
mod error;
mod executor;
mod follow;
mod json;
mod memory;
mod payload;
mod pg_store;
mod reply;
mod request;
mod retry;
mod rows;
mod schema;
mod store;
mod subscription;
mod wakeups;

#[cfg(feature = "connect")]
pub use connect::connections::Connections;
pub use error::Error;
pub use executor::Executor;
pub use json::Json;
pub use memory::MemoryStore;
pub use payload::{Data, Headers};
pub use pg_store::PgStore;
pub use reply::{Entry, Message, Outcome, Page, Position, Suppressed, Top};
pub use request::{History, KeyMode, Order, Publish, Put, Remove, Schedule, State};
pub use schema::Schema;
pub use store::{Store, Subscribe};

/// What the `pgcourier` crate shares with this one. It is not part of the API, and may change in
/// any release.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "connect")]
    pub use crate::connect::{
        connections::DatabaseConfig,
        dial::{Stream, dial},
        error::{Fatal, explain},
        login::{Connection, Role},
        target::{Host, Target},
    };
    pub use crate::executor::{Access, Params};
    pub use crate::follow::{Follower, HistoryReader};
    pub use crate::retry::{Alarm, Retry};
    pub use crate::wakeups::Wakeups;
}
