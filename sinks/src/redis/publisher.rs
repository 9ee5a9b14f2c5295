//! Publishing some messages on one server, each channel in order.
//!
//! In a plain pipeline Redis carries on after refusing a command, so a message could be published
//! although the one before it was not. Messages are therefore sent inside MULTI, where one refused
//! command discards them all, and the others are then sent again. In a cluster a MULTI can touch only
//! one hash slot, so each topic gets its own MULTI and uses SPUBLISH.
//!
//! At `maxmemory`, Redis queues nothing in a MULTI but still takes a bare PUBLISH. Each round trip
//! then carries one message of every channel.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use redis::{Cmd, Pipeline, ServerError, Value};

use super::master::Master;
use super::refusal::{self, Refusal};
use crate::{Failure, Outcome, Rejection};

/// No further round trip begins after this long.
const TURN: Duration = Duration::from_millis(200);
/// When to try MULTI again after a transaction was refused, and after the command itself was.
const RETRY_TRANSACTION: Duration = Duration::from_secs(1);
const RETRY_MULTI: Duration = Duration::from_secs(600);

/// An encoded message. The ranges are in the publisher's `bytes`.
pub(super) struct Entry {
    /// Its index in the batch.
    pub(super) index: usize,
    pub(super) channel: Range<usize>,
    pub(super) topic: Range<usize>,
    pub(super) body: Range<usize>,
    pub(super) outcome: Outcome,
}

pub(super) struct Publisher {
    pub(super) master: Arc<Master>,
    pub(super) is_sharded: bool,
    pub(super) bytes: Bytes,
    /// Never empty.
    pub(super) entries: Vec<Entry>,
}

impl Publisher {
    /// Returns the entries with their outcomes, and the failure if the whole sink is down.
    pub(super) async fn run(mut self) -> (Vec<Entry>, Result<(), Failure>) {
        let (began, mut may_use_multi) = (Instant::now(), true);
        // An outcome counts only if the earlier messages of its channel have one, as the first does.
        while self.entries[0].outcome == Outcome::Unknown || began.elapsed() < TURN {
            // Deciding anew could repeat a refused MULTI for ever, on a link that is slow enough.
            may_use_multi &= self.master.takes_multi();
            let groups = self.groups(may_use_multi);
            if groups.is_empty() {
                break;
            }
            if let Err(failure) = self.round_trip(&groups).await {
                return (self.entries, Err(failure));
            }
        }
        (self.entries, Ok(()))
    }

    /// The entries to send next. Each group is one MULTI, or one bare command.
    fn groups(&self, may_use_multi: bool) -> Vec<Vec<usize>> {
        let (mut groups, mut by_topic) = (Vec::<Vec<usize>>::new(), HashMap::new());
        let mut closed = HashSet::new();
        for (at, entry) in self.entries.iter().enumerate() {
            let channel = &self.bytes[entry.channel.clone()];
            match entry.outcome {
                Outcome::Acknowledged => {}
                Outcome::Rejected(_) => _ = closed.insert(channel),
                Outcome::Unknown if closed.contains(channel) => {}
                Outcome::Unknown if !may_use_multi => {
                    closed.insert(channel);
                    groups.push(vec![at]);
                }
                Outcome::Unknown => {
                    let topic = &self.bytes[entry.topic.clone()];
                    let group = if self.is_sharded {
                        *by_topic.entry(topic).or_insert(groups.len())
                    } else {
                        0
                    };
                    match groups.get_mut(group) {
                        Some(group) => group.push(at),
                        None => groups.push(vec![at]),
                    }
                }
            }
        }
        groups
    }

    async fn round_trip(&mut self, groups: &[Vec<usize>]) -> Result<(), Failure> {
        let mut request = Pipeline::with_capacity(groups.iter().map(Vec::len).sum::<usize>() + 3);
        for group in groups {
            if let [at] = group[..] {
                request.add_command(self.command(at));
                continue;
            }
            request.cmd("MULTI");
            for at in group {
                request.add_command(self.command(*at));
            }
            request.cmd("EXEC");
        }
        let replies = match self.master.request(request).await {
            Ok(replies) => replies,
            Err(failure) => return self.outage(0..self.entries.len(), failure),
        };
        let (mut rest, mut result) = (&replies[..], Ok(()));
        for group in groups {
            let count = if group.len() == 1 { 1 } else { group.len() + 2 };
            let recorded = match rest.split_off(..count) {
                Some([reply]) => self.record(group[0], reply),
                Some([multi, queued @ .., exec]) => self.record_multi(group, multi, queued, exec),
                _ => Err(self.master.failed("some replies are missing")),
            };
            result = result.and(recorded);
        }
        result
    }

    fn command(&self, at: usize) -> Cmd {
        let Entry { topic, body, .. } = &self.entries[at];
        let name = if self.is_sharded { "SPUBLISH" } else { "PUBLISH" };
        let mut command = Cmd::with_capacity(3, name.len() + topic.len() + body.len());
        command.arg(name).arg(&self.bytes[topic.clone()]).arg(&self.bytes[body.clone()]);
        command
    }

    /// Gives some entry an outcome, or turns MULTI off, or fails. So the next round trip differs.
    fn record_multi(
        &mut self,
        group: &[usize],
        multi: &Value,
        queued: &[Value],
        exec: &Value,
    ) -> Result<(), Failure> {
        let (mut result, mut accepted, mut is_explained) = (Ok(()), Vec::new(), false);
        // If MULTI itself is refused, the commands after it run one by one.
        let ran_bare = matches!(multi, Value::ServerError(_));
        for (at, reply) in group.iter().zip(queued) {
            match reply {
                Value::ServerError(error) if Refusal::of(error) == Refusal::Memory => {}
                reply if ran_bare || matches!(reply, Value::ServerError(_)) => {
                    is_explained = true;
                    result = result.and(self.record(*at, reply));
                }
                _ => accepted.push(*at),
            }
        }
        match exec {
            Value::Array(replies) if !accepted.is_empty() && replies.len() == accepted.len() => {
                for (at, reply) in accepted.into_iter().zip(replies) {
                    result = result.and(self.record(at, reply));
                }
            }
            _ if ran_bare => self.master.avoid_multi_for(RETRY_MULTI),
            _ if is_explained => {}
            // Whatever the reason is, bare commands will either work or show whom it concerns.
            _ => self.master.avoid_multi_for(RETRY_TRANSACTION),
        }
        result
    }

    fn record(&mut self, at: usize, reply: &Value) -> Result<(), Failure> {
        match reply {
            Value::Int(_) => self.entries[at].outcome = Outcome::Acknowledged,
            Value::ServerError(error) => return self.refused(at, error),
            _ => return Err(self.master.failed("PUBLISH returned no count of subscribers")),
        }
        Ok(())
    }

    fn refused(&mut self, at: usize, error: &ServerError) -> Result<(), Failure> {
        let text = refusal::text(error);
        let rejection = match Refusal::of(error) {
            Refusal::Denied => {
                Rejection::transient("the Redis user may not publish to this channel")
            }
            Refusal::Unknown => refusal::unexplained(&text),
            Refusal::Slot => return self.outage(at..at + 1, self.master.endpoint.failure(text)),
            Refusal::Moved | Refusal::Memory | Refusal::Server => {
                return self.outage(at..at + 1, self.master.failed(text));
            }
            Refusal::Everything => return Err(self.master.failed(text)),
        };
        self.entries[at].outcome = Outcome::Rejected(rejection);
        Ok(())
    }

    /// In a cluster, an outage of one server or slot concerns only its own channels.
    fn outage(&mut self, entries: Range<usize>, failure: Failure) -> Result<(), Failure> {
        if !self.is_sharded {
            return Err(failure);
        }
        reject_unsent(&mut self.entries[entries], &failure);
        Ok(())
    }
}

/// Gives the entries that have no outcome yet the one for an outage.
pub(super) fn reject_unsent(entries: &mut [Entry], failure: &Failure) {
    for entry in entries.iter_mut().filter(|entry| entry.outcome == Outcome::Unknown) {
        entry.outcome = Outcome::Rejected(Rejection::unavailable(failure.to_string()));
    }
}
