//! Handing rows from the one replication connection to the feeds that want them.
//!
//! This never waits for a feed. If a feed's queue is full, its subscription is ended and it goes
//! back to polling, so a slow sink delays no other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use pgcourier_sinks::Message;
use tokio::sync::{Notify, OwnedSemaphorePermit, watch};

use super::budget::Budget;
use crate::cursor::{Seq, Shard};

pub(super) struct Wal {
    shards: Vec<Mutex<Subscribers>>,
    /// Whether a slot is streaming, so that a subscription made now misses no later commit.
    pub(super) streaming: watch::Sender<bool>,
    /// Each feed holds a receiver. With none, this process has no use for a slot.
    pub(super) wanted: watch::Sender<()>,
    position: AtomicU64,
}

#[derive(Default)]
struct Subscribers {
    queues: Vec<Arc<Queue>>,
    head: Seq,
}

struct Queue {
    budget: Budget,
    /// `None` once the subscription has ended.
    rows: Mutex<Option<VecDeque<(Message, OwnedSemaphorePermit)>>>,
    changed: Notify,
}

/// Every row of a shard from some moment on, until the subscription ends.
pub(super) struct Subscription(Arc<Queue>);

pub(super) struct Taken {
    pub(super) messages: Vec<Message>,
    pub(super) memory: Option<OwnedSemaphorePermit>,
    pub(super) more: bool,
}

impl Wal {
    pub(super) fn new(shards: usize) -> Self {
        Self {
            shards: (0..shards).map(|_| Mutex::default()).collect(),
            streaming: watch::Sender::new(false),
            wanted: watch::Sender::new(()),
            position: AtomicU64::new(0),
        }
    }

    pub(super) fn subscribe(&self, shard: Shard, budget: &Budget) -> Option<Subscription> {
        let mut subscribers = self.shards[shard as usize].lock();
        subscribers.queues.retain(|queue| queue.is_open());
        let queue = Arc::new(Queue {
            budget: budget.clone(),
            rows: Mutex::new(Some(VecDeque::new())),
            changed: Notify::new(),
        });
        self.streaming.borrow().then(|| {
            subscribers.queues.push(queue.clone());
            Subscription(queue)
        })
    }

    /// The highest `seq` that has arrived, if anyone subscribes to the shard.
    pub(super) fn head(&self, shard: Shard) -> Option<Seq> {
        let subscribers = self.shards[shard as usize].lock();
        subscribers.queues.iter().any(|queue| queue.is_open()).then_some(subscribers.head)
    }

    /// Every commit before this position in the WAL has been passed to the queues.
    pub(super) fn position(&self) -> u64 {
        self.position.load(Ordering::Acquire)
    }

    pub(super) fn advance(&self, position: u64) {
        self.position.fetch_max(position, Ordering::Release);
    }

    pub(super) fn dispatch(&self, message: Message, bytes: usize) {
        let Some(shard) = self.shards.get(usize::from(message.shard)) else { return };
        let mut subscribers = shard.lock();
        subscribers.head = subscribers.head.max(message.seq);
        let mut copies = std::iter::repeat_n(message, subscribers.queues.len());
        subscribers
            .queues
            .retain(|queue| copies.next().is_some_and(|copy| queue.push(copy, bytes)));
    }

    /// Ends every subscription, because rows will be missed from here on.
    pub(super) fn stop(&self) {
        self.streaming.send_replace(false);
        for shard in &self.shards {
            shard.lock().queues.drain(..).for_each(|queue| queue.close());
        }
    }
}

impl Queue {
    fn is_open(&self) -> bool {
        self.rows.lock().is_some()
    }

    fn push(&self, message: Message, bytes: usize) -> bool {
        let mut rows = self.rows.lock();
        match rows.as_mut().and_then(|rows| Some((rows, self.budget.try_queue(bytes)?))) {
            Some((rows, memory)) => rows.push_back((message, memory)),
            None => *rows = None,
        }
        self.changed.notify_one();
        rows.is_some()
    }

    fn close(&self) {
        *self.rows.lock() = None;
        self.changed.notify_one();
    }
}

impl Subscription {
    pub(super) fn is_open(&self) -> bool {
        self.0.is_open()
    }

    /// Waits until there are rows or the subscription has ended.
    pub(super) async fn ready(&self) {
        while self.0.rows.lock().as_ref().is_some_and(VecDeque::is_empty) {
            self.0.changed.notified().await;
        }
    }

    /// Up to `limit` rows, or `None` if the subscription has ended.
    pub(super) fn take(&self, limit: usize) -> Option<Taken> {
        let mut rows = self.0.rows.lock();
        let rows = rows.as_mut()?;
        let count = limit.min(rows.len());
        let mut taken =
            Taken { messages: Vec::with_capacity(count), memory: None, more: count < rows.len() };
        for (message, memory) in rows.drain(..count) {
            taken.messages.push(message);
            match &mut taken.memory {
                Some(all) => all.merge(memory),
                None => taken.memory = Some(memory),
            }
        }
        rows.shrink_to(rows.len().max(64));
        Some(taken)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0.close();
    }
}
