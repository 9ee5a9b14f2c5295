//! Where pgcourier's messages go. This crate knows brokers and nothing of PostgreSQL.
//!
//! - [`Message`] is one publication.
//! - [`Sink`] delivers at least once; [`OnceSink`] stores the relay's cursor with the messages.
//!   Their documentation is the delivery contract.
//! - [`Template`] names a destination and [`Format`] lays a message out on the wire.
//! - [`stdout`], `redis`, `nats` and `kafka` are the sinks that ship, each broker behind a Cargo
//!   feature of its name.

mod format;
#[cfg(any(feature = "kafka", feature = "nats", feature = "redis"))]
mod headers;
mod message;
mod once;
#[cfg(any(feature = "kafka", feature = "nats", feature = "redis"))]
mod shared_connection;
mod sink;
mod template;
#[cfg(any(feature = "nats", feature = "redis"))]
mod tls;

#[cfg(feature = "kafka")]
pub mod kafka;
#[cfg(feature = "nats")]
pub mod nats;
#[cfg(feature = "redis")]
pub mod redis;
pub mod stdout;

pub use async_trait::async_trait;
pub use format::Format;
pub use message::{Encoded, Message, Payload};
pub use once::{CheckpointKey, Claim, Commit, OnceSink, Stage, Stored};
pub use sink::{Failure, InFlightWindow, InvalidSetting, Outcome, Rejection, Report, Sink};
pub use template::{Template, TemplateError};
#[cfg(any(feature = "nats", feature = "redis"))]
pub use tls::TlsFiles;

/// The earlier name of [`CheckpointKey`].
#[deprecated = "renamed to `CheckpointKey`"]
pub type Lane = CheckpointKey;

/// The earlier name of [`InFlightWindow`].
#[deprecated = "renamed to `InFlightWindow`"]
pub type Wave<'a> = InFlightWindow<'a>;
