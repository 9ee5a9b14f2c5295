//! The `nats` sink, for core NATS, which neither stores nor acknowledges messages.
//!
//! After a batch, the sink publishes an *echo*: an empty message to its own inbox. The server
//! handles a connection's messages in order, so when the echo comes back it has handled the batch.
//! Every message that it did not deny by then counts as delivered.
//!
//! Nothing else comes back, so the echo is also the only sign of progress. One call therefore sends
//! no more than the link has recently carried in half a second.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::connection::{Connection, RESPONSE_TIMEOUT, Server, denied, text};
use super::encoding::{self, Outgoing};
use super::settings::Settings;
use crate::{Failure, InFlightWindow, InvalidSetting, Message, Report, Sink};

/// async-nats queues this many events and drops the rest.
const EVENT_QUEUE: usize = 128;
/// How long a call should take at most.
const CALL_TIME: Duration = Duration::from_millis(500);
/// A call may always send this many bytes, and at least one message.
const MIN_WINDOW: usize = 64 << 10;

/// What one call passes on to the next on the same connection.
#[derive(Default)]
pub(super) struct Turn {
    /// The inbox and the subscription for [`echo`].
    echo: Option<(String, async_nats::Subscriber)>,
    /// How many bytes a call may send.
    window: usize,
}

impl Turn {
    fn resize_window(&mut self, sent: usize, took: Duration) {
        // A buffer on the way can make a small window look fast, so it grows only in steps.
        let fits = (sent as f64 * CALL_TIME.div_duration_f64(took).min(4.0)) as usize;
        self.window = if took > CALL_TIME { fits } else { fits.max(self.window) };
    }
}

/// Publishes each message to a NATS subject.
pub struct Core(Arc<Server>);

impl Core {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        // A subscription holds only one message, which `open_echo` relies on.
        Ok(Self(Arc::new(Server::new(settings, 1)?)))
    }
}

#[async_trait]
impl Sink for Core {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let connection = self.0.connection().await?;
        // Each message's header map takes a dozen allocations. Building it on the client's thread
        // means that it is written out and freed while still in that core's cache, which saves more
        // time than copying the batch costs.
        let (server, used, batch) = (self.0.clone(), connection.clone(), messages.to_vec());
        let task = connection.run_on_client_thread(async move {
            let mut report = Report::new(batch.len());
            let result = deliver(&server.settings, &used, &batch, &mut report).await;
            (report, result)
        });
        let result;
        (*report, result) = task.await.map_err(|error| self.0.failure(error))?;
        result.map_err(|cause| self.0.failure(cause))
    }

    async fn check(&self) -> Result<(), Failure> {
        if self.0.connection().await?.is_busy() {
            return Ok(());
        }
        self.send(&[], &mut Report::new(0)).await
    }
}

/// Publishes the `messages` that can be in flight together, waits for the echo, and reports each as
/// acknowledged or denied.
async fn deliver(
    settings: &Settings,
    connection: &Connection,
    messages: &[Message],
    report: &mut Report,
) -> Result<(), String> {
    // The lock allows one send at a time, so every event belongs to the current send. The send
    // takes the subscription out of its slot and puts it back on success. If it is cancelled, the
    // subscription is dropped with it, so its late echo cannot be mistaken for the next send's.
    let mut turn = connection.turn.lock().await;
    let mut sent = Vec::with_capacity(messages.len());
    let round_trip = async {
        let open = match turn.echo.take() {
            Some(open) => open,
            None => open_echo(connection).await?,
        };
        let Connection { client, link, .. } = connection;
        let (began, mut bytes, mut tickets) = (Instant::now(), 0, Vec::new());
        for (index, out) in encode_window(settings, messages, client.max_payload(), report) {
            sent.push(index);
            bytes += out.subject.len() + out.size;
            if out.size > MIN_WINDOW {
                tickets.push(link.ticket(out.size));
            }
            client.publish_with_headers(out.subject, out.headers, out.body).await.map_err(text)?;
            if bytes >= turn.window.max(MIN_WINDOW) {
                break;
            }
        }
        echo(connection, &open.0).await?;
        turn.echo = Some(open);
        turn.resize_window(bytes, began.elapsed());
        Ok(())
    };
    let result = connection.unless_stalled(RESPONSE_TIMEOUT, round_trip).await;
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

/// Lazily encodes the messages that can be in flight together, each with its index.
///
/// The server can deny one subject and accept another. So when a channel's subject changes, the
/// rest of that channel is left for the next call.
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

/// Subscribes to an inbox and sends it one message. The subscription is never read, so it stays
/// full, and every later message to it causes a "slow consumer" event.
async fn open_echo(connection: &Connection) -> Result<(String, async_nats::Subscriber), String> {
    let inbox = connection.client.new_inbox();
    let subscription = connection.client.subscribe(inbox.clone()).await.map_err(text)?;
    connection.client.publish(inbox.clone(), "".into()).await.map_err(text)?;
    Ok((inbox, subscription))
}

/// Waits until the server has handled everything sent so far, and its denials are recorded.
///
/// An ordinary request and reply would not do. The client passes replies to the caller directly,
/// but passes denials through an event queue that another task reads. The caller could get the
/// reply while a denial is still queued, and acknowledge a message that was denied. The echo goes
/// to a full subscription, so it arrives as an event too, in the same queue and behind the denials.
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
