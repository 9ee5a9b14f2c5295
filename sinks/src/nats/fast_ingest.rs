//! Sending a *run*, which is many messages of one channel, without waiting for each to be acknowledged.
//!
//! Streams with `allow_batched` (nats-server 2.14) take numbered messages, and in the mode `fail` store none after
//! one that is refused or missing. So a stream always has a prefix of a run. The numbers go in the reply subject.
//!
//! The stream's count of what it took is not proof. It includes the messages that it skipped as duplicates, and a
//! replicated stream skips those while the original is still being replicated:
//!
//! | time | what happens |
//! |---|---|
//! | 0 ms | The stream's leader is cut off from the other replicas. It takes offsets 1 to 100, and cannot store them. |
//! | 700 ms | We send them again. It skips them all, and answers with a count of 100. |
//! | 3 s | Another replica becomes the leader. It never had them. |
//!
//! So a run counts only once the stream has shown that it has the last message. A run that fails in any way reports no
//! error. Its messages are then published singly, and that finds the cause.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use async_nats::Subscriber;
use async_nats::header::NATS_EXPECTED_LAST_SEQUENCE;
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::ack::{Ack, Place};
use super::connection::{Connection, text};
use super::encoding::Outgoing;
use super::link::Ticket;
use super::pending_acks::{IGNORED_AFTER, PROBE_AFTER};
use super::streams;

/// A run takes two round trips, so a shorter one would gain little.
pub(super) const MIN_MESSAGES: usize = 4;
/// Each message can get a reply, and they must all fit in the subscription.
pub(super) const MAX_MESSAGES: usize = 1000;
/// On a slow link, the shard's other channels wait while a run is sent.
pub(super) const MAX_BYTES: usize = 256 << 10;
/// Room for the header that [`Run::ask_for_duplicate`] adds.
pub(super) const SPARE_BYTES: usize = 64;
/// The stream is asked to report its progress this often.
const MESSAGES_PER_ACK: usize = 16;
const BYTES_PER_ACK: usize = 16 << 10;
/// How long a stream's setting is relied on, and how long to wait for it.
const SETTING_TTL: Duration = Duration::from_secs(10);
const SETTING_TIMEOUT: Duration = Duration::from_secs(1);

/// What a message does to its run, as its reply subject says.
const START: u8 = 0;
const APPEND: u8 = 1;
const END: u8 = 2;

/// Whether each stream allows fast ingest, and when that was asked.
#[derive(Default)]
pub(super) struct Allowed(tokio::sync::Mutex<HashMap<String, (Instant, bool)>>);

/// Trying a run instead would not do. An older server would take its messages as ordinary ones, and store those
/// that follow a refusal.
pub(super) async fn is_allowed(connection: &Connection, stream: &str) -> bool {
    let mut known = connection.fast_ingest.0.lock().await;
    known.retain(|_, (since, _)| since.elapsed() < SETTING_TTL);
    if let Some((_, is_allowed)) = known.get(stream) {
        return *is_allowed;
    }
    let answer = timeout(SETTING_TIMEOUT, streams::allows_fast_ingest(connection, stream)).await;
    let is_allowed = answer == Ok(Ok(true));
    known.insert(stream.into(), (Instant::now(), is_allowed));
    is_allowed
}

/// The prefix of a run that a stream has stored.
pub(super) struct Stored {
    pub(super) count: usize,
    /// Where the last of those messages is, and whether it may have been there before this run.
    pub(super) place: Place,
    pub(super) is_duplicate: bool,
}

/// The fields of all the replies that a run can get.
#[derive(Deserialize)]
struct Reply {
    /// `ack`, `gap` or `err`. The last reply has none, and neither has an error that ordinary messages can get too.
    #[serde(rename = "type")]
    kind: Option<String>,
    /// With a `kind`, a message's number in the run. Otherwise a place in the stream.
    #[serde(default)]
    seq: usize,
    count: Option<usize>,
    stream: Option<String>,
    error: Option<IgnoredAny>,
}

struct Run<'a> {
    connection: &'a Connection,
    messages: &'a [(Outgoing, String)],
    inbox: String,
    replies: Subscriber,
    tickets: Vec<Ticket>,
}

/// Publishes `messages`, each with its `Nats-Msg-Id`. They must all have one subject, on which a stream listens
/// that [allows](is_allowed) this.
pub(super) async fn publish(
    connection: &Connection,
    messages: &[(Outgoing, String)],
) -> Result<Option<Stored>, String> {
    let inbox = connection.client.new_inbox();
    let replies = connection.client.subscribe(format!("{inbox}.>")).await.map_err(text)?;
    let mut run = Run { connection, messages, inbox, replies, tickets: Vec::new() };
    run.send().await?;
    let (count, place) = run.outcome().await?;
    let Some((_, id)) = count.checked_sub(1).and_then(|last| messages.get(last)) else {
        return Ok(None);
    };
    if let Some(place) = place
        && streams::has(connection, &place.stream, place.seq, id).await == Ok(true)
    {
        return Ok(Some(Stored { count, place, is_duplicate: false }));
    }
    let place = run.ask_for_duplicate(count - 1).await?;
    Ok(place.map(|place| Stored { count, place, is_duplicate: true }))
}

impl Run<'_> {
    /// The start of the reply subjects of a new run.
    fn new_prefix(&self, messages_per_ack: usize) -> String {
        format!("{}.{}.{messages_per_ack}.fail", self.inbox, Uuid::new_v4().simple())
    }

    async fn send(&mut self) -> Result<(), String> {
        let largest = self.messages.iter().map(|(outgoing, _)| outgoing.size).max().unwrap_or(1);
        let per_ack = (BYTES_PER_ACK / largest).clamp(1, MESSAGES_PER_ACK);
        let prefix = self.new_prefix(per_ack);
        for (number, (outgoing, _)) in (1..).zip(self.messages) {
            let operation = match number {
                _ if number == self.messages.len() => END,
                1 => START,
                _ => APPEND,
            };
            self.send_one(outgoing.clone(), format!("{prefix}.{number}.{operation}.$FI")).await?;
        }
        Ok(())
    }

    async fn send_one(&mut self, outgoing: Outgoing, reply: String) -> Result<(), String> {
        let (Outgoing { subject, headers, body, size }, client) =
            (outgoing, &self.connection.client);
        self.tickets.push(self.connection.link.ticket(size));
        client.publish_with_reply_and_headers(subject, reply, headers, body).await.map_err(text)
    }

    /// How many messages the stream may have, and where it says that it stored the last new one.
    async fn outcome(&mut self) -> Result<(usize, Option<Place>), String> {
        let mut acknowledged = 0;
        while let Some(message) = self.next_reply().await? {
            let number = message.subject.rsplit('.').nth(2).and_then(|it| it.parse::<usize>().ok());
            let reply = serde_json::from_slice::<Reply>(&message.payload).ok();
            // Any subscriber to the subject may reply.
            let Some((number, reply)) = number.zip(reply) else { continue };
            let index = number.saturating_sub(1);
            self.tickets.get(index).inspect(|ticket| self.connection.link.record_ack(ticket));
            match (reply.kind.as_deref(), reply.stream.is_some()) {
                (Some("ack"), _) => acknowledged = reply.seq,
                (None, true) if reply.error.is_some() => return Ok((index, None)),
                (None, true) => {
                    let place = match Ack::parse(&message.payload) {
                        Some(Ack::Stored(place)) => Some(place),
                        _ => None,
                    };
                    return Ok((reply.count.unwrap_or(acknowledged), place));
                }
                _ => {}
            }
        }
        Ok((acknowledged, None))
    }

    /// Sends the message at `index` again, with a condition that keeps it from being stored. A stream that has it
    /// answers with its place, because in a run it looks for duplicates first. So this is a run of one.
    async fn ask_for_duplicate(&mut self, index: usize) -> Result<Option<Place>, String> {
        let mut outgoing = self.messages[index].0.clone();
        let reply = format!("{}.1.{END}.$FI", self.new_prefix(1));
        outgoing.headers.insert(NATS_EXPECTED_LAST_SEQUENCE, i64::MAX.to_string());
        self.send_one(outgoing, reply.clone()).await?;
        while let Some(message) = self.next_reply().await? {
            match Ack::parse(&message.payload).filter(|_| *message.subject == *reply) {
                Some(Ack::Duplicate(place)) => return Ok(Some(place)),
                Some(_) => break,
                None => {}
            }
        }
        Ok(None)
    }

    /// Returns `None` once the server has had all that was sent for a while, and nothing has come of it.
    async fn next_reply(&mut self) -> Result<Option<async_nats::Message>, String> {
        let Self { connection, messages, tickets, replies, .. } = self;
        let (link, last) = (&connection.link, tickets.last().map_or(0, |ticket| ticket.number));
        let ignored = async {
            sleep(PROBE_AFTER).await;
            // The server reads a connection in order, so this is answered after our messages have arrived.
            if !link.has_arrived(last) {
                let _ = streams::listening_on(connection, &messages[0].0.subject).await;
            }
            loop {
                let before = link.latest_ack();
                sleep(IGNORED_AFTER).await;
                // Unless a slow stream is still working through what other shards sent earlier.
                if link.latest_ack() == before || link.latest_ack() > last {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            reply = replies.next() => Ok(Some(reply.ok_or("the connection was lost")?)),
            () = ignored => Ok(None),
        }
    }
}
