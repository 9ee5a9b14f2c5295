//! Configuring the relay and connecting it to PostgreSQL.

mod config;
mod connecting;
