//! The stages in their order, for the length of one term.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use pgcourier_sinks::{Failure, Message, Rejection};
use tokio::time::Instant;

use super::backoff::Backoff;
use super::context::ShardContext;
use super::dead_letters::DeadLetters;
use super::filter::Filter;
use super::progress::Progress;
use super::redelivery::Redelivery;
use super::steps::Step;
use super::writer::{self, Origin, Request, SendResult, Writer};
use crate::cursor::{Cursor, Seq};
use crate::feed::Batch;
use crate::store::cursors::{Term, TermStart};

/// The little that a leader carries from one term to the next, so that a message which ended one
/// term cannot end every later one in the same way.
#[derive(Default)]
pub(super) struct Memory {
    /// For [`DeadLetters`].
    stopped_by: Option<Seq>,
    /// For the transactional writer.
    aborted_through: Seq,
}

pub(super) struct Pipeline<'a, 'shard> {
    shard: &'shard ShardContext,
    backoff: &'a mut Backoff<'shard>,
    term: Term,
    filter: Filter<'a>,
    dead_letters: DeadLetters<'a>,
    writer: Box<dyn Writer + 'a>,
    progress: Progress,
}

impl<'a, 'shard> Pipeline<'a, 'shard> {
    /// Begins a term, and finds the cursor to continue from.
    pub(super) async fn begin(
        shard: &'shard ShardContext,
        backoff: &'a mut Backoff<'shard>,
        memory: &'a mut Memory,
    ) -> Result<Self> {
        let (writer, TermStart { term, cursor, counts }) =
            writer::open(shard, &mut memory.aborted_through).await?;
        Ok(Self {
            filter: Filter::new(&shard.sink.config.route, shard.store.replay().await?),
            dead_letters: DeadLetters::load(shard, term, counts, &mut memory.stopped_by).await?,
            progress: Progress::new(cursor),
            shard,
            backoff,
            term,
            writer,
        })
    }

    pub(super) fn cursor(&self) -> &Cursor {
        self.progress.cursor()
    }

    /// If the writer has a transaction open, when it must be committed. Until then the cursor in
    /// memory is ahead of what the sink has stored, so only [`deliver`](Self::deliver) and
    /// [`commit`](Self::commit) may be called.
    pub(super) fn commit_deadline(&self) -> Option<Instant> {
        self.writer.commit_deadline()
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        self.run_stages(Batch { mode: self.progress.mode(), ..Batch::default() }).await
    }

    /// Delivers or parks every message of `batch`.
    pub(super) async fn deliver(&mut self, mut batch: Batch) -> Result<()> {
        // A message that has stopped the shard is sent alone, so that nothing passes it.
        let stopped_by = self.dead_letters.stopped_by();
        if let Some(at) = batch.messages.iter().position(|message| Some(message.seq) == stopped_by)
        {
            for count in [at, 1] {
                let messages = batch.messages.drain(..count).collect();
                self.run_stages(Batch { messages, mode: batch.mode, ..Batch::default() }).await?;
            }
        }
        self.run_stages(batch).await
    }

    async fn run_stages(&mut self, batch: Batch) -> Result<()> {
        self.progress.begin_batch(&batch);
        let Batch { mut messages, more, memory: _memory, .. } = batch;
        if messages.is_empty() && self.commit_deadline().is_none() {
            self.checkpoint([], true);
            return Ok(());
        }
        let more = more && !messages.is_empty();
        messages.retain(|message| self.filter.selects(message));
        self.dead_letters.hold(&mut messages).await?;
        let rejected = self.transform_and_encode(&mut messages).await?;
        if rejected.is_empty() {
            return self.write(messages, &[], more).await;
        }
        // Say that a step rejects a channel's offset 5. If 5 were parked at once and the sink then
        // failed on 4, a checkpoint could cover 5 but not 4, and a retry of 5 could overtake 4. So
        // what comes before a rejected message is written first, and what comes after it, last.
        let mut behind = take_behind(&rejected, &mut messages);
        let deferred: Vec<_> = seqs(&behind, &rejected).collect();
        if !messages.is_empty() || self.commit_deadline().is_some() {
            self.write(messages, &deferred, false).await?;
        }
        self.dead_letters.reject(rejected, &mut behind).await?;
        self.write(behind, &[], false).await
    }

    /// Takes out of `messages`, and returns in order of `seq`, those that a step rejects.
    async fn transform_and_encode(
        &mut self,
        messages: &mut Vec<Message>,
    ) -> Result<Vec<(Message, Rejection)>> {
        for message in messages.iter_mut().filter(|message| self.filter.is_replayed(message.seq)) {
            message.generation = self.term.generation;
        }
        let (sink, mut rejected) = (&self.shard.sink, Vec::new());
        for step in sink.transforms.iter().chain(&sink.encoder) {
            rejected.extend(self.apply(&**step, messages).await?);
        }
        rejected.sort_by_key(|(message, _)| message.seq);
        Ok(rejected)
    }

    /// Calls `step` until every message has a result, waiting out its outages.
    async fn apply(
        &mut self,
        step: &dyn Step,
        messages: &mut Vec<Message>,
    ) -> Result<Vec<(Message, Rejection)>> {
        let mut results = Vec::with_capacity(messages.len());
        loop {
            match step.apply(&mut messages[results.len()..], &mut results).await {
                Ok(()) => break,
                Err(closed @ Failure::Closed(_)) => bail!(closed),
                // An open transaction blocks the broker's consumers, so it cannot wait for a step.
                Err(failure) if self.commit_deadline().is_some() => bail!(failure),
                Err(failure) => self.backoff.failed(failure.to_string(), true).await?,
            }
        }
        ensure!(results.len() == messages.len(), "a transform or encoder left out a message");
        let rejections = results
            .into_iter()
            .enumerate()
            .filter_map(|(index, result)| Some((index, result.err()?)));
        Ok(writer::take_rejected(messages, rejections.collect()))
    }

    /// The write and checkpoint stages. When this returns, each of `messages` has been sent or parked.
    /// `deferred` are rows of the batch that will be dealt with afterwards. `more` says that another
    /// batch follows at once.
    async fn write(
        &mut self,
        mut messages: Vec<Message>,
        deferred: &[Seq],
        more: bool,
    ) -> Result<()> {
        let mut may_stage = more && !self.dead_letters.any();
        loop {
            let result = self.send(&mut messages, Origin::Stream { deferred, may_stage }).await?;
            let pending = seqs(&messages, &result.rejected).chain(deferred.iter().copied());
            self.checkpoint(pending, result.is_durable);
            if result.rejected.is_empty() && messages.is_empty() {
                return Ok(());
            }
            self.dead_letters.reject(result.rejected, &mut messages).await?;
            may_stage = false;
        }
    }

    /// Advances the cursor, and stores it if the sink has everything that it now covers.
    fn checkpoint(&mut self, pending: impl IntoIterator<Item = Seq>, is_durable: bool) {
        self.progress.advance(pending);
        if is_durable {
            self.shard.store.checkpoint(self.progress.cursor(), self.progress.mode());
        }
    }

    /// Calls the writer until some of `messages` are sent or rejected, and takes those out.
    async fn send(
        &mut self,
        messages: &mut Vec<Message>,
        origin: Origin<'_>,
    ) -> Result<SendResult> {
        loop {
            self.shard.require_lease()?;
            let request =
                Request { origin, progress: &self.progress, counts: self.dead_letters.counts() };
            let result = self.writer.write(messages, request).await?;
            if result.sent.is_empty() && result.rejected.is_empty() && !messages.is_empty() {
                let cause = result.failure.unwrap_or_else(|| {
                    "the sink neither acknowledged nor rejected any message".into()
                });
                self.backoff.failed(cause, true).await?;
                continue;
            }
            if result.is_durable && result.failure.is_none() && result.rejected.is_empty() {
                self.backoff.succeeded();
            }
            self.shard.sink.meters.delivered.inc_by(result.stored as u64);
            self.shard.store.count_delivered(result.stored);
            self.shard.sink.observe_sent(&result.sent);
            return Ok(result);
        }
    }

    /// Handles one batch of the dead letters that are due.
    pub(super) async fn redeliver(&mut self) -> Result<()> {
        let loaded = Redelivery::load(self.shard, &mut self.dead_letters, self.progress.cursor());
        let Some((redelivery, mut messages)) = loaded.await? else { return Ok(()) };
        let rejected = self.transform_and_encode(&mut messages).await?;
        if !rejected.is_empty() {
            let failed = redelivery.rejected_again(rejected, &mut messages);
            self.dead_letters.record_redelivery(&[], &failed).await?;
        }
        while !messages.is_empty() {
            let result = self.send(&mut messages, Origin::DeadLetters).await?;
            let delivered: Vec<_> = seqs(&result.sent, &[]).collect();
            let failed = redelivery.rejected_again(result.rejected, &mut messages);
            self.dead_letters.record_redelivery(&delivered, &failed).await?;
        }
        self.dead_letters.refresh().await
    }

    /// Starts or cancels a replay, if that has been asked for. If so, returns true: the term is over.
    pub(super) async fn apply_replay_request(&mut self) -> Result<bool> {
        // The replay changes the stored cursor, so that has to be up to date. It also makes the broker's
        // copy invalid, which is our only way to notice that the broker has lost messages.
        self.writer.verify().await?;
        self.checkpoint([], true);
        self.shard.store.flush().await?;
        self.shard.store.apply_replay_request(self.term.number).await
    }

    /// Called when the shard has been idle for a while, to notice a sink that has lost messages.
    pub(super) async fn verify(&mut self) -> Result<()> {
        self.writer.verify().await?;
        self.backoff.succeeded();
        Ok(())
    }
}

/// Takes out of `messages` those that come after one of `rejected` on its channel.
fn take_behind(rejected: &[(Message, Rejection)], messages: &mut Vec<Message>) -> Vec<Message> {
    let mut firsts = HashMap::new();
    for (message, _) in rejected {
        firsts.entry(&message.channel).or_insert(message.seq);
    }
    let is_behind = |message: &mut Message| {
        firsts.get(&message.channel).is_some_and(|first| message.seq > *first)
    };
    messages.extract_if(.., is_behind).collect()
}

fn seqs<'a>(
    messages: &'a [Message],
    rejected: &'a [(Message, Rejection)],
) -> impl Iterator<Item = Seq> + 'a {
    messages.iter().chain(rejected.iter().map(|(message, _)| message)).map(|message| message.seq)
}
