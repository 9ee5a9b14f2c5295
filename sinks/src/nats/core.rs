//! The `nats` sink: core NATS, which stores nothing and acknowledges nothing.
//!
//! A message counts as delivered when a later one has made a round trip on the same connection and
//! the server refused nothing in between.

use std::sync::Arc;

use async_trait::async_trait;

use super::connection::{Connection, RESPONSE_TIMEOUT, Server, denied, text};
use super::encoding::{self, Outgoing};
use super::settings::Settings;
use crate::{Failure, InFlightWindow, InvalidSetting, Message, Report, Sink};

/// async-nats queues this many events and drops the rest.
const EVENT_QUEUE: usize = 128;

/// Publishes each message to a NATS subject.
pub struct Core(Arc<Server>);

impl Core {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        // See `open_echo`.
        Ok(Self(Arc::new(Server::new(settings, 1)?)))
    }
}

#[async_trait]
impl Sink for Core {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let connection = self.0.connection().await?;
        // The client's header map is a dozen allocations. Made on the client's thread, each is
        // written and freed while still in the cache, which saves more than this copy costs.
        let (server, used, batch) = (self.0.clone(), connection.clone(), messages.to_vec());
        let task = connection.spawn(async move {
            let mut report = Report::new(batch.len());
            let result = deliver(&server.settings, &used, &batch, &mut report).await;
            (report, result)
        });
        let result;
        (*report, result) = task.await.map_err(|error| self.0.failure(error))?;
        result.map_err(|cause| self.0.failure(cause))
    }

    async fn check(&self) -> Result<(), Failure> {
        self.send(&[], &mut Report::new(0)).await
    }
}

/// Publishes one window of `messages`, waits for its echo, and reports what the server refused.
async fn deliver(
    settings: &Settings,
    connection: &Connection,
    messages: &[Message],
    report: &mut Report,
) -> Result<(), String> {
    // One send at a time, so that each event belongs to it. A send that is dropped halfway
    // takes the subscription along, so its echo cannot pass for the next one's.
    let mut slot = connection.echo.lock().await;
    let mut sent = Vec::with_capacity(messages.len());
    let round_trip = async {
        let open = match slot.take() {
            Some(open) => open,
            None => open_echo(connection).await?,
        };
        let client = &connection.client;
        for (index, out) in encode_window(settings, messages, client.max_payload(), report) {
            sent.push(index);
            client.publish_with_headers(out.subject, out.headers, out.body).await.map_err(text)?;
        }
        echo(connection, &open.0).await?;
        *slot = Some(open);
        Ok(())
    };
    let timed = async {
        let result = tokio::time::timeout(RESPONSE_TIMEOUT, round_trip).await;
        result.unwrap_or_else(|_| Err("the server did not answer".into()))
    };
    let result = connection.unless_broken(timed).await;
    connection.events.send_modify(|events| {
        for index in sent {
            let subject =
                (!events.denied.is_empty()).then(|| encoding::subject(settings, &messages[index]));
            if let Some(Ok(subject)) = subject
                && events.denied.contains_key(&subject)
            {
                report.reject(index, denied(&subject));
            } else if result.is_ok() {
                report.acknowledge(index);
            }
        }
        events.denied.clear();
        events.denials = 0;
    });
    result
}

/// Lays out one window as it is asked for, with each message's index. A subject may be denied by
/// itself, so a channel's part of the window ends where its subject changes.
fn encode_window(
    settings: &Settings,
    messages: &[Message],
    max_payload: usize,
    report: &mut Report,
) -> impl Iterator<Item = (usize, Outgoing)> {
    let (mut window, varies) = (InFlightWindow::default(), settings.topic.varies_within_channel());
    messages.iter().enumerate().filter_map(move |(index, message)| {
        if !window.admits(message) {
            return None;
        }
        match encoding::encode(settings, message, None, max_payload) {
            Ok(out) => (!varies || window.stays_on(&out.subject, message)).then_some((index, out)),
            Err(rejection) => {
                report.reject(index, rejection);
                window.close(message);
                None
            }
        }
    })
}

/// Subscribes to an inbox and fills the subscription, which holds one message and is never read.
async fn open_echo(connection: &Connection) -> Result<(String, async_nats::Subscriber), String> {
    let inbox = connection.client.new_inbox();
    let subscription = connection.client.subscribe(inbox.clone()).await.map_err(text)?;
    connection.client.publish(inbox.clone(), "".into()).await.map_err(text)?;
    Ok((inbox, subscription))
}

/// Returns when the server has handled all that was sent, and its refusals are recorded.
///
/// Refusals reach us as events, on another task than replies do, so a reply could overtake them.
/// A message to a full subscription is an event too, and takes its turn behind them.
async fn echo(connection: &Connection, inbox: &str) -> Result<(), String> {
    let mut events = connection.events.subscribe();
    let before = events.borrow().overflows;
    connection.client.publish(inbox.to_owned(), "".into()).await.map_err(text)?;
    let ended = events.wait_for(|events| {
        events.overflows > before
            || events.denials >= EVENT_QUEUE
            || events.denied.contains_key(inbox)
    });
    let events = ended.await.map_err(text)?;
    if events.denied.contains_key(inbox) {
        Err("the user must be allowed to publish and subscribe to _INBOX.>".into())
    } else if events.denials >= EVENT_QUEUE {
        Err("more publishes were refused than the client can report".into())
    } else {
        Ok(())
    }
}
