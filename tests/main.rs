//! The one integration binary. `scripts/test` starts the servers that it needs.

mod support;

mod capture;
mod capture_logical;
mod centrifugo;
mod channels;
mod commands;
mod config;
mod connecting;
mod console;
mod dead_letters;
mod end_to_end;
mod failover;
mod feed;
mod http;
mod kafka_deployments;
mod leadership;
mod limits;
mod maintenance;
mod migrate;
mod models;
mod monitoring;
mod nats_deployments;
mod outbox;
mod publish;
mod redis_deployments;
mod replay;
mod reshard;
mod sinks;
mod staging;
mod stores;
mod stores_agree;
mod subscribers;
mod timers;
mod wal;
