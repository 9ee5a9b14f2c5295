//! The `kafka` sink, at least once or with transactions.

mod at_least_once;
mod cluster;
mod cursors;
mod producer;
mod reports;
mod routing;
mod settings;
mod topics;
mod transactional;

pub use at_least_once::Kafka;
pub use settings::Settings;
pub use transactional::TransactionalKafka;
