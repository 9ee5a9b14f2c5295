//! Sending a large message beside the rest of its shard.
//!
//! A 12 MiB message takes twelve seconds over a link of 1 MB/s, and a call to the sink cannot be
//! interrupted. So a message that is larger than a whole batch has a call to itself, in a task of its
//! own. If that does not end soon, the message's channel is [deferred](super::deferred) until it does.
//!
//! An exactly-once sink cannot do this. Each of its writes stores the shard's cursor too, so they
//! have to be made one after another.

use std::sync::Arc;

use anyhow::Result;
use pgcourier_sinks::{Message, Rejection, Sink};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::context::{ShardContext, ShardStore};
use super::refusals::CallStart;
use super::turn::TURN;
use super::writer::{SendResult, send_at_least_once};
use crate::config::{Destination, OnReject};
use crate::feed::LargePermit;
use crate::tasks::joined;

/// How many such calls of one sink may go on at once. Beyond that, a shard waits for its call like
/// for any other.
pub(super) const MAX_CALLS: usize = 4;

const TASK: &str = "the call that sends a large message";

pub(super) struct LargeCalls<'a> {
    shard: &'a ShardContext,
    /// `None` if every message has to be sent in its turn.
    sink: Option<&'a Arc<dyn Sink>>,
    in_flight: JoinSet<Result<Ended>>,
}

/// A call that has ended.
pub(super) struct Ended {
    pub(super) message: Message,
    /// Has the message as either sent or rejected.
    pub(super) result: SendResult,
    pub(super) start: CallStart,
    _memory: Option<LargePermit>,
}

impl<'a> LargeCalls<'a> {
    pub(super) fn new(shard: &'a ShardContext) -> Self {
        let config = &shard.sink.config;
        let sink = match &config.destination {
            // With `stop`, nothing may pass a message that can still be rejected.
            Destination::AtLeastOnce(sink) if config.on_reject != OnReject::Stop => Some(sink),
            _ => None,
        };
        Self { shard, sink, in_flight: JoinSet::new() }
    }

    /// Whether `message` should be given to [`call`](Self::call).
    pub(super) fn takes(&self, message: &Message) -> bool {
        let payloads = message.payload.iter().chain(&message.previous);
        let bytes: usize = payloads.map(|payload| payload.bytes().len()).sum();
        bytes > self.shard.sink.budget.batch_bytes && self.sink.is_some()
    }

    /// Sends `message`. Returns `None` if the call goes on, and will come from [`next`](Self::next).
    pub(super) async fn call(
        &mut self,
        message: Message,
        memory: Option<LargePermit>,
    ) -> Result<Option<Ended>> {
        let state = &self.shard.sink;
        let sink = self.sink.expect("`takes` was true").clone();
        let call = send(sink, self.shard.store.clone(), message, state.call_begins(), memory);
        let mut call = AbortOnDropHandle::new(tokio::spawn(call));
        let leave = async {
            tokio::time::sleep(TURN).await;
            state.large_calls.clone().acquire_owned().await
        };
        let permit: OwnedSemaphorePermit = tokio::select! {
            biased;
            ended = &mut call => return joined(TASK, ended)?.map(Some),
            permit = leave => permit?,
        };
        self.in_flight.spawn(async move {
            let _permit = permit;
            joined(TASK, call.await)?
        });
        Ok(None)
    }

    /// Waits for one of the calls to end. Returns `None` at once if none is going on.
    pub(super) async fn next(&mut self) -> Option<Result<Ended>> {
        Some(joined(TASK, self.in_flight.join_next().await?).flatten())
    }
}

async fn send(
    sink: Arc<dyn Sink>,
    store: Arc<dyn ShardStore>,
    message: Message,
    start: CallStart,
    _memory: Option<LargePermit>,
) -> Result<Ended> {
    let mut unsent = vec![message.clone()];
    let mut result = loop {
        store.require_lease()?;
        let mut result = send_at_least_once(&*sink, &mut unsent).await?;
        match result.rejected.pop_if(|(_, rejection)| rejection.is_pending()) {
            Some((pending, _)) => unsent.push(pending),
            None => break result,
        }
    };
    // Smaller messages may well get through, so the shard should not wait as in an outage.
    let rejection = Rejection::unavailable(result.why_unsent());
    result.rejected.extend(unsent.into_iter().map(|message| (message, rejection.clone())));
    Ok(Ended { message, result, start, _memory })
}
