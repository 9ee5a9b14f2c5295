//! Talking to PostgreSQL: connection strings, sockets and TLS, SQL and replication connections,
//! and the schema's migrations.

mod client;
mod conninfo;
mod dial;
mod error;
pub(crate) mod migrate;
mod passfile;
pub(crate) mod pgoutput;
pub(crate) mod pool;
pub(crate) mod replication;
mod schema;
mod target;
mod tls;

pub(crate) use client::{Client, Connector, DETECT_DISCONNECT, Role};
pub(crate) use error::{Fatal, explain, is_busy, is_denied};
pub(crate) use pool::{Pool, QUERY_TIMEOUT, within};
pub(crate) use replication::{Replication, SILENCE, obstacle_to_replication};
pub use schema::Schema;
pub(crate) use target::Target;
