//! Configuring the relay and connecting it to PostgreSQL.

mod config;
mod config_in_code;
mod connecting;
mod unused_secrets;
