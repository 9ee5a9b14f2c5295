//! [`MemoryStore`]: its clock, its lock, and its implementation of the traits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use super::channel::Channel;
use super::limits;
use crate::error::Error;
use crate::payload::Data;
use crate::reply::{Message, Outcome, Page, Position, Top};
use crate::request::{History, Publish, Put, Remove, Schedule, State};
use crate::store::{Sealed, Store, Subscribe};
use crate::subscription;
use crate::wakeups::Wakeups;

/// Timers fire only during a call on the store, so a waiting subscriber reads this often.
const TIMER_INTERVAL: Duration = Duration::from_millis(50);

/// A [`Store`] in memory, for an application's unit tests. Clones share their contents.
///
/// It has no retention, so it keeps every message. It expires keys and publishes scheduled messages
/// itself, as a relay would.
#[derive(Clone, Default)]
pub struct MemoryStore {
    contents: Arc<Mutex<Contents>>,
    changes: watch::Sender<()>,
}

#[derive(Default)]
struct Contents {
    channels: BTreeMap<String, Channel>,
    clock_offset: Duration,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves the store's clock forward, so that a test need not wait for a `ttl` or a `deliver_at`.
    pub fn advance(&self, by: Duration) {
        self.contents.lock().clock_offset += by;
        self.changes.send_replace(());
    }

    /// Runs `call` on all channels, after firing the timers that are due.
    fn with_all<T>(&self, call: impl FnOnce(&mut BTreeMap<String, Channel>, Timestamp) -> T) -> T {
        let contents = &mut *self.contents.lock();
        let now = Timestamp::now().checked_add(contents.clock_offset).unwrap_or(Timestamp::MAX);
        contents.channels.values_mut().for_each(|channel| channel.run_timers(now));
        call(&mut contents.channels, now)
    }

    fn read<T>(
        &self,
        name: &str,
        call: impl FnOnce(&mut Channel, Timestamp) -> Result<T, Error>,
    ) -> Result<T, Error> {
        limits::names([("channel", Some(name))])?;
        self.with_all(|channels, now| call(channels.entry(name.into()).or_default(), now))
    }

    fn write<T>(
        &self,
        name: &str,
        call: impl FnOnce(&mut Channel, Timestamp) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.read(name, call).inspect(|_| self.changes.send_replace(()))
    }
}

impl Sealed for MemoryStore {}

#[async_trait]
impl Store for MemoryStore {
    async fn publish(&self, request: Publish) -> Result<Outcome, Error> {
        limits::publish(&request)?;
        self.write(&request.channel.clone(), |channel, now| Ok(channel.publish(request, now)))
    }

    async fn publish_batch(&self, requests: Vec<Publish>) -> Result<Vec<Outcome>, Error> {
        if requests.iter().any(|request| matches!(request.payload, Data::Bytes(_))) {
            return Err(Error::bytes_in_batch());
        }
        // "publications" is the name of the SQL function's argument.
        limits::require(requests.len() <= 100_000, "publications must hold at most 100000 items")?;
        requests.iter().try_for_each(limits::publish)?;
        let outcomes = self.with_all(|channels, now| {
            requests
                .into_iter()
                .map(|request| {
                    channels.entry(request.channel.clone()).or_default().publish(request, now)
                })
                .collect()
        });
        self.changes.send_replace(());
        Ok(outcomes)
    }

    async fn put(&self, request: Put) -> Result<Outcome, Error> {
        limits::put(&request)?;
        self.write(&request.channel.clone(), |channel, now| channel.put(request, now))
    }

    async fn remove(&self, request: Remove) -> Result<Outcome, Error> {
        limits::names([
            ("key", Some(&*request.key)),
            ("idempotency_key", request.idempotency_key.as_deref()),
        ])?;
        limits::headers(request.headers.as_ref())?;
        self.write(&request.channel.clone(), |channel, now| channel.remove(request, now))
    }

    async fn clear(&self, channel: &str) -> Result<String, Error> {
        self.write(channel, |channel, now| Ok(channel.clear(now)))
    }

    async fn state(&self, request: State) -> Result<Page, Error> {
        self.read(&request.channel, |channel, _| channel.state(&request))
    }

    async fn top(&self, channel: &str) -> Result<Top, Error> {
        self.read(channel, |channel, _| {
            Ok(Top { position: channel.position(None)?, keys: channel.keys.len() as i64 })
        })
    }

    async fn history(&self, request: History) -> Result<Vec<Message>, Error> {
        self.read(&request.channel, |channel, _| channel.history(&request))
    }

    async fn schedule(&self, request: Schedule) -> Result<Uuid, Error> {
        let Schedule { channel, payload, deliver_at, key, kind, headers, idempotency_key } =
            request;
        let request =
            Publish { key, kind, headers, idempotency_key, ..Publish::new(channel, payload) };
        limits::publish(&request)?;
        self.write(&request.channel.clone(), |channel, _| Ok(channel.schedule(request, deliver_at)))
    }

    async fn cancel(&self, id: Uuid) -> Result<bool, Error> {
        Ok(self.with_all(|channels, _| {
            channels.values_mut().any(|channel| channel.cancel(|timer| timer.id == Some(id)))
        }))
    }

    async fn cancel_key(&self, channel: &str, key: &str) -> Result<bool, Error> {
        limits::names([("channel", Some(channel)), ("key", Some(key))])?;
        let cancel =
            |channel: &mut Channel| channel.cancel(|timer| timer.key.as_deref() == Some(key));
        Ok(self.with_all(|channels, _| channels.get_mut(channel).is_some_and(cancel)))
    }
}

impl Subscribe for MemoryStore {
    fn subscribe(
        &self,
        channel: &str,
        from: Position,
    ) -> BoxStream<'static, Result<Message, Error>> {
        let wakeups = Wakeups {
            receiver: self.changes.subscribe(),
            poll_interval: TIMER_INTERVAL,
            _sender: Arc::new(self.changes.clone()),
        };
        subscription::subscribe(self.clone(), channel, from, wakeups)
    }
}
