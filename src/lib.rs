//! pgcourier delivers what an application published in its PostgreSQL transactions to Redis, NATS
//! and Kafka: nothing lost, each channel in order.
//!
//! Most people run the binary. A program can embed the relay with [`Loader`] and [`run`], and give
//! it a [`sinks::Sink`] of its own; `examples/file_sink.rs` does both. An application can
//! publish, read and subscribe with [`channels`].
//!
//! Each module imports only from those below it:
//!
//! | module | job |
//! |---|---|
//! | `cli` | the commands |
//! | `relay` | sessions with the database, and each shard's loop: read, deliver, checkpoint |
//! | `http` | probes, metrics, the API and the console |
//! | [`channels`] | the SQL functions as typed calls, and subscriptions |
//! | `delivery` | a batch to a sink: retries, dead letters, once-only sinks |
//! | `feed`, `leadership` | rows by polling or WAL; locks and terms |
//! | `maintenance`, `timers`, `capture` | retention; expiry and schedules; tables captured from the WAL |
//! | `store` | the queries on the stream, Centrifugo's tables, the dead letters and the status |
//! | `config` | the configuration file |
//! | `postgres` | connections, TLS, replication, migrations |
//! | `telemetry` | the export of spans |
//! | `beat`, `cursor`, `metrics`, `retry` | values, with no I/O |

#![forbid(unsafe_code)]

mod capture;
pub mod channels;
#[doc(hidden)]
pub mod cli;
mod config;
mod cursor;
mod delivery;
mod feed;
mod http;
mod leadership;
mod maintenance;
mod metrics;
mod postgres;
mod registry;
mod relay;
mod retry;
mod run;
mod source;
mod store;
mod tasks;
mod telemetry;
mod tick;
mod timers;

pub use config::{Config, ConfigError, Loader, Table};
pub use pgcourier_sinks as sinks;
pub use postgres::Schema;
pub use run::{RunError, run};
