//! Publishing one batch to JetStream.
//!
//! JetStream accepts or refuses each publish separately. If offsets 1 and 2 were in flight together
//! and only 1 failed, its retry would be stored after 2, and deduplication would not fix that. So
//! each channel has at most one message in flight, and many channels are sent at once.
//!
//! The acknowledgement of a channel's first message names its stream. If that allows [fast ingest](fast_ingest),
//! the channel's next messages go as one run.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;

use super::connection::Connection;
use super::pending_acks::{PendingAcks, SinkState, Verdict};
use super::settings::Settings;
use super::{encoding, fast_ingest};
use crate::{Message, Report};

const CONCURRENT_CHANNELS: usize = 256;
/// By default a stream takes 1,000 runs at once, from all its publishers.
const CONCURRENT_RUNS: usize = 32;
/// The capacity of the reply subscription. It has room to spare, because other subscribers to a
/// subject may reply too.
pub(super) const REPLY_QUEUE: usize = 8 * CONCURRENT_CHANNELS;
/// After this long, the rest of the batch is left for the next call. The relay saves its progress
/// only between calls, and what it has not saved must be sent again within the duplicate window.
const PUBLISH_FOR: Duration = Duration::from_millis(200);

/// The progress of one batch. Messages are identified by their index in it.
pub(super) struct Batch<'a> {
    messages: &'a [Message],
    report: &'a mut Report,
    /// For each message, the next message on the same channel.
    successors: Vec<Option<usize>>,
    /// Messages that can be published now, because all earlier ones on their channel are
    /// acknowledged.
    ready: VecDeque<usize>,
    /// For each message, whether it is the first of its channel.
    is_first: Vec<bool>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(messages: &'a [Message], report: &'a mut Report) -> Self {
        let mut successors = vec![None; messages.len()];
        let mut ready = VecDeque::new();
        let mut latest = HashMap::with_capacity(messages.len());
        for (index, message) in messages.iter().enumerate() {
            match latest.insert(&message.channel, index) {
                Some(before) => successors[before] = Some(index),
                None => ready.push_back(index),
            }
        }
        let mut is_first = vec![false; messages.len()];
        ready.iter().for_each(|index| is_first[*index] = true);
        Self { messages, report, successors, ready, is_first }
    }

    pub(super) async fn publish(
        mut self,
        settings: &Settings,
        sink: &Arc<SinkState>,
        connection: &Arc<Connection>,
    ) -> Result<(), String> {
        let mut pending = PendingAcks::new(sink.clone(), connection.clone()).await?;
        let (deadline, name) = (Instant::now() + PUBLISH_FOR, sink.name.lock().clone());
        let mut runs = FuturesUnordered::new();
        loop {
            while pending.len() < CONCURRENT_CHANNELS
                && let Some(index) = self.ready.pop_front()
            {
                let message = &self.messages[index];
                let id = deduplication_id(message, &name);
                if let Some(verdict) = connection.overdue.verdict(&id) {
                    self.record(index, verdict);
                    continue;
                }
                let max_payload = connection.client.max_payload();
                match encoding::encode(settings, message, Some(&id), max_payload) {
                    Ok(outgoing) => pending.publish(index, outgoing, id, message.time).await?,
                    Err(rejection) => self.report.reject(index, rejection),
                }
            }
            if pending.is_empty() && runs.is_empty() {
                return Ok(());
            }
            if runs.is_empty() && pending.is_ignored() && connection.overdue.has_room() {
                for (index, rejection) in connection.overdue.take_over(connection, pending) {
                    self.report.reject(index, rejection);
                }
                return Ok(());
            }
            let verdicts = tokio::select! {
                biased;
                Some(ended) = runs.next() => {
                    self.record_run(ended?);
                    Vec::new()
                }
                verdicts = pending.wait(), if !pending.is_empty() => verdicts?,
            };
            for (index, verdict) in verdicts {
                match verdict {
                    Ok(Some(stream))
                        if runs.len() < CONCURRENT_RUNS && self.precedes_run(index) =>
                    {
                        self.report.acknowledge(index);
                        let indexes =
                            self.chain(index).take(1 + fast_ingest::MAX_MESSAGES).collect();
                        runs.push(publish_run(
                            settings,
                            sink,
                            connection,
                            stream,
                            self.messages,
                            indexes,
                        ));
                    }
                    verdict => self.record(index, verdict),
                }
            }
            if Instant::now() >= deadline {
                self.ready.clear();
            }
        }
    }

    /// The message at `index`, and the later ones of its channel.
    fn chain(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), |index| self.successors[*index])
    }

    fn precedes_run(&self, index: usize) -> bool {
        self.is_first[index] && self.chain(index).nth(fast_ingest::MIN_MESSAGES).is_some()
    }

    /// If a run has stored anything, the rest of its channel is left for the next call, which can begin another.
    fn record_run(&mut self, (first, stored): (usize, usize)) {
        if stored == 0 {
            self.ready.push_front(first);
        }
        for index in Vec::from_iter(self.chain(first).take(stored)) {
            self.report.acknowledge(index);
        }
    }

    fn record(&mut self, index: usize, verdict: Verdict) {
        match verdict {
            Ok(_) => {
                self.report.acknowledge(index);
                // Put it at the front: the channel with the most messages decides how long the
                // batch takes.
                self.successors[index].inspect(|next| self.ready.push_front(*next));
            }
            Err(rejection) => self.report.reject(index, rejection),
        }
    }
}

/// The first of `indexes` is a message that `stream` has just acknowledged. This publishes as many of the others as
/// can go in one run. It returns the first of those, and how many the stream has.
async fn publish_run(
    settings: &Settings,
    sink: &SinkState,
    connection: &Connection,
    stream: String,
    messages: &[Message],
    indexes: Vec<usize>,
) -> Result<(usize, usize), String> {
    if !fast_ingest::is_allowed(connection, &stream).await {
        return Ok((indexes[1], 0));
    }
    let (name, subject) =
        (sink.name.lock().clone(), encoding::subject(settings, &messages[indexes[0]]));
    let max_payload = connection.client.max_payload().saturating_sub(fast_ingest::SPARE_BYTES);
    let (rest, mut bytes) = (indexes[1..].iter().map(|index| &messages[*index]), 0);
    let mut run = Vec::from_iter(rest.clone().map_while(|message| {
        let id = deduplication_id(message, &name);
        let outgoing = encoding::encode(settings, message, Some(&id), max_payload).ok()?;
        bytes += outgoing.size;
        // Another subject could be another stream's.
        (subject.as_deref() == Ok(&outgoing.subject) && bytes <= fast_ingest::MAX_BYTES)
            .then_some((outgoing, id))
    }));
    let sent_at = Instant::now().into_std();
    if run.len() >= fast_ingest::MIN_MESSAGES
        && let Some(stored) = fast_ingest::publish(connection, &run).await?
        && let Some(oldest) = rest.take(stored.count).map(|message| message.time).min()
    {
        let (_, id) = run.swap_remove(stored.count - 1);
        sink.receipts.record(stored.place, id, sent_at, oldest, stored.is_duplicate);
        return Ok((indexes[1], stored.count));
    }
    Ok((indexes[1], 0))
}

/// The `Nats-Msg-Id` by which the stream recognises a duplicate.
fn deduplication_id(message: &Message, sink: &str) -> String {
    let Message { id, shard, seq, generation, .. } = message;
    format!("{id}.{shard}.{seq}.{generation}.{sink}")
}
