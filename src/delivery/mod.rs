//! Getting one shard's batches into one sink.
//!
//! The cursor here covers only what the sink acknowledged, what was parked, and what the sink does
//! not select. Holds are looked up when sending, not when reading, and are never kept in memory.

mod once;
mod outlet;
mod release;
mod round;
mod staging;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use anyhow::{Result, anyhow};
use outlet::Writer;
use pgcourier_sinks::{Message, Rejection};
use round::SendResult;
use staging::Staged;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::config::OnReject;
use crate::cursor::{Cursor, FeedMode, SHARD_MAP_SHIFT, Seq};
use crate::feed::{Batch, Budget, Feeds};
use crate::leadership::{Lock, Parked, Term};
use crate::metrics::Meters;
use crate::registry::BuiltSink;
use crate::retry::{Alarm, Retry};
use crate::store::dead_letters::Letters;
use crate::store::replay::Replay;
use crate::store::row;
use crate::telemetry::Telemetry;

/// So many of a sink's shards may have a batch of dead letters in memory. A larger letter takes all turns.
const RELEASE_TURNS: u32 = 8;

/// What all shards of a sink share, for as long as the process runs.
pub(crate) struct SinkState {
    pub(crate) config: BuiltSink,
    pub(crate) budget: Budget,
    pub(crate) alarm: Alarm,
    pub(crate) meters: Meters,
    telemetry: Option<Telemetry>,
    releasing: Semaphore,
}

impl SinkState {
    pub(crate) fn new(
        config: BuiltSink,
        budget: Budget,
        meters: Meters,
        telemetry: Option<Telemetry>,
    ) -> Self {
        let alarm = Alarm::new(format!("sink {}", config.name));
        Self {
            config,
            budget,
            alarm,
            meters,
            telemetry,
            releasing: Semaphore::new(RELEASE_TURNS as usize),
        }
    }
}

/// What a shard's leader works with, across terms.
pub(crate) struct ShardContext {
    pub(crate) sink: Arc<SinkState>,
    pub(crate) lock: Arc<Lock>,
    pub(crate) feeds: Arc<Feeds>,
    pub(crate) installation: Uuid,
    /// Cancelled when the shard is to be handed over.
    pub(crate) drain: CancellationToken,
    /// The `seq` of the last message that stopped the shard under `on_reject = "stop"`, or 0.
    pub(crate) stopped_by: AtomicI64,
    /// The highest `seq` sent since messages were staged that are not yet committed, or 0.
    pub(crate) at_stake: AtomicI64,
}

impl ShardContext {
    fn letters(&self) -> Letters<'_> {
        Letters { pool: &self.feeds.pool, sink: &self.lock.sink, shard: self.lock.shard }
    }
}

pub(crate) struct Delivery<'a> {
    post: &'a ShardContext,
    retry: &'a mut Retry,
    pub(crate) term: Term,
    pub(crate) cursor: Cursor,
    outlet: Writer,
    replay: Replay,
    /// While false, no batch pays for looking up holds.
    has_letters: bool,
    /// The era of the latest batch; a reshard begins a new one.
    era: Seq,
    staged: Option<Staged>,
    /// What was at stake when the last term ended.
    staged_in_vain: Seq,
}

impl<'a> Delivery<'a> {
    /// Begins a term and finds the cursor to go on from.
    pub(crate) async fn begin(post: &'a ShardContext, retry: &'a mut Retry) -> Result<Self> {
        let (term, cursor, outlet) = Writer::open(post).await?;
        let replay = Replay::load(&post.feeds.pool, &post.lock.sink, post.lock.shard).await?;
        Ok(Self {
            has_letters: post.letters().any().await?,
            era: 0,
            staged: None,
            staged_in_vain: post.at_stake.load(Ordering::Relaxed),
            replay,
            post,
            retry,
            term,
            cursor,
            outlet,
        })
    }

    /// Delivers or parks every message of `batch` and checkpoints, or else [stages](staging) it.
    pub(crate) async fn deliver(&mut self, batch: Batch) -> Result<()> {
        let Batch { mut messages, settled, mode, more, memory: _memory } = batch;
        if messages.is_empty() {
            self.commit_staged().await?;
            self.cursor.close_gaps(settled);
            self.term.checkpoint(&self.cursor, mode);
            return Ok(());
        }
        let post = self.post;
        // By now the earlier eras' leaders have parked all that they ever will.
        let era =
            messages.iter().map(|message| message.seq >> SHARD_MAP_SHIFT).max().unwrap_or_default();
        if std::mem::replace(&mut self.era, era) != era {
            self.has_letters = post.letters().any().await?;
        }
        let is_unwanted = |message: &mut Message| {
            !post.sink.config.route.selects(message) || self.replay.passes_over(message)
        };
        for unwanted in messages.extract_if(.., is_unwanted) {
            self.cursor.accept(unwanted.seq, unwanted.id);
        }
        messages.iter_mut().for_each(|message| self.decorate(message));
        if self.has_letters {
            let parked = post.letters().parked(&messages).await?;
            for letter in messages.extract_if(.., |message| parked.contains(&message.seq)) {
                self.cursor.accept(letter.seq, letter.id);
            }
        }
        // A message that has stopped the shard goes alone, so that nothing passes it.
        let stopped_by = post.stopped_by.load(Ordering::Relaxed);
        if let Some(at) = messages.iter().position(|message| message.seq == stopped_by) {
            for count in [at, 1].into_iter().filter(|count| *count > 0) {
                self.send_all(messages.drain(..count).collect(), 0, mode).await?;
            }
        } else if more && self.stage(&mut messages, mode).await? {
            messages.iter().for_each(|message| _ = self.cursor.accept(message.seq, message.id));
            self.cursor.close_gaps(settled);
            return Ok(());
        }
        self.send_all(messages, settled, mode).await
    }

    async fn send_all(
        &mut self,
        mut messages: Vec<Message>,
        settled: Seq,
        mode: FeedMode,
    ) -> Result<()> {
        if self.has_letters {
            self.park(&mut messages, Vec::new()).await?;
        }
        loop {
            let SendResult { delivered, rejected } =
                self.offer(&mut messages, Goal::Advance { settled }).await?;
            delivered.iter().for_each(|message| _ = self.cursor.accept(message.seq, message.id));
            if rejected.is_empty() && messages.is_empty() {
                break;
            }
            // A once-only sink has stored nothing yet of what the cursor has taken in.
            if matches!(self.outlet, Writer::AtLeastOnce(_)) {
                self.term.checkpoint(&self.cursor, mode);
            }
            self.reject(&mut messages, rejected).await?;
        }
        self.cursor.close_gaps(settled);
        self.term.checkpoint(&self.cursor, mode);
        Ok(())
    }

    /// Does with `rejected` as `on_reject` says. `messages` are the rest of their batch.
    async fn reject(
        &mut self,
        messages: &mut Vec<Message>,
        rejected: Vec<(Message, Rejection)>,
    ) -> Result<()> {
        match rejected.first() {
            Some(first) if self.post.sink.config.on_reject == OnReject::Stop => {
                Err(self.stop(first))
            }
            Some(_) => self.park(messages, rejected).await,
            None => Ok(()),
        }
    }

    /// The error ends the term, which frees the batch's memory until the next try.
    fn stop(&self, (message, rejection): &(Message, Rejection)) -> anyhow::Error {
        self.post.stopped_by.store(message.seq, Ordering::Relaxed);
        let Message { shard, id, channel, .. } = message;
        anyhow!(
            "shard {shard} is stopped by message {id} on channel {channel:?}: {}; mend the cause, or \
             set on_reject to \"hold\" or \"skip\"",
            rejection.reason
        )
    }

    fn decorate(&self, message: &mut Message) {
        self.post.sink.config.route.decorate(message);
        if self.replay.spans(message.seq) {
            message.generation = self.term.generation;
        }
    }

    /// Parks `rejected`, and takes out of `messages` and parks all that must wait behind a letter.
    async fn park(
        &mut self,
        messages: &mut Vec<Message>,
        rejected: Vec<(Message, Rejection)>,
    ) -> Result<()> {
        let holds = self.post.sink.config.on_reject == OnReject::Hold;
        let mut held = match rejected.is_empty() {
            true => self.post.letters().holds(messages).await?,
            false => Default::default(),
        };
        let mut letters = Vec::new();
        let mut copies = self.post.feeds.layout.centrifugo().map(|_| Vec::new());
        let mut set_aside = |message: &Message| {
            self.cursor.accept(message.seq, message.id);
            copies.iter_mut().for_each(|copies| copies.push(row::copy_of(message)));
        };
        for (message, rejection) in rejected {
            set_aside(&message);
            let waits = held.contains_key(&message.channel);
            if !waits {
                let (sink, channel) = (self.post.lock.sink.as_str(), message.channel.as_str());
                tracing::warn!(sink, channel, id = %message.id, reason = rejection.reason, holds, "parked a rejected message");
            }
            letters.push(Parked {
                seq: message.seq,
                holds,
                rejection: (!waits).then_some(rejection),
            });
            if holds {
                held.entry(message.channel).or_insert(message.seq);
            }
        }
        // After a crash a batch can also hold messages from before the first letter.
        let waits = |message: &mut Message| {
            held.get(&message.channel).is_some_and(|first| message.seq >= *first)
        };
        for message in messages.extract_if(.., waits) {
            set_aside(&message);
            letters.push(Parked { seq: message.seq, holds: true, rejection: None });
        }
        if !letters.is_empty() {
            self.term.park(&letters, copies.map(Into::into)).await?;
            self.post.sink.meters.parked.inc_by(letters.len() as u64);
            self.has_letters = true;
        }
        Ok(())
    }
}

/// What delivering some messages achieves, for a once-only sink to store with them.
#[derive(Clone, Copy)]
enum Goal {
    /// The cursor takes them in, and gives up its holes up to `settled`.
    Advance { settled: Seq },
    /// They are dead letters, below the cursor.
    Release,
}
