//! The `nats` sink, for core NATS, which neither stores nor acknowledges messages.
//!
//! After a batch, the sink publishes an *echo*: an empty message to its own inbox. The server
//! handles a connection's messages in order, so when the echo comes back it has handled the batch.
//! Every message that it did not deny by then counts as delivered.
//!
//! Calls take turns to write, but wait for their echoes together, so that the shards of a distant
//! server do not queue for one round trip each. Echoes come back in order, and are told apart by counting.
//!
//! Nothing else comes back, so the echo is also the only sign of progress. One call therefore sends
//! no more than the link has recently carried in half a second.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_nats::Client;
use async_trait::async_trait;
use tokio::sync::{Mutex, Semaphore};

use super::connection::{Connection, RESPONSE_TIMEOUT, Server, denied, text};
use super::encoding::{self, Outgoing};
use super::events::Events;
use super::settings::Settings;
use crate::{Failure, InFlightWindow, InvalidSetting, Message, Report, Sink};

/// How many calls may wait for their echoes at once.
const MAX_CALLS: usize = 32;
/// async-nats queues 128 events and drops the rest. With at most [`MAX_CALLS`] echoes among them, a call
/// that has seen fewer denials than this has missed none.
const MAX_DENIALS: usize = 128 - 2 * MAX_CALLS;
/// For this long after a denial, calls go one at a time. Too many denials fail every call that is
/// in flight, and their messages are then sent twice. Taking turns confines that to one call.
const ALONE_FOR: Duration = Duration::from_secs(60);
/// How long a call should take at most.
const CALL_TIME: Duration = Duration::from_millis(500);
/// A call may always send this many bytes, and at least one message.
const MIN_WINDOW: usize = 64 << 10;

/// What the calls on one connection share.
pub(super) struct Calls {
    slots: Semaphore,
    /// Locked by the call that is writing.
    echoes: Mutex<Option<Echoes>>,
    /// How many bytes a call may send.
    window: AtomicUsize,
}

struct Echoes {
    inbox: String,
    _subscription: async_nats::Subscriber,
    sent: usize,
}

impl Default for Calls {
    fn default() -> Self {
        let (echoes, window) = Default::default();
        Self { slots: Semaphore::new(MAX_CALLS), echoes, window }
    }
}

impl Calls {
    fn resize_window(&self, sent: usize, took: Duration) {
        // A buffer on the way can make a small window look fast, so it grows only in steps.
        let fits = (sent as f64 * CALL_TIME.div_duration_f64(took).min(4.0)) as usize;
        let window = if took > CALL_TIME { fits } else { fits.max(self.window.load(Relaxed)) };
        self.window.store(window, Relaxed);
    }
}

/// Publishes each message to a NATS subject.
pub struct Core {
    server: Arc<Server>,
    last_denial: parking_lot::Mutex<Option<Instant>>,
}

impl Core {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        // A subscription holds only one message, which `Echoes::open` relies on.
        Ok(Self { server: Arc::new(Server::new(settings, 1)?), last_denial: Default::default() })
    }
}

#[async_trait]
impl Sink for Core {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let connection = self.server.connection().await?;
        let denials = connection.events.borrow().denials;
        let is_alone = self.last_denial.lock().is_some_and(|at| at.elapsed() < ALONE_FOR);
        // Each message's header map takes a dozen allocations. Building it on the client's thread
        // means that it is written out and freed while still in that core's cache, which saves more
        // time than copying the batch costs.
        let (server, used, batch) = (self.server.clone(), connection.clone(), messages.to_vec());
        let task = connection.run_on_client_thread(async move {
            let mut report = Report::new(batch.len());
            let result = deliver(&server.settings, &used, &batch, is_alone, &mut report).await;
            (report, result)
        });
        let result;
        (*report, result) = task.await.map_err(|error| self.server.failure(error))?;
        if connection.events.borrow().denials > denials {
            *self.last_denial.lock() = Some(Instant::now());
        }
        result.map_err(|cause| self.server.failure(cause))
    }

    async fn check(&self) -> Result<(), Failure> {
        if self.server.connection().await?.is_busy() {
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
    is_alone: bool,
    report: &mut Report,
) -> Result<(), String> {
    let Connection { client, link, calls, events, .. } = connection;
    let slots = if is_alone { MAX_CALLS as u32 } else { 1 };
    let _slots = calls.slots.acquire_many(slots).await.map_err(text)?;
    let mut writing = calls.echoes.lock().await;
    let (mut sent, denials) = (Vec::with_capacity(messages.len()), events.borrow().denials);
    let round_trip = async {
        let echoes = match &mut *writing {
            Some(echoes) => echoes,
            none => none.insert(Echoes::open(client).await?),
        };
        let (began, mut bytes, mut tickets) = (Instant::now(), 0, Vec::new());
        for (index, out) in encode_window(settings, messages, client.max_payload(), report) {
            sent.push(index);
            bytes += out.subject.len() + out.size;
            if out.size > MIN_WINDOW {
                tickets.push(link.ticket(out.size));
            }
            client.publish_with_headers(out.subject, out.headers, out.body).await.map_err(text)?;
            if bytes >= calls.window.load(Relaxed).max(MIN_WINDOW) {
                break;
            }
        }
        let echo = echoes.send(connection).await?;
        drop(writing);
        echo.returned(connection, denials).await?;
        calls.resize_window(bytes, began.elapsed());
        Ok(())
    };
    let result = connection.unless_stalled(RESPONSE_TIMEOUT, round_trip).await;
    events.send_if_modified(|events| {
        for index in sent {
            let subject =
                (events.denials > denials).then(|| encoding::subject(settings, &messages[index]));
            if let Some(Ok(subject)) = subject
                && events.is_denied_since(&subject, denials)
            {
                report.reject(index, denied(&subject));
            } else if result.is_ok() {
                report.acknowledge(index);
            }
        }
        if is_alone {
            events.denied.clear();
        }
        false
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

impl Echoes {
    /// Subscribes to an inbox and sends it one message. The subscription is never read, so it stays
    /// full, and every later message to it causes a "slow consumer" event.
    async fn open(client: &Client) -> Result<Self, String> {
        let inbox = client.new_inbox();
        let _subscription = client.subscribe(inbox.clone()).await.map_err(text)?;
        client.publish(inbox.clone(), "".into()).await.map_err(text)?;
        Ok(Self { inbox, _subscription, sent: 0 })
    }

    /// If this is cancelled, the echo is neither sent nor counted.
    async fn send(&mut self, connection: &Connection) -> Result<Echo, String> {
        connection.client.publish(self.inbox.clone(), "".into()).await.map_err(text)?;
        // Someone else's message to the inbox counts as an echo too, and must not stand for this one.
        self.sent = self.sent.max(connection.events.borrow().overflows) + 1;
        Ok(Echo { inbox: self.inbox.clone(), number: self.sent })
    }
}

struct Echo {
    inbox: String,
    number: usize,
}

impl Echo {
    /// Waits until the server has handled everything sent before this echo, and its denials are recorded.
    /// `denials` is how many there were when the call began.
    ///
    /// An ordinary request and reply would not do. The client passes replies to the caller directly,
    /// but passes denials through an event queue that another task reads. The caller could get the
    /// reply while a denial is still queued, and acknowledge a message that was denied. The echo goes
    /// to a full subscription, so it arrives as an event too, in the same queue and behind the denials.
    async fn returned(self, connection: &Connection, denials: usize) -> Result<(), String> {
        let outcome = |events: &Events| {
            if events.denied.contains_key(&self.inbox) {
                Some(Err("the user must be allowed to publish and subscribe to _INBOX.>".into()))
            } else if events.denials - denials >= MAX_DENIALS {
                Some(Err("more publishes were refused than the client can report".into()))
            } else {
                (events.overflows >= self.number).then_some(Ok(()))
            }
        };
        let mut events = connection.events.subscribe();
        loop {
            if let Some(result) = outcome(&events.borrow_and_update()) {
                return result;
            }
            events.changed().await.map_err(text)?;
        }
    }
}
