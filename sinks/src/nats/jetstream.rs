//! The `jetstream` sink.
//!
//! Pipelined publishes fail one by one, and deduplication does not mend order. So each channel has
//! one message in flight, and many channels go at once.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_nats::{Request, RequestErrorKind};
use async_trait::async_trait;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::json;

use super::connection::{Connection, Server, denied};
use super::{Settings, wire};
use crate::{Failure, InvalidSetting, Message, Rejection, Report, Sink};

/// Channels in flight for one shard.
const CONCURRENT_CHANNELS: usize = 256;
const ACK_TIMEOUT: Duration = Duration::from_secs(5);
/// JetStream's codes for a message, or its headers, over the stream's limit.
const TOO_LARGE: [u32; 2] = [10054, 10097];
const STREAM_EXISTS: u32 = 10058;

/// Stores each message in the JetStream stream that listens on its subject.
pub struct JetStream {
    server: Server,
    name: String,
    create: Option<NewStream>,
    created: AtomicBool,
}

/// A stream to create if there is none of its name. An existing one is never changed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewStream {
    /// The stream's name.
    pub name: String,
    /// The subjects that it listens on.
    pub subjects: Vec<String>,
    /// How many servers hold a copy.
    pub replicas: u32,
    /// How long it keeps a message; for ever if absent.
    pub max_age: Option<Duration>,
    /// How long it recognises a repeat; the server's default if absent.
    pub duplicate_window: Option<Duration>,
}

impl NewStream {
    /// A stream with one copy and the server's defaults.
    pub fn new(name: String, subjects: Vec<String>) -> Self {
        Self { name, subjects, replicas: 1, max_age: None, duplicate_window: None }
    }
}

#[derive(Deserialize)]
struct Reply {
    error: Option<ApiError>,
    stream: Option<String>,
    total: Option<u64>,
}

#[derive(Deserialize)]
struct ApiError {
    #[serde(default)]
    err_code: u32,
    #[serde(default)]
    description: String,
}

/// Why a channel's run of messages ended early.
enum Halt {
    Rejected(Rejection),
    Unavailable(String),
}

impl JetStream {
    /// Checks the settings. `name` is the sink's, which keeps two sinks that share a stream from
    /// being taken for each other's repeats.
    pub fn new(
        name: &str,
        settings: Settings,
        create: Option<NewStream>,
    ) -> Result<Self, InvalidSetting> {
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        if create.as_ref().is_some_and(|stream| !is_name(&stream.name)) {
            let hint = "use letters, digits, - and _";
            return Err(InvalidSetting::new("create_stream", "not a stream's name", hint));
        }
        Ok(Self {
            server: Server::new(settings)?,
            name: name.into(),
            create,
            created: false.into(),
        })
    }

    async fn ensure_stream(&self, connection: &Connection) -> Result<(), String> {
        let Some(stream) = self.create.as_ref().filter(|_| !self.created.load(Ordering::Relaxed))
        else {
            return Ok(());
        };
        let nanos = |span: Option<Duration>| span.unwrap_or_default().as_nanos() as u64;
        let config = json!({
            "name": stream.name,
            "subjects": stream.subjects,
            "num_replicas": stream.replicas,
            "max_age": nanos(stream.max_age),
            "duplicate_window": nanos(stream.duplicate_window),
        });
        let reply = api(connection, &format!("STREAM.CREATE.{}", stream.name), config).await?;
        if let Some(error) = reply.error.filter(|error| error.err_code != STREAM_EXISTS) {
            return Err(format!("cannot create stream {}: {}", stream.name, error.description));
        }
        self.created.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Stores one channel's messages in turn. Returns those stored, and where and why it stopped.
    async fn run(
        &self,
        connection: &Connection,
        messages: &[Message],
        mut indexes: Vec<usize>,
        failed: &AtomicBool,
    ) -> (Vec<usize>, Option<(usize, Halt)>) {
        for (stored, index) in indexes.clone().into_iter().enumerate() {
            if failed.load(Ordering::Relaxed) {
                indexes.truncate(stored);
                break;
            }
            if let Err(halt) = self.store(connection, &messages[index]).await {
                indexes.truncate(stored);
                return (indexes, Some((index, halt)));
            }
        }
        (indexes, None)
    }

    async fn store(&self, connection: &Connection, message: &Message) -> Result<(), Halt> {
        let client = &connection.client;
        let Message { id, shard, seq, generation, .. } = message;
        let id = format!("{id}.{shard}.{seq}.{generation}.{}", self.name);
        let out = wire::encode(&self.server.settings, message, Some(&id), client.max_payload());
        let wire::Outgoing { subject, headers, body } = out.map_err(Halt::Rejected)?;
        let request = Request::new().headers(headers).payload(body).timeout(Some(ACK_TIMEOUT));
        let reply = tokio::select! {
          biased;
          () = connection.denial(&subject) => return Err(Halt::Rejected(denied(&subject))),
          reply = client.send_request(subject.clone(), request) => reply,
        };
        let reply = match reply {
            Ok(reply) => serde_json::from_slice::<Reply>(&reply.payload).ok(),
            Err(error)
                if matches!(
                    error.kind(),
                    RequestErrorKind::NoResponders | RequestErrorKind::TimedOut
                ) =>
            {
                None
            }
            Err(error) => return Err(Halt::Unavailable(error.to_string())),
        };
        match reply {
            Some(Reply { error: Some(error), .. }) if TOO_LARGE.contains(&error.err_code) => {
                Err(Halt::Rejected(Rejection::lasting(format!("too large: {}", error.description))))
            }
            Some(Reply { error: Some(error), .. }) => Err(Halt::Unavailable(error.description)),
            Some(Reply { stream: Some(_), .. }) => Ok(()),
            _ => Err(self.explain_silence(connection, &subject).await),
        }
    }

    /// A subject without a stream and a stream without a leader look alike.
    async fn explain_silence(&self, connection: &Connection, subject: &str) -> Halt {
        match api(connection, "STREAM.NAMES", json!({ "subject": subject })).await {
            Ok(Reply { error: Some(error), .. }) => Halt::Unavailable(error.description),
            Ok(Reply { total: Some(0), .. }) => {
                self.created.store(false, Ordering::Relaxed);
                Halt::Rejected(Rejection::passing(format!("no stream listens on {subject:?}")))
            }
            Ok(_) => Halt::Unavailable("the stream did not acknowledge a message".into()),
            Err(cause) => Halt::Unavailable(cause),
        }
    }
}

async fn api(
    connection: &Connection,
    call: &str,
    body: serde_json::Value,
) -> Result<Reply, String> {
    let request = Request::new().payload(body.to_string().into()).timeout(Some(ACK_TIMEOUT));
    let reply = connection.client.send_request(format!("$JS.API.{call}"), request).await;
    let reply = reply.map_err(|error| format!("JetStream does not answer: {error}"))?;
    serde_json::from_slice(&reply.payload).map_err(|_| "JetStream's answer is not JSON".into())
}

#[async_trait]
impl Sink for JetStream {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let connection = self.server.connection().await?;
        let mut channels = HashMap::<&str, Vec<usize>>::new();
        for (index, message) in messages.iter().enumerate() {
            channels.entry(&message.channel).or_default().push(index);
        }
        let channels: Vec<_> = channels.into_values().collect();
        let failed = AtomicBool::new(false);
        let work = async {
            self.ensure_stream(&connection).await?;
            let mut runs = futures_util::stream::iter(channels)
                .map(|indexes| self.run(&connection, messages, indexes, &failed))
                .buffer_unordered(CONCURRENT_CHANNELS);
            let mut result = Ok(());
            while let Some((stored, halt)) = runs.next().await {
                stored.into_iter().for_each(|index| report.acknowledge(index));
                match halt {
                    Some((index, Halt::Rejected(rejection))) => report.reject(index, rejection),
                    Some((_, Halt::Unavailable(cause))) => {
                        failed.store(true, Ordering::Relaxed);
                        result = Err(cause);
                    }
                    None => {}
                }
            }
            result
        };
        connection.unbroken(work).await.map_err(|cause| self.server.failure(cause))
    }

    async fn check(&self) -> Result<(), Failure> {
        self.send(&[], &mut Report::new(0)).await
    }
}
