//! The suite that every sink passes, and what is particular to each broker.

mod kafka;
mod kafka_transactions;
mod nats;
mod redis;
mod suite;
