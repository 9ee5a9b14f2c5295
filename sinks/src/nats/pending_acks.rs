//! Publishing one batch to JetStream and waiting for the acknowledgements.
//!
//! JetStream accepts or refuses each publish separately. If offsets 1 and 2 were in flight together
//! and only 1 failed, its retry would be stored after 2, and deduplication would not fix that. So
//! each channel has at most one message in flight, and many channels are sent at once.
//!
//! All acknowledgements arrive on one subscription. Each reply subject ends with its message's
//! index.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};

use async_nats::Subject;
use futures_util::{FutureExt, StreamExt};
use serde_json::json;
use tokio::time::Instant;

use super::api::{self, ACK_TIMEOUT, Reply};
use super::connection::{Connection, denied, text};
use super::encoding::{self, Outgoing};
use super::settings::Settings;
use crate::{Message, Rejection, Report};

const CONCURRENT_CHANNELS: usize = 256;
/// The capacity of the reply subscription. It has room to spare, because other subscribers to a
/// subject may reply too.
pub(super) const REPLY_QUEUE: usize = 8 * CONCURRENT_CHANNELS;
/// JetStream's error codes for a message, or its headers, being larger than the stream allows.
const TOO_LARGE: [u32; 2] = [10054, 10097];

/// The parts of the sink that sending a batch needs.
pub(super) struct SinkState<'a> {
    pub(super) settings: &'a Settings,
    pub(super) name: &'a str,
    /// Cleared when a subject turns out to have no stream, so that the sink creates its stream again.
    pub(super) stream_created: &'a AtomicBool,
}

impl SinkState<'_> {
    /// Encodes `message` with the `Nats-Msg-Id` by which the stream recognises a duplicate.
    fn encode(&self, message: &Message, max_payload: usize) -> Result<Outgoing, Rejection> {
        let Message { id, shard, seq, generation, .. } = message;
        let id = format!("{id}.{shard}.{seq}.{generation}.{}", self.name);
        encoding::encode(self.settings, message, Some(&id), max_payload)
    }

    /// Asks the server why a message on `subject` got no acknowledgement.
    ///
    /// To a publisher, a subject with no stream looks the same as a stream with no leader. The first
    /// is a reason to reject the message. The second is an outage, and is returned as the error.
    async fn explain_missing_ack(
        &self,
        connection: &Connection,
        subject: &str,
    ) -> Result<Rejection, String> {
        match api::request(connection, "STREAM.NAMES", json!({ "subject": subject })).await? {
            Reply { error: Some(error), .. } => Err(error.description),
            Reply { total: Some(0), .. } => {
                self.stream_created.store(false, Ordering::Relaxed);
                Ok(Rejection::transient(format!("no stream listens on {subject:?}")))
            }
            _ => Err("the stream did not acknowledge a message".into()),
        }
    }
}

/// The progress of one batch. Messages are identified by their index in it.
pub(super) struct PendingAcks<'a> {
    sink: SinkState<'a>,
    connection: &'a Connection,
    messages: &'a [Message],
    report: &'a mut Report,
    /// For each message, the next message on the same channel.
    successors: Vec<Option<usize>>,
    /// Messages that can be published now, because all earlier ones on their channel are
    /// acknowledged.
    ready: VecDeque<usize>,
    in_flight: BTreeMap<usize, Subject>,
    /// The first failure that is not a single message's fault. Once set, nothing more is published.
    failure: Option<String>,
}

impl<'a> PendingAcks<'a> {
    pub(super) fn new(
        sink: SinkState<'a>,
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
        let in_flight = BTreeMap::new();
        Self { sink, connection, messages, report, successors, ready, in_flight, failure: None }
    }

    pub(super) async fn run(mut self) -> Result<(), String> {
        let inbox = self.connection.client.new_inbox();
        let mut replies =
            self.connection.client.subscribe(format!("{inbox}.*")).await.map_err(text)?;
        let mut events = self.connection.events.subscribe();
        let denials_before = events.borrow().denials;
        let mut last_reply = Instant::now();
        loop {
            self.publish_ready(&inbox).await?;
            if self.in_flight.is_empty() {
                return self.failure.map_or(Ok(()), Err);
            }
            tokio::select! {
                biased;
                reply = replies.next() => {
                    self.handle_reply(&reply.ok_or("the connection was lost")?).await;
                    while let Some(reply) = replies.next().now_or_never().flatten() {
                        self.handle_reply(&reply).await;
                    }
                    last_reply = Instant::now();
                }
                Ok(()) = events.changed() => {
                    let refused = &events.borrow().denied;
                    self.in_flight.retain(|index, subject| {
                        let is_denied = refused.get(subject.as_str()).is_some_and(|at| *at > denials_before);
                        if is_denied {
                            self.report.reject(*index, denied(subject));
                        }
                        !is_denied
                    });
                }
                () = tokio::time::sleep_until(last_reply + ACK_TIMEOUT) => {
                    for (index, subject) in std::mem::take(&mut self.in_flight) {
                        self.handle_missing_ack(index, &subject).await;
                    }
                    last_reply = Instant::now();
                }
            }
        }
    }

    async fn publish_ready(&mut self, inbox: &str) -> Result<(), String> {
        let client = &self.connection.client;
        while self.failure.is_none()
            && self.in_flight.len() < CONCURRENT_CHANNELS
            && let Some(index) = self.ready.pop_front()
        {
            match self.sink.encode(&self.messages[index], client.max_payload()) {
                Ok(Outgoing { subject, headers, body }) => {
                    self.in_flight.insert(index, subject.clone());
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

    async fn handle_reply(&mut self, reply: &async_nats::Message) {
        let index = reply.subject.rsplit('.').next().and_then(|index| index.parse().ok());
        let Some((index, subject)) = index.and_then(|index| self.in_flight.remove_entry(&index))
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
            Ok(Reply { error: Some(error), .. }) => self.failure = Some(error.description),
            Ok(Reply { stream: Some(_), .. }) => {
                self.report.acknowledge(index);
                // Put it at the front: the channel with the most messages decides how long the
                // batch takes.
                self.successors[index].inspect(|next| self.ready.push_front(*next));
            }
            _ => self.handle_missing_ack(index, &subject).await,
        }
    }

    async fn handle_missing_ack(&mut self, index: usize, subject: &str) {
        if self.failure.is_none() {
            match self.sink.explain_missing_ack(self.connection, subject).await {
                Ok(rejection) => self.report.reject(index, rejection),
                Err(cause) => self.failure = Some(cause),
            }
        }
    }
}
