//! Publishing that goes on after the call that began it has returned.
//!
//! A shard sends nothing else during a call to its sink, and its channels are spread over a cluster's
//! nodes. So if the node of channel A stops for five seconds, the call returns without it:
//!
//! | time | what the relay offers | what it is told |
//! |---|---|---|
//! | 0 s | a message on A, and one on B | At 1 s: B is published, A is unavailable. |
//! | 1 s to 5 s | A again and again, and other channels | A is unavailable. It is not sent again. |
//! | 6 s | A | A is published. |

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::endpoint::Endpoint;
use super::fingerprint;
use super::link::{MAX_UPLOADS, UPLOAD_BYTES};
use super::publisher::{Entry, Publisher, reject_unsent};
use crate::{Failure, Message, Outcome, Rejection};

/// How long a call waits for a publisher.
const WAIT: Duration = Duration::from_secs(1);
/// An outcome that the relay has not come back for, because the shard has moved, is dropped.
const KEEP_OUTCOME: Duration = Duration::from_secs(60);

/// Dropping it ends the publishers.
#[derive(Default)]
pub(super) struct Background {
    tasks: Mutex<JoinSet<()>>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// By fingerprint.
    messages: HashMap<u128, Progress>,
    /// One for each running publisher.
    lanes: Vec<Lane>,
}

enum Progress {
    Running(Rejection),
    Ended(Instant, Outcome),
}

#[derive(Clone, PartialEq)]
struct Lane {
    server: Endpoint,
    is_large: bool,
}

impl Background {
    /// What to report for those of `messages` that an earlier call left here, by their indexes.
    pub(super) fn outcomes(&self, messages: &[Message]) -> HashMap<usize, Outcome> {
        let known = &mut self.state.lock().messages;
        if known.is_empty() {
            return HashMap::new();
        }
        known.retain(|_, it| !matches!(it, Progress::Ended(at, _) if at.elapsed() > KEEP_OUTCOME));
        let outcome = |(index, message): (usize, &Message)| {
            let key = fingerprint(message);
            if let Progress::Running(rejection) = known.get(&key)? {
                return Some((index, Outcome::Rejected(rejection.clone())));
            }
            let Progress::Ended(_, outcome) = known.remove(&key)? else { return None };
            Some((index, outcome))
        };
        messages.iter().enumerate().filter_map(outcome).collect()
    }

    /// Runs `publisher`, whose entries are from `messages`, and leaves it here if it is slow.
    pub(super) async fn run(
        &self,
        mut publisher: Publisher,
        messages: &[Message],
    ) -> (Vec<(usize, Outcome)>, Result<(), Failure>) {
        let bytes: usize = publisher.entries.iter().map(|entry| entry.body.len()).sum();
        let lane =
            Lane { server: publisher.master.endpoint.clone(), is_large: bytes >= UPLOAD_BYTES };
        if !self.state.lock().has_room(&lane) {
            reject_unsent(&mut publisher.entries, &lane.delay());
            return (outcomes(publisher.entries), Ok(()));
        }
        let indexes = Vec::from_iter(publisher.entries.iter().map(|entry| entry.index));
        let mut run = Box::pin(publisher.run());
        if let Ok((entries, result)) = tokio::time::timeout(WAIT, &mut run).await {
            return (outcomes(entries), result);
        }
        let rejection = Rejection::unavailable(lane.delay().to_string());
        let keys = Vec::from_iter(indexes.iter().map(|index| fingerprint(&messages[*index])));
        self.state.lock().begin(lane.clone(), &keys, &rejection);
        let (state, mut tasks) = (self.state.clone(), self.tasks.lock());
        while let Some(ended) = tasks.try_join_next() {
            ended.expect("a publisher neither panics nor is aborted");
        }
        tasks.spawn(async move {
            let (mut entries, result) = run.await;
            if let Err(failure) = result {
                reject_unsent(&mut entries, &failure);
            }
            state.lock().end(&lane, keys, entries);
        });
        let waits = |index| (index, Outcome::Rejected(rejection.clone()));
        (indexes.into_iter().map(waits).collect(), Ok(()))
    }
}

impl State {
    /// A server that is late with a small request gets no further one. Large requests may just be on a
    /// slow link, so a few may be late. Each shard can have begun one more by then.
    fn has_room(&self, lane: &Lane) -> bool {
        let late = || self.lanes.iter().filter(|other| other.server == lane.server);
        late().all(|other| other.is_large) && (!lane.is_large || late().count() < MAX_UPLOADS)
    }

    fn begin(&mut self, lane: Lane, keys: &[u128], rejection: &Rejection) {
        self.lanes.push(lane);
        self.messages.extend(keys.iter().map(|key| (*key, Progress::Running(rejection.clone()))));
    }

    fn end(&mut self, lane: &Lane, keys: Vec<u128>, entries: Vec<Entry>) {
        if let Some(at) = self.lanes.iter().position(|other| other == lane) {
            self.lanes.swap_remove(at);
        }
        for (key, Entry { outcome, .. }) in keys.into_iter().zip(entries) {
            match outcome {
                Outcome::Unknown => self.messages.remove(&key),
                outcome => self.messages.insert(key, Progress::Ended(Instant::now(), outcome)),
            };
        }
    }
}

impl Lane {
    fn delay(&self) -> Failure {
        let cause =
            if self.is_large { "a large request is still on its way" } else { "no reply yet" };
        self.server.failure(cause)
    }
}

pub(super) fn outcomes(entries: Vec<Entry>) -> Vec<(usize, Outcome)> {
    entries.into_iter().map(|entry| (entry.index, entry.outcome)).collect()
}
