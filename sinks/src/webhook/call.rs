//! One call of the sink: many channels at once, and one request at a time for each.
//!
//! A shard's other messages wait until the call returns, and an endpoint may take seconds to answer. So a call
//! does not wait for a slow request. It reports the message as [pending](Rejection::pending), and leaves the
//! request running. When the relay offers that message again, the next call takes up the same request.
//!
//! | time | what happens |
//! |---|---|
//! | 0 ms | A call sends A1 and B1. B1 is answered at once. |
//! | 100 ms | Nothing more has happened, so the call returns. The relay defers channel A. |
//! | 110 ms | Another call sends B2, which is new. |
//! | 120 ms | The relay offers A1 again, and so on every 100 ms. Nothing is sent. |
//! | 3 s | A1 is answered, and the call that has it then acknowledges it. |

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, Shared};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::Webhook;
use super::client::Http;
use super::request::Part;
use crate::{Failure, Message, Rejection, Report};

/// For how long a call starts requests.
const WINDOW: Duration = Duration::from_millis(250);
/// A call returns when nothing has happened for this long, or this long after [`WINDOW`] has ended.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);
/// How many channels a batch may pass over, as for having another URL, to find messages that it can take.
const MAX_PASSED_OVER: usize = 64;
/// For how long after its timeout a request's outcome is kept. The relay may have stopped leading its shard.
const OUTCOME_LASTS: Duration = Duration::from_secs(60);

/// A request's outcome, as [`Health::record`](super::health::Health::record) gives it.
type Outcome = Option<Result<(), Rejection>>;
/// A request that runs in a task of its own. It is cancelled when the last clone of this is dropped.
type Spawned = Shared<BoxFuture<'static, Outcome>>;

/// The requests that calls have left running, by their messages.
pub(super) struct Outstanding {
    requests: Mutex<HashMap<Key, Left>>,
    timeout: Duration,
}

/// A message's `seq`, `generation` and `id`.
type Key = (i64, i64, Uuid);

struct Left {
    outcome: Spawned,
    /// Whether the message is the first of its channel in the request. Only that one is told of a failure.
    is_first: bool,
    since: Instant,
}

/// A request that this call waits for, with the channels that are in it and how many messages of each.
struct Running {
    /// The call itself runs a new request, which costs less than a task.
    outcome: Either<BoxFuture<'static, Outcome>, Spawned>,
    channels: Vec<(usize, usize)>,
}

struct Call<'a> {
    sink: &'a Webhook,
    http: Arc<Http>,
    messages: &'a [Message],
    report: &'a mut Report,
    has_reported: bool,
    /// For each channel, the indexes of its messages that have no outcome yet.
    channels: Vec<VecDeque<usize>>,
    /// The channels whose next message could be sent.
    ready: VecDeque<usize>,
    running: FuturesUnordered<Running>,
    /// What earlier calls have left running, by the message's index.
    inherited: HashMap<usize, Left>,
}

fn key(message: &Message) -> Key {
    (message.seq, message.generation, message.id)
}

fn spawn(request: BoxFuture<'static, Outcome>) -> Spawned {
    let panicked = |_| Some(Err(Rejection::unexplained("sending the request panicked")));
    let task = AbortOnDropHandle::new(tokio::spawn(request));
    task.map(move |joined| joined.unwrap_or_else(panicked)).boxed().shared()
}

impl Outstanding {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { requests: Mutex::default(), timeout }
    }

    fn take(&self, messages: &[Message]) -> HashMap<usize, Left> {
        let mut requests = self.requests.lock();
        requests.retain(|_, left| left.since.elapsed() < self.timeout + OUTCOME_LASTS);
        if requests.is_empty() {
            return HashMap::new();
        }
        let taken = |(index, message)| Some((index, requests.remove(&key(message))?));
        messages.iter().enumerate().filter_map(taken).collect()
    }
}

impl Future for Running {
    type Output = (Vec<(usize, usize)>, Outcome);

    fn poll(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Self::Output> {
        self.outcome.poll_unpin(context).map(|it| (std::mem::take(&mut self.channels), it))
    }
}

pub(super) async fn send(
    sink: &Webhook,
    messages: &[Message],
    report: &mut Report,
) -> Result<(), Failure> {
    if !messages.is_empty() && !sink.health.lock().is_paused() {
        let mut call = Call::new(sink, messages, report);
        call.run().await;
        return call.finish();
    }
    sink.health.lock().outage().map_or(Ok(()), Err)
}

impl<'a> Call<'a> {
    fn new(sink: &'a Webhook, messages: &'a [Message], report: &'a mut Report) -> Self {
        let (mut places, mut channels) = (HashMap::new(), Vec::<VecDeque<_>>::new());
        for (index, message) in messages.iter().enumerate() {
            let place = *places.entry(&message.channel).or_insert(channels.len());
            channels.resize_with(places.len(), VecDeque::new);
            channels[place].push_back(index);
        }
        let mut call = Self {
            sink,
            http: sink.client.http(),
            messages,
            report,
            has_reported: false,
            channels,
            ready: VecDeque::new(),
            running: FuturesUnordered::new(),
            inherited: sink.outstanding.take(messages),
        };
        (0..call.channels.len()).for_each(|channel| call.advance(channel));
        // If the same message were the probe every time, and were a bad one, the outage would never end.
        if sink.health.lock().is_failing() {
            fastrand::shuffle(call.ready.make_contiguous());
        }
        call
    }

    async fn run(&mut self) {
        let began = Instant::now();
        let (mut active_at, mut may_start) = (began, true);
        let mut timer = pin!(sleep_until(began + IDLE_TIMEOUT));
        loop {
            let has_more = !self.ready.is_empty() && active_at < began + WINDOW;
            if self.running.is_empty() && (!has_more || !may_start && self.has_reported) {
                return;
            }
            tokio::select! {
                biased;
                Some((channels, outcome)) = self.running.next() => {
                    may_start = outcome.is_some();
                    self.settle(channels, outcome);
                }
                Ok(permit) = self.sink.permits.clone().acquire_owned(), if has_more && may_start => {
                    may_start = self.start_request(permit);
                }
                () = &mut timer => {
                    let end = active_at.min(began + WINDOW) + IDLE_TIMEOUT;
                    if end <= Instant::now() {
                        return;
                    }
                    timer.as_mut().reset(end);
                    continue;
                }
            }
            active_at = Instant::now();
        }
    }

    /// Makes the channel's next message ready, or takes up the request that it is in already.
    fn advance(&mut self, channel: usize) {
        let Some(index) = self.channels[channel].front() else { return };
        let has_failed = |left: &Left| !matches!(left.outcome.peek(), None | Some(Some(Ok(()))));
        match self.inherited.remove(index).filter(|left| left.is_first || !has_failed(left)) {
            Some(Left { outcome, .. }) => self
                .running
                .push(Running { outcome: Either::Right(outcome), channels: vec![(channel, 1)] }),
            None => self.ready.push_back(channel),
        }
    }

    fn settle(&mut self, channels: Vec<(usize, usize)>, outcome: Outcome) {
        let Some(outcome) = outcome else { return };
        for (channel, count) in channels {
            match &outcome {
                Ok(()) => {
                    let sent = self.channels[channel].drain(..count);
                    sent.for_each(|index| self.report.acknowledge(index));
                    self.has_reported = true;
                    self.advance(channel);
                }
                Err(rejection) => self.reject_next(channel, rejection.clone()),
            }
        }
    }

    fn reject_next(&mut self, channel: usize, rejection: Rejection) {
        self.report.reject(self.channels[channel][0], rejection);
        self.has_reported = true;
    }

    /// Returns false if no message may be sent for now.
    fn start_request(&mut self, permit: OwnedSemaphorePermit) -> bool {
        let (messages, health) = (self.messages, self.sink.health.clone());
        let successes = {
            let mut health = health.lock();
            let is_admitted =
                |channel: &usize| health.admits(&messages[self.channels[*channel][0]]);
            let Some(first) = self.ready.iter().position(is_admitted) else { return false };
            self.ready.rotate_left(first);
            health.successes()
        };
        let (parts, channels) = self.take_parts();
        if parts.is_empty() {
            return true;
        }
        let ids = Vec::from_iter(self.indexes(&channels).map(|(index, _)| messages[index].id));
        let reply = self.http.post(self.sink.requests.build(parts));
        let name = self.sink.client.name.clone();
        let outcome = async move {
            let (reply, _permit) = (reply.await, permit);
            health.lock().record(&name, &ids, successes, reply)
        };
        self.running.push(Running { outcome: Either::Left(outcome.boxed()), channels });
        true
    }

    /// The messages for one request, from the channels at the front of `ready`. A message that has failed before
    /// goes alone, so that a bad one is found and takes no others with it.
    fn take_parts(&mut self) -> (Vec<Part<'a>>, Vec<(usize, usize)>) {
        let (requests, messages) = (&self.sink.requests, self.messages);
        let (mut parts, mut channels, mut bytes) = (Vec::new(), Vec::new(), 0);
        let (mut is_full, mut passed_over) = (false, 0);
        while !is_full && let Some(channel) = self.ready.pop_front() {
            let (before, mut rejection) = (parts.len(), None);
            for message in self.channels[channel].iter().map(|index| &messages[*index]) {
                let goes_alone =
                    !requests.is_batching() || self.sink.health.lock().has_failed(message.id);
                let Ok(part) = requests.part(message).map_err(|it| rejection = Some(it)) else {
                    break;
                };
                is_full = !requests.has_room(&parts, bytes, &part) || goes_alone && bytes > 0;
                if !is_full {
                    bytes += part.bytes();
                    parts.push(part);
                    is_full = goes_alone || requests.is_full(&parts);
                }
                if is_full {
                    break;
                }
            }
            match (parts.len() - before, rejection) {
                (0, None) => {
                    self.ready.push_back(channel);
                    passed_over += 1;
                    is_full = passed_over >= MAX_PASSED_OVER.min(self.ready.len());
                }
                (0, Some(rejection)) => {
                    self.reject_next(channel, rejection);
                    break;
                }
                (count, _) => channels.push((channel, count)),
            }
        }
        (parts, channels)
    }

    /// The messages of a request with these `channels`, each with whether it is the first of its channel.
    fn indexes(&self, channels: &[(usize, usize)]) -> impl Iterator<Item = (usize, bool)> {
        channels.iter().flat_map(|(channel, count)| {
            (0..*count).map(|place| (self.channels[*channel][place], place == 0))
        })
    }

    /// Leaves the requests that are still running to later calls.
    fn finish(mut self) -> Result<(), Failure> {
        let mut left = std::mem::take(&mut self.inherited);
        let mut pending = Vec::new();
        for Running { outcome, channels } in std::mem::take(&mut self.running) {
            let outcome = match outcome {
                Either::Left(request) => spawn(request),
                Either::Right(spawned) => spawned,
            };
            for (index, is_first) in self.indexes(&channels) {
                left.insert(
                    index,
                    Left { outcome: outcome.clone(), is_first, since: Instant::now() },
                );
                pending.extend(is_first.then_some(index));
            }
        }
        let left = left.into_iter().map(|(index, left)| (key(&self.messages[index]), left));
        self.sink.outstanding.requests.lock().extend(left);
        if !self.has_reported {
            if let Some(failure) = self.sink.health.lock().outage() {
                return Err(failure);
            }
            // It has waited for a permit, or for its turn as a probe. With no outcome at all, the relay would
            // take this for an outage, and try no other messages.
            if pending.is_empty() {
                pending.push(0);
            }
        }
        pending.into_iter().for_each(|index| self.report.reject(index, Rejection::pending()));
        Ok(())
    }
}
