//! The one integration binary. `scripts/test` starts the servers that it needs.

mod support;

mod capture;
mod database;
mod debezium;
mod delivery;
mod library;
mod manual;
mod operations;
mod schema;
mod setup;
mod sinks;
mod sql;
mod upgrade;
