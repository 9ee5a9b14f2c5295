//! The `jetstream` sink. [`Flight`] sends its batches.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_nats::Request;
use async_trait::async_trait;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::Settings;
use super::connection::{Connection, Server};
use super::flight::{ACK_TIMEOUT, Flight, REPLY_QUEUE};
use super::wire::{self, Outgoing};
use crate::{Failure, InvalidSetting, Message, Rejection, Report, Sink};

const STREAM_EXISTS: u32 = 10058;

/// Stores each message in the JetStream stream that listens on its subject.
pub struct JetStream {
    server: Server,
    name: String,
    create: Option<NewStream>,
    created: AtomicBool,
}

/// A stream to create if there is none of its name. An existing one is never changed.
#[derive(Clone, Debug, PartialEq, Eq)]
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
            server: Server::new(settings, REPLY_QUEUE)?,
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

    /// Lays out `message` with the id by which the stream knows a repeat.
    pub(super) fn encode(
        &self,
        message: &Message,
        max_payload: usize,
    ) -> Result<Outgoing, Rejection> {
        let Message { id, shard, seq, generation, .. } = message;
        let id = format!("{id}.{shard}.{seq}.{generation}.{}", self.name);
        wire::encode(&self.server.settings, message, Some(&id), max_payload)
    }

    /// Why nothing acknowledged a message. A subject without a stream and a stream without a leader
    /// look alike, and the latter is an error.
    pub(super) async fn explain_silence(
        &self,
        connection: &Connection,
        subject: &str,
    ) -> Result<Rejection, String> {
        match api(connection, "STREAM.NAMES", json!({ "subject": subject })).await? {
            Reply { error: Some(error), .. } => Err(error.description),
            Reply { total: Some(0), .. } => {
                self.created.store(false, Ordering::Relaxed);
                Ok(Rejection::transient(format!("no stream listens on {subject:?}")))
            }
            _ => Err("the stream did not acknowledge a message".into()),
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Reply {
    pub(super) error: Option<ApiError>,
    pub(super) stream: Option<IgnoredAny>,
    total: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct ApiError {
    #[serde(default)]
    pub(super) err_code: u32,
    #[serde(default)]
    pub(super) description: String,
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
        let work = async {
            self.ensure_stream(&connection).await?;
            Flight::new(self, &connection, messages, report).run().await
        };
        connection.unbroken(work).await.map_err(|cause| self.server.failure(cause))
    }

    async fn check(&self) -> Result<(), Failure> {
        let connection = self.server.connection().await?;
        let refusal = api(&connection, "STREAM.NAMES", json!({})).await.map(|reply| reply.error);
        match refusal {
            Ok(None) => Ok(()),
            Ok(Some(ApiError { description: cause, .. })) | Err(cause) => {
                Err(self.server.failure(cause))
            }
        }
    }
}
