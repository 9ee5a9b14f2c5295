//! Waiting in the background for messages that a stream has been slow to answer.
//!
//! A stream that has lost its quorum takes messages and says nothing. Waiting for it would delay the
//! shard's other channels, which may go to other streams. So the call returns, and a task goes on
//! waiting. When the relay offers such a message again, it gets the verdict that has come in the
//! meantime, or is turned away at once. Publishing it again instead would never get an answer from a
//! stream that is always this slow.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::connection::Connection;
use super::pending_acks::{PendingAcks, Verdict};
use crate::Rejection;

/// With this many messages overdue, calls wait for their own.
const MAX_MESSAGES: usize = 8192;
/// A message that is offered later than this is published again.
const KEEP_FOR: Duration = Duration::from_secs(60);

/// By `Nats-Msg-Id`.
#[derive(Default)]
pub(super) struct Overdue(Mutex<HashMap<String, (Instant, oneshot::Receiver<Verdict>)>>);

fn still_waiting() -> Rejection {
    Rejection::unavailable("JetStream has received a message, but has not acknowledged it")
}

impl Overdue {
    pub(super) fn has_room(&self) -> bool {
        let mut messages = self.0.lock();
        messages.retain(|_, (since, _)| since.elapsed() < KEEP_FOR);
        messages.len() < MAX_MESSAGES
    }

    /// Goes on waiting for `pending`, and returns what to report about each of its messages for now.
    pub(super) fn take_over(
        &self,
        connection: &Arc<Connection>,
        mut pending: PendingAcks,
    ) -> Vec<(usize, Rejection)> {
        let mut senders = HashMap::new();
        for (index, sent) in pending.iter() {
            let (sender, receiver) = oneshot::channel();
            self.0.lock().insert(sent.id.clone(), (Instant::now(), receiver));
            senders.insert(*index, sender);
        }
        let rejections = senders.keys().map(|index| (*index, still_waiting())).collect();
        let wait = async move {
            while !pending.is_empty() {
                for (index, verdict) in pending.wait().await? {
                    if let Some(sender) = senders.remove(&index) {
                        let _ = sender.send(verdict);
                    }
                }
            }
            Ok(())
        };
        // However the task ends, it drops the senders, and their messages are published again.
        let connection = connection.clone();
        tokio::spawn(async move { connection.unless_broken(wait).await });
        rejections
    }

    /// What to report about the message with this `id`, or `None` if it has to be published.
    pub(super) fn verdict(&self, id: &str) -> Option<Verdict> {
        let mut messages = self.0.lock();
        let (since, receiver) = messages.get_mut(id)?;
        let verdict = match receiver.try_recv() {
            _ if since.elapsed() >= KEEP_FOR => None,
            Err(TryRecvError::Empty) => return Some(Err(still_waiting())),
            verdict => verdict.ok(),
        };
        messages.remove(id);
        verdict
    }
}
