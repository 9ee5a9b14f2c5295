//! The one integration binary. `scripts/test` starts the servers that it needs.

mod support;

mod channels;
mod config;
mod connecting;
mod dead_letters;
mod end_to_end;
mod failover;
mod feed;
mod kafka_deployments;
mod leadership;
mod maintenance;
mod migrate;
mod nats_deployments;
mod publish;
mod redis_deployments;
mod sinks;
mod stores;
mod subscribers;
mod timers;
mod wal;
