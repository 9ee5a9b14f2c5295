//! The stages in their order, for the length of one term.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use anyhow::Result;
use pgcourier_sinks::{Message, Rejection};
use tokio::time::Instant;

use super::backoff::Backoff;
use super::context::ShardContext;
use super::dead_letters::DeadLetters;
use super::deferred::{Deferred, Page};
use super::filter::Filter;
use super::large::{Ended, LargeCalls};
use super::progress::Progress;
use super::redelivery::Redelivery;
use super::refusals::{CallStart, Evidence, Refusals, blame_for};
use super::steps::TakenOut;
use super::turn::{TURN, Turn};
use super::writer::{self, Origin, Request, SendResult, Writer};
use crate::config::OnReject;
use crate::cursor::{Cursor, Seq};
use crate::feed::{Batch, LargePermit};
use crate::store::cursors::{Term, TermStart};

/// How many bytes the steps may add to the messages that one shard sends together.
const MAX_GROWTH: usize = 1 << 20;

/// The little that a leader carries from one term to the next, so that a message which ended one
/// term cannot end every later one in the same way.
#[derive(Default)]
pub(super) struct CarriedOver {
    /// For [`DeadLetters`].
    stopped_by: Option<Seq>,
    /// For the transactional writer.
    aborted_through: Seq,
    refusals: Refusals,
}

pub(super) struct Pipeline<'a, 'shard> {
    shard: &'shard ShardContext,
    backoff: &'a mut Backoff<'shard>,
    term: Term,
    filter: Filter<'a>,
    deferred: Deferred<'shard>,
    large: LargeCalls<'shard>,
    refusals: &'a mut Refusals,
    dead_letters: DeadLetters<'a>,
    writer: Box<dyn Writer + 'a>,
    progress: Progress,
}

impl<'a, 'shard> Pipeline<'a, 'shard> {
    /// Begins a term, and finds the cursor to continue from.
    pub(super) async fn begin(
        shard: &'shard ShardContext,
        backoff: &'a mut Backoff<'shard>,
        carried: &'a mut CarriedOver,
    ) -> Result<Self> {
        let (writer, TermStart { term, cursor, counts }, replay) =
            writer::open(shard, &mut carried.aborted_through).await?;
        // Forget refused messages that the cursor now covers. The sink may have stored one after all, or it
        // was part of a replay that has been cancelled.
        carried.refusals.forget(|seq| cursor.covers(seq));
        // Let the other channels go first, in case it was a retry that ended the last term.
        carried.refusals.pause();
        Ok(Self {
            filter: Filter::load(shard, replay).await?,
            deferred: Deferred::new(shard),
            large: LargeCalls::new(shard),
            refusals: &mut carried.refusals,
            dead_letters: DeadLetters::load(shard, term, counts, &mut carried.stopped_by).await?,
            progress: Progress::new(cursor),
            shard,
            backoff,
            term,
            writer,
        })
    }

    pub(super) fn term(&self) -> i64 {
        self.term.number
    }

    pub(super) fn cursor(&self) -> Cow<'_, Cursor> {
        self.progress.cursor()
    }

    /// If the writer has a transaction open, when it must be committed. Until then the cursor in
    /// memory is ahead of what the sink has stored, so only [`deliver`](Self::deliver) and
    /// [`commit`](Self::commit) may be called.
    pub(super) fn commit_deadline(&self) -> Option<Instant> {
        self.writer.commit_deadline()
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        self.run_stages(Batch { mode: self.progress.mode(), ..Batch::default() }, Turn::Feed).await
    }

    /// Completes what is in flight, before the shard is handed over.
    pub(super) async fn finish(&mut self) -> Result<()> {
        while let Some(ended) = self.large.next().await {
            self.finish_large(ended?).await?;
        }
        self.commit().await
    }

    /// Waits for the outcomes of the messages that the sink is still sending, so that the next leader need not
    /// repeat them. A sink that is failing is not waited for.
    pub(super) async fn finish_pending(&mut self) -> Result<()> {
        while self.refusals.is_empty()
            && let Some(Page { messages, large, memory: _memory, .. }) =
                self.deferred.pending_page(self.refusals).await?
        {
            let batch = Batch { messages, large, mode: self.progress.mode(), ..Batch::default() };
            self.run_in_parts(batch, Turn::Until(Instant::now())).await?;
        }
        Ok(())
    }

    /// Waits for a large message's call to end, if one is going on. It is safe to cancel.
    pub(super) async fn large_call_ended(&mut self) -> Option<Result<Ended>> {
        self.large.next().await
    }

    /// Takes what [`large_call_ended`](Self::large_call_ended) has returned.
    pub(super) async fn finish_large(&mut self, ended: Ended) -> Result<()> {
        self.deferred.call_ended(&ended.message);
        let messages = vec![ended.message];
        self.progress.begin_batch(&Batch {
            messages,
            mode: self.progress.mode(),
            ..Batch::default()
        });
        self.settle_large(ended.result, ended.start).await
    }

    /// Whether there is room to defer the messages of another batch.
    pub(super) fn has_room(&self) -> bool {
        !self.deferred.is_full(self.progress.deferred())
    }

    /// When to call [`deliver_deferred`](Self::deliver_deferred), if anything is deferred.
    pub(super) fn deferred_turn(&self) -> Option<Instant> {
        self.deferred.next_turn(self.refusals, !self.has_room())
    }

    /// Delivers, parks or defers every message of `batch`.
    pub(super) async fn deliver(&mut self, mut batch: Batch) -> Result<()> {
        self.deferred.feed_delivered(batch.more);
        // A message that has stopped the shard is sent alone, so that no later one overtakes it.
        let stopped_by = self.dead_letters.stopped_by();
        if let Some(at) = batch.messages.iter().position(|message| Some(message.seq) == stopped_by)
        {
            for count in [at, 1] {
                let messages = batch.messages.drain(..count).collect();
                let part = Batch { messages, mode: batch.mode, ..Batch::default() };
                self.run_stages(part, Turn::Feed).await?;
            }
        }
        self.run_in_parts(batch, Turn::Feed).await
    }

    /// Gives the deferred channels one turn.
    pub(super) async fn deliver_deferred(&mut self) -> Result<()> {
        let (began, mut total) = (Instant::now(), 0);
        let turn = Turn::Until(began + TURN);
        while self.deferred.ready_at(self.refusals).is_some_and(|at| at <= Instant::now())
            && !turn.is_over()
            && !self.shard.drain.is_cancelled()
            && let Some(page) = self.deferred.next_page(self.refusals).await?
        {
            let Page { messages, has_refused, is_cut_short, large, memory: _memory } = page;
            let read = Vec::from_iter(seqs(&messages, &[]));
            if has_refused {
                self.refusals.retrying();
                self.shard.sink.meters.retries.inc();
            }
            let batch = Batch { messages, large, mode: self.progress.mode(), ..Batch::default() };
            self.run_in_parts(batch, turn).await?;
            if has_refused {
                self.refusals.pause();
            }
            let done = read.iter().filter(|seq| self.progress.is_done(**seq)).count();
            let tried = done + read.iter().filter(|seq| self.refusals.contains(**seq)).count();
            let ran_out = turn.is_over() && tried < read.len();
            self.deferred.resize_pages(read.len(), is_cut_short, ran_out.then_some(tried));
            total += done;
        }
        self.deferred.turn_ended(began, total);
        Ok(())
    }

    /// Splits a batch that encoding would make much larger, as with a schema in every record.
    async fn run_in_parts(&mut self, mut batch: Batch, turn: Turn) -> Result<()> {
        let steps = &self.shard.sink.steps;
        while let Some(count) = MAX_GROWTH.checked_div(steps.growth()).map(|count| count.max(1))
            && count < batch.messages.len()
        {
            let messages = batch.messages.drain(..count).collect();
            self.run_stages(Batch { messages, mode: batch.mode, ..Batch::default() }, turn).await?;
        }
        self.run_stages(batch, turn).await
    }

    async fn run_stages(&mut self, batch: Batch, turn: Turn) -> Result<()> {
        self.progress.begin_batch(&batch);
        let Batch { mut messages, more, large, memory: _memory, .. } = batch;
        if messages.is_empty() && self.commit_deadline().is_none() {
            self.checkpoint([], true);
            return Ok(());
        }
        let more = more && !messages.is_empty();
        self.filter.apply(&mut messages).await?;
        if turn == Turn::Feed && !self.refusals.is_empty() {
            // The sink refused these in an earlier term, so defer them without trying them again now.
            let is_refused = |message: &mut Message| self.refusals.contains(message.seq);
            let refused = messages.extract_if(.., is_refused).collect();
            self.defer(refused);
        }
        if turn == Turn::Feed && messages.len() > 1 {
            // Only the WAL brings a large message among others. It will be read again by itself.
            let large = messages.extract_if(.., |message| self.large.takes(message)).collect();
            self.defer(large);
        }
        self.defer_waiting(&mut messages);
        self.hold(&mut messages).await?;
        let TakenOut { mut rejected, postponed, .. } =
            self.transform_and_encode(&mut messages).await?;
        self.defer(postponed);
        if rejected.is_empty() {
            return match &messages[..] {
                [message] if self.large.takes(message) => self.write_large(message, large).await,
                _ => self.write(messages, &[], more, turn).await,
            };
        }
        // Say that a step rejects a channel's offset 5. If 5 were parked at once and the sink then
        // failed on 4, a checkpoint could cover 5 but not 4, and a retry of 5 could overtake 4. So
        // what comes before a rejected message is written first, and what comes after it, last.
        let mut behind = take_behind(&rejected, &mut messages);
        let later: Vec<_> = seqs(&behind, &rejected).collect();
        if !messages.is_empty() || self.commit_deadline().is_some() {
            self.write(messages, &later, false, turn).await?;
        }
        let waiting = rejected.extract_if(.., |(message, _)| self.deferred.blocks(message));
        let waiting = waiting.map(|(message, _)| message).collect();
        self.defer(waiting);
        self.defer_waiting(&mut behind);
        self.dead_letters.reject(rejected, &mut behind).await?;
        self.write(behind, &[], false, turn).await
    }

    fn defer(&mut self, messages: Vec<Message>) {
        if !messages.is_empty() {
            messages.iter().for_each(|message| self.deferred.add(message));
            self.progress.defer(&messages);
        }
    }

    /// The defer stage: takes out of `messages` those that are behind a deferred one.
    fn defer_waiting(&mut self, messages: &mut Vec<Message>) {
        if !self.deferred.is_empty() {
            let waits = |message: &mut Message| self.deferred.blocks(message);
            let waiting = messages.extract_if(.., waits).collect();
            self.defer(waiting);
        }
    }

    /// The hold stage. A refused message that turns out to be parked stops counting as refused at once, and
    /// not at the checkpoint. Another refusal may end every term before that, and then this message would
    /// be deferred again each time, with its channel behind it.
    async fn hold(&mut self, messages: &mut Vec<Message>) -> Result<()> {
        let mut refused: HashSet<_> =
            seqs(messages, &[]).filter(|seq| self.refusals.contains(*seq)).collect();
        self.dead_letters.hold(messages).await?;
        if !refused.is_empty() {
            seqs(messages, &[]).for_each(|seq| _ = refused.remove(&seq));
            self.refusals.forget(|seq| refused.contains(&seq));
        }
        Ok(())
    }

    async fn transform_and_encode(&mut self, messages: &mut Vec<Message>) -> Result<TakenOut> {
        for message in messages.iter_mut().filter(|message| self.filter.is_replayed(message.seq)) {
            message.generation = self.term.generation;
        }
        // An open transaction blocks the broker's consumers, so it cannot wait for a step.
        let backoff = self.commit_deadline().is_none().then_some(&mut *self.backoff);
        self.shard.sink.steps.apply(messages, backoff).await
    }

    /// The write and checkpoint stages. When this returns, each of `messages` has been sent, parked or
    /// deferred. `later` are rows of the batch that will be dealt with afterwards. `more` says that
    /// another batch follows at once.
    async fn write(
        &mut self,
        mut messages: Vec<Message>,
        later: &[Seq],
        more: bool,
        turn: Turn,
    ) -> Result<()> {
        let (mut may_stage, mut timer) = (more && !self.dead_letters.any(), turn.timer());
        loop {
            let before = messages.len();
            let (mut result, start) =
                self.send(&mut messages, Origin::Stream { pending: later, may_stage }).await?;
            let is_finished = result.rejected.is_empty() && messages.is_empty();
            let pending = seqs(&messages, &result.rejected).chain(later.iter().copied());
            self.checkpoint(pending, result.is_durable);
            if result.is_durable && result.failure.is_none() && result.rejected.is_empty() {
                self.backoff.succeeded(self.refusals.to_report());
            }
            if is_finished {
                return Ok(());
            }
            self.defer_refused(&mut result, start);
            self.defer_waiting(&mut messages);
            if !result.is_durable {
                self.refusals.spare(&messages);
            }
            self.dead_letters.reject(result.rejected, &mut messages).await?;
            // A transaction that was rejected has stored nothing, so it has to be tried again first.
            let is_over = timer.is_over(before - messages.len(), messages.len());
            if result.is_durable && (is_over || self.shard.drain.is_cancelled()) {
                self.defer(std::mem::take(&mut messages));
            }
            may_stage = false;
        }
    }

    /// Like [`write`](Self::write), but if the call is slow, it is left to go on by itself.
    async fn write_large(&mut self, message: &Message, memory: Option<LargePermit>) -> Result<()> {
        if let Some(ended) = self.large.call(message.clone(), memory).await? {
            return self.settle_large(ended.result, ended.start).await;
        }
        self.defer(vec![message.clone()]);
        self.deferred.mark_in_flight(message);
        self.checkpoint([], true);
        Ok(())
    }

    async fn settle_large(&mut self, mut result: SendResult, start: CallStart) -> Result<()> {
        self.count_sent(&result, start);
        self.defer_refused(&mut result, start);
        self.dead_letters.reject(result.rejected, &mut Vec::new()).await?;
        self.checkpoint([], true);
        self.backoff.succeeded(self.refusals.to_report());
        Ok(())
    }

    /// Takes out of the rejected messages, and defers, those that are not known to be at fault.
    fn defer_refused(&mut self, result: &mut SendResult, start: CallStart) {
        for (message, _) in result.rejected.extract_if(.., |(_, it)| it.is_pending()) {
            self.deferred.add_pending(&message);
            self.progress.defer(&[message]);
        }
        let on_reject = self.shard.sink.config.on_reject;
        for (_, rejection) in &mut result.rejected {
            rejection.blame = blame_for(rejection, on_reject, self.shard.store.is_unproven());
        }
        let evidence = Evidence {
            start,
            stored_after: self.shard.sink.meters.delivered.get(),
            last_stored: seqs(&result.sent, &[]).max(),
            // A wrongly blamed message recovers by itself if its channel is held, but not if it is skipped.
            is_strict: on_reject == OnReject::Skip,
        };
        let refused = self.refusals.sort_out(&mut result.rejected, evidence);
        self.defer(refused);
    }

    /// Advances the cursor, and stores it if the sink has everything that it now covers.
    fn checkpoint(&mut self, pending: impl IntoIterator<Item = Seq>, is_durable: bool) {
        self.progress.advance(pending);
        if is_durable {
            self.refusals.forget(|seq| self.progress.is_done(seq));
            self.shard.store.checkpoint(&self.progress.cursor(), self.progress.mode());
        }
    }

    /// Calls the writer until some of `messages` are sent or rejected, and takes those out. Also
    /// returns the start of the last call.
    async fn send(
        &mut self,
        messages: &mut Vec<Message>,
        origin: Origin<'_>,
    ) -> Result<(SendResult, CallStart)> {
        loop {
            self.shard.store.require_lease()?;
            let request =
                Request { origin, progress: &self.progress, counts: self.dead_letters.counts() };
            let start = self.shard.sink.call_begins();
            let result = self.writer.write(messages, request).await?;
            if result.sent.is_empty() && result.rejected.is_empty() && !messages.is_empty() {
                self.backoff.failed(result.why_unsent().into(), true).await?;
                continue;
            }
            self.count_sent(&result, start);
            return Ok((result, start));
        }
    }

    fn count_sent(&self, result: &SendResult, start: CallStart) {
        self.shard.sink.count_stored(start, result.stored);
        self.shard.store.count_delivered(result.stored);
        self.shard.sink.observe_sent(&result.sent);
    }

    /// Handles one batch of the dead letters that are due.
    pub(super) async fn redeliver(&mut self) -> Result<()> {
        let loaded =
            Redelivery::load(self.shard, &mut self.dead_letters, &self.progress, &self.deferred);
        let Some((redelivery, mut messages)) = loaded.await? else { return Ok(()) };
        // Those that are postponed stay due.
        let TakenOut { rejected, omitted, .. } = self.transform_and_encode(&mut messages).await?;
        if !rejected.is_empty() || !omitted.is_empty() {
            let failed = redelivery.rejected_again(rejected, &mut messages);
            self.dead_letters.record_unsent(&omitted, &failed).await?;
        }
        let turn = Turn::Until(Instant::now() + TURN);
        while !messages.is_empty() {
            let (result, _) = self.send(&mut messages, Origin::DeadLetters).await?;
            if result.failure.is_none() && result.rejected.is_empty() {
                self.backoff.succeeded(self.refusals.to_report());
            }
            let delivered: Vec<_> = seqs(&result.sent, &[]).collect();
            let failed = redelivery.rejected_again(result.rejected, &mut messages);
            if !delivered.is_empty() || !failed.is_empty() {
                self.dead_letters.record_redelivery(&delivered, &failed).await?;
            }
            // The others stay due.
            if result.is_durable && (turn.is_over() || self.shard.drain.is_cancelled()) {
                break;
            }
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
        self.backoff.succeeded(self.refusals.to_report());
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
