//! `format = "debezium"`: encoding messages as Debezium's PostgreSQL connector and its outbox router do.
//!
//! As in Kafka Connect, a record is first built as data with a [`schema`], and a converter then turns
//! that into bytes:
//!
//! ```text
//!            ┌─ change ─► table ─► column (decimal, time) ─┐              ┌─ json
//! message ───┤              ▲                              ├─► converter ─┼─ text
//!            │           catalog                           │              └─ avro ◄─► registry
//!            └─ anything else ─► outbox ───────────────────┘
//! ```
//!
//! [`encoder`] runs this as the last step before the sink. Only [`catalog`] and [`registry`] do I/O. If
//! either cannot be reached, that is an outage of the sink. A message that cannot be encoded, or whose
//! schema the registry refuses, becomes a dead letter.
//!
//! Where Debezium's result is odd, ours is the same, because consumers may rely on it.
//! `tests/debezium/differential.rs` compares the two, and `docs/debezium.md` lists the differences.

mod avro;
mod catalog;
mod change;
mod column;
mod converter;
mod decimal;
mod default_value;
mod encoder;
mod envelope;
pub(crate) mod import;
mod json;
mod options;
mod outbox;
mod registry;
mod schema;
mod table;
mod text;
mod time;

pub(crate) use encoder::Encoder;
