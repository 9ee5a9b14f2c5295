//! The `nats` and `jetstream` sinks.

mod api;
mod connection;
mod core;
mod encoding;
mod events;
mod jetstream;
mod pending_acks;
mod settings;

pub use self::core::Core;
pub use jetstream::{JetStream, NewStream};
pub use settings::Settings;
