//! The `redis-pubsub` and `redis-streams` sinks, for Redis 7.0 and later and for Valkey.

mod connection;
mod pubsub;
mod settings;
mod streams;

pub use pubsub::PubSub;
pub use settings::{Settings, Topology};
pub use streams::{Streams, Trim};
