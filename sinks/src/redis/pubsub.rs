//! The `redis-pubsub` sink.
//!
//! In a plain pipeline Redis carries on after refusing a command, so a message could be published
//! although the one before it was not. Messages are therefore sent inside MULTI, where one refused
//! command discards them all. In a cluster a MULTI can touch only one hash slot, so each topic gets
//! its own MULTI and uses SPUBLISH.

use std::collections::HashMap;

use async_trait::async_trait;
use futures_util::future::join_all;
use redis::{Pipeline, RedisError};

use super::connection::{Connection, Server};
use super::settings::{Settings, Topology};
use crate::{Failure, InFlightWindow, InvalidSetting, Message, Rejection, Report, Sink};

/// Redis and Sentinel use channels with these prefixes for control messages, so an application's
/// messages must never be published there.
const CONTROL_CHANNELS: [&str; 4] = ["__sentinel__:", "__redis__:", "__keyspace@", "__keyevent@"];

/// Publishes each message to a Redis channel.
pub struct PubSub(Server);

/// One MULTI, and the indexes of the messages in it.
#[derive(Default)]
struct Transaction {
    commands: Pipeline,
    indexes: Vec<usize>,
}

impl PubSub {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        Server::new(settings).map(Self)
    }

    fn encode(
        &self,
        connection: &Connection,
        message: &Message,
        body: &mut Vec<u8>,
    ) -> Result<String, Rejection> {
        let topic = self.0.settings.topic.render(message)?;
        if CONTROL_CHANNELS.iter().any(|prefix| topic.starts_with(prefix)) {
            return Err(Rejection::permanent(format!("{topic:?} is one of Redis's own channels")));
        }
        body.clear();
        self.0.settings.format.write(message, body);
        connection.check_size(body)?;
        Ok(topic)
    }

    fn build_transactions(
        &self,
        connection: &Connection,
        messages: &[Message],
        report: &mut Report,
    ) -> Vec<Transaction> {
        let sharded = self.0.settings.topology == Topology::Cluster;
        let mut transactions = HashMap::<Option<String>, Transaction>::new();
        let (mut window, mut body) = (InFlightWindow::default(), Vec::new());
        for (index, message) in messages.iter().enumerate() {
            if !window.admits(message) {
                continue;
            }
            let topic = match self.encode(connection, message, &mut body) {
                Ok(topic) => topic,
                Err(rejection) => {
                    report.reject(index, rejection);
                    window.close(message);
                    continue;
                }
            };
            if sharded && !window.stays_on(&topic, message) {
                continue;
            }
            let transaction = transactions.entry(sharded.then(|| topic.clone())).or_default();
            let command = if sharded { "SPUBLISH" } else { "PUBLISH" };
            transaction.commands.atomic().cmd(command).arg(topic).arg(&body[..]);
            transaction.indexes.push(index);
        }
        transactions.into_values().collect()
    }
}

#[async_trait]
impl Sink for PubSub {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let connection = self.0.connection().await?;
        let transactions = self.build_transactions(&connection, messages, report);
        let replies = join_all(transactions.iter().map(|transaction| {
            let mut transport = connection.transport();
            async move { transaction.commands.exec_async(&mut transport).await }
        }));
        let mut result = Ok(());
        for (transaction, reply) in transactions.iter().zip(replies.await) {
            match reply {
                Ok(()) => transaction.indexes.iter().for_each(|index| report.acknowledge(*index)),
                Err(error) => {
                    let denied = denied_channels(&error);
                    if denied.is_empty() {
                        result = Err(self.0.discard_after(&connection, &error));
                    }
                    for index in denied.iter().filter_map(|at| transaction.indexes.get(*at)) {
                        let reason = "the Redis user may not publish to this channel";
                        report.reject(*index, Rejection::transient(reason));
                    }
                }
            }
        }
        result
    }

    async fn check(&self) -> Result<(), Failure> {
        self.0.connection().await.map(drop)
    }
}

/// The positions, within a MULTI, of the commands that an ACL refused because of their channel.
fn denied_channels(error: &RedisError) -> Vec<usize> {
    let errors = error.clone().into_server_errors().unwrap_or_default();
    let denied = errors.iter().filter(|(_, error)| {
        error.code() == "NOPERM" && error.details().is_some_and(|text| text.contains("to access"))
    });
    denied.map(|(at, _)| *at).collect()
}
