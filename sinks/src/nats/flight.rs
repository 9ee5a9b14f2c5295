//! One batch on its way into JetStream.
//!
//! Pipelined publishes fail one by one, and deduplication does not mend order. So each channel has
//! one message in flight, and many channels go at once. The replies come on one subscription, each
//! addressed to its message's index.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use async_nats::Subject;
use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::connection::{Connection, denied, text};
use super::jetstream::{JetStream, Reply};
use super::wire::Outgoing;
use crate::{Message, Rejection, Report};

const CONCURRENT_CHANNELS: usize = 256;
/// With room for other subscribers that answer too.
pub(super) const REPLY_QUEUE: usize = 8 * CONCURRENT_CHANNELS;
pub(super) const ACK_TIMEOUT: Duration = Duration::from_secs(5);
/// JetStream's codes for a message, or its headers, over the stream's limit.
const TOO_LARGE: [u32; 2] = [10054, 10097];

pub(super) struct Flight<'a> {
    sink: &'a JetStream,
    connection: &'a Connection,
    messages: &'a [Message],
    report: &'a mut Report,
    /// For each message, the next of its channel.
    successors: Vec<Option<usize>>,
    /// Those whose channel has nothing before them.
    ready: VecDeque<usize>,
    flying: BTreeMap<usize, Subject>,
    /// Once there is any, nothing more is sent.
    trouble: Option<String>,
}

impl<'a> Flight<'a> {
    pub(super) fn new(
        sink: &'a JetStream,
        connection: &'a Connection,
        messages: &'a [Message],
        report: &'a mut Report,
    ) -> Self {
        let mut successors = vec![None; messages.len()];
        let mut ready = VecDeque::new();
        let mut latest = HashMap::with_capacity(messages.len());
        for (index, message) in messages.iter().enumerate() {
            match latest.insert(&message.channel, index) {
                Some(before) => successors[before] = Some(index),
                None => ready.push_back(index),
            }
        }
        let flying = BTreeMap::new();
        Self { sink, connection, messages, report, successors, ready, flying, trouble: None }
    }

    pub(super) async fn run(mut self) -> Result<(), String> {
        let inbox = self.connection.client.new_inbox();
        let mut replies =
            self.connection.client.subscribe(format!("{inbox}.*")).await.map_err(text)?;
        let mut events = self.connection.events.subscribe();
        let denials_before = events.borrow().denials;
        let mut heard = Instant::now();
        loop {
            self.launch(&inbox).await?;
            if self.flying.is_empty() {
                return self.trouble.map_or(Ok(()), Err);
            }
            tokio::select! {
                biased;
                reply = replies.next() => {
                    self.land(&reply.ok_or("the connection was lost")?).await;
                    while let Some(reply) = replies.next().now_or_never().flatten() {
                        self.land(&reply).await;
                    }
                    heard = Instant::now();
                }
                Ok(()) = events.changed() => {
                    let refused = &events.borrow().denied;
                    self.flying.retain(|index, subject| {
                        let is_denied = refused.get(subject.as_str()).is_some_and(|at| *at > denials_before);
                        if is_denied {
                            self.report.reject(*index, denied(subject));
                        }
                        !is_denied
                    });
                }
                () = tokio::time::sleep_until(heard + ACK_TIMEOUT) => {
                    for (index, subject) in std::mem::take(&mut self.flying) {
                        self.judge_silence(index, &subject).await;
                    }
                    heard = Instant::now();
                }
            }
        }
    }

    async fn launch(&mut self, inbox: &str) -> Result<(), String> {
        let client = &self.connection.client;
        while self.trouble.is_none()
            && self.flying.len() < CONCURRENT_CHANNELS
            && let Some(index) = self.ready.pop_front()
        {
            match self.sink.encode(&self.messages[index], client.max_payload()) {
                Ok(Outgoing { subject, headers, body }) => {
                    self.flying.insert(index, subject.clone());
                    let reply = format!("{inbox}.{index}");
                    client
                        .publish_with_reply_and_headers(subject, reply, headers, body)
                        .await
                        .map_err(text)?;
                }
                Err(rejection) => self.report.reject(index, rejection),
            }
        }
        Ok(())
    }

    async fn land(&mut self, reply: &async_nats::Message) {
        let index = reply.subject.rsplit('.').next().and_then(|index| index.parse().ok());
        let Some((index, subject)) = index.and_then(|index| self.flying.remove_entry(&index))
        else {
            return;
        };
        match serde_json::from_slice(&reply.payload) {
            Ok(Reply { error: Some(error), .. }) if TOO_LARGE.contains(&error.err_code) => {
                self.report.reject(
                    index,
                    Rejection::permanent(format!("too large: {}", error.description)),
                );
            }
            Ok(Reply { error: Some(error), .. }) => self.trouble = Some(error.description),
            Ok(Reply { stream: Some(_), .. }) => {
                self.report.acknowledge(index);
                // First in line, since a long channel is what a batch waits for.
                self.successors[index].inspect(|next| self.ready.push_front(*next));
            }
            _ => self.judge_silence(index, &subject).await,
        }
    }

    async fn judge_silence(&mut self, index: usize, subject: &str) {
        if self.trouble.is_none() {
            match self.sink.explain_silence(self.connection, subject).await {
                Ok(rejection) => self.report.reject(index, rejection),
                Err(cause) => self.trouble = Some(cause),
            }
        }
    }
}
