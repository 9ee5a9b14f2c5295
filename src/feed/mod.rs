//! One shard's rows for one sink, in an order that is right for every channel.
//!
//! A feed starts by polling the table. In logical mode it then moves to the WAL (see [`handover`])
//! and comes back whenever its queue overflows, the replication connection breaks, or the WAL lags
//! behind the table. The cursor is the same throughout, and drops whatever comes twice.

mod budget;
mod era;
mod handover;
mod shared;
mod wal;
mod walsender;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub(crate) use budget::Budget;
use era::Gate;
use handover::Handover;
use pgcourier_sinks::Message;
use shared::SharedRead;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use wal::{Subscription, Wal};
pub(crate) use walsender::check_logical;
use watcher::{Poller, Watcher};

use crate::config::Source;
use crate::cursor::{Cursor, Seq, Suspects};
use crate::postgres::Pool;
use crate::store::{Layout, Shard, stream};

/// How often `pg_locks` is asked about holes. Most holes fill sooner, and never need it.
const SUSPECT_INTERVAL: Duration = Duration::from_millis(250);
/// How often a feed on the WAL checks that the table has nothing that the WAL should have brought.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);

/// What all feeds of a session share.
pub(crate) struct Sources {
    pub(crate) pool: Arc<Pool>,
    pub(crate) layout: Layout,
    pub(crate) settings: Source,
    shared: Vec<SharedRead>,
    watcher: Watcher,
    wal: Wal,
}

impl Sources {
    pub(crate) fn new(pool: Arc<Pool>, layout: Layout, settings: Source, shards: usize) -> Self {
        let shared = (0..shards).map(|_| SharedRead::default()).collect();
        Self {
            pool,
            layout,
            settings,
            shared,
            watcher: Watcher::new(shards),
            wal: Wal::new(shards),
        }
    }

    /// Keeps the watcher's connection, and in logical mode the walsender's, going for ever.
    pub(crate) async fn run(&self) {
        let wal = async {
            if self.settings.logical {
                walsender::run(&self.pool, &self.layout, &self.wal).await;
            }
        };
        tokio::join!(self.watcher.run(self), wal);
    }
}

/// Messages in delivery order.
pub(crate) struct Batch {
    pub(crate) messages: Vec<Message>,
    /// Once they are delivered, the holes up to this are known to be empty for good.
    pub(crate) settled: Seq,
    pub(crate) from_wal: bool,
    /// Their share of the sink's memory.
    pub(crate) memory: Option<OwnedSemaphorePermit>,
}

pub(crate) struct Feed {
    reader: Reader,
    mode: Mode,
}

struct Reader {
    sources: Arc<Sources>,
    budget: Budget,
    shard: Shard,
    cursor: Cursor,
    suspects: Suspects,
    observed: Instant,
    gate: Gate,
    _wants_wal: tokio::sync::watch::Receiver<()>,
}

enum Mode {
    Polling(Polling),
    Streaming(Streaming),
}

struct Polling {
    poller: Poller,
    handover: Handover,
    caught_up: bool,
    /// The size of the next row, when it needs more memory than a batch has.
    oversized: Option<usize>,
    /// Fewer than a batch's while rows are large, so that the server does not fetch them in vain.
    rows: usize,
}

struct Streaming {
    subscription: Subscription,
    audit_at: Instant,
    /// The table's highest `seq` at the last audit.
    head: Seq,
}

impl Feed {
    /// Only a feed for a `sink` keeps channels in order across a reshard.
    pub(crate) fn new(
        sources: Arc<Sources>,
        budget: Budget,
        sink: Option<String>,
        shard: Shard,
        cursor: Cursor,
    ) -> Self {
        let (suspects, _wants_wal) = (Suspects::default(), sources.wal.wanted.subscribe());
        let reader = Reader {
            sources,
            budget,
            shard,
            cursor,
            suspects,
            observed: Instant::now(),
            gate: Gate::new(sink),
            _wants_wal,
        };
        Self { mode: reader.polling(), reader }
    }

    /// Waits for rows, for holes to be given up, or for a change of mode.
    pub(crate) async fn next(&mut self) -> Result<Batch> {
        loop {
            let (mut batch, next_mode) = match &mut self.mode {
                Mode::Polling(polling) => self.reader.poll(polling).await?,
                Mode::Streaming(streaming) => self.reader.stream(streaming).await?,
            };
            let gave_up = self.reader.cursor.give_up(batch.settled);
            let moved = next_mode.map(|mode| self.mode = mode).is_some();
            batch.from_wal = matches!(self.mode, Mode::Streaming(_));
            if gave_up || moved || !batch.messages.is_empty() {
                return Ok(batch);
            }
        }
    }
}

impl Reader {
    fn polling(&self) -> Mode {
        let poller = self.sources.watcher.poller(self.shard);
        Mode::Polling(Polling {
            poller,
            handover: Handover::default(),
            caught_up: false,
            oversized: None,
            rows: self.sources.settings.batch_size,
        })
    }

    async fn poll(&mut self, state: &mut Polling) -> Result<(Batch, Option<Mode>)> {
        if state.caught_up {
            tokio::select! {
                () = state.poller.news(self.cursor.has_holes()) => {}
                () = state.handover.due(&self.sources.wal) => {}
            }
        }
        self.gate.wait(&self.sources.pool).await?;
        self.observe().await?;
        let ready = state.caught_up
            && state.handover.advance(&self.sources, &self.budget, self.shard).await?;
        let bytes = state.oversized.unwrap_or(self.budget.batch_bytes);
        let mut memory = self.budget.reserve(bytes).await?;
        state.poller.forget_news();
        let (mut page, began) = self.read(state, bytes, ready).await?;
        drop(memory.split(memory.num_permits().saturating_sub(page.bytes)));
        let rows = if page.bytes >= bytes { 2 * page.messages.len() } else { 2 * state.rows };
        state.rows = rows.min(self.sources.settings.batch_size);
        if let Some(last) = self.gate.cut(&mut page.messages) {
            (page.reached, page.oversized) = (last, None);
        }
        (state.caught_up, state.oversized) = (page.reached == Seq::MAX, page.oversized);
        let settled = match self.has_late_commits() {
            true if began >= self.observed => self.suspects.settled(),
            true => 0,
            false => Seq::MAX,
        };
        let batch = self.batch(page.messages, page.reached.min(settled), Some(memory));
        let subscription = if ready && state.caught_up { state.handover.finish() } else { None };
        let audit_at = Instant::now() + AUDIT_INTERVAL;
        Ok((
            batch,
            subscription
                .map(|subscription| Mode::Streaming(Streaming { subscription, audit_at, head: 0 })),
        ))
    }

    /// Also returns when the read began. Unless it must be `fresh`, another sink's will do.
    async fn read(
        &self,
        state: &Polling,
        bytes: usize,
        fresh: bool,
    ) -> Result<(stream::Page, Instant)> {
        let Sources { pool, layout, watcher, shared, .. } = &*self.sources;
        let (began, others) = (Instant::now(), watcher.pollers(self.shard).saturating_sub(1));
        let read = stream::read(pool, layout, self.shard, &self.cursor, state.rows, bytes);
        match state.caught_up && !fresh && others > 0 {
            true => {
                shared[self.shard as usize]
                    .get(&self.cursor, || watcher.ticks(), others, read)
                    .await
            }
            false => Ok((read.await?, began)),
        }
    }

    async fn stream(&mut self, state: &mut Streaming) -> Result<(Batch, Option<Mode>)> {
        let _ = tokio::time::timeout_at(state.audit_at, state.subscription.ready()).await;
        let Some(mut taken) = state.subscription.take(self.sources.settings.batch_size) else {
            return Ok((self.batch(Vec::new(), 0, None), Some(self.polling())));
        };
        if self.gate.cut(&mut taken.messages).is_some() {
            return Ok((self.batch(taken.messages, 0, taken.memory), Some(self.polling())));
        }
        let settled = if self.has_late_commits() { 0 } else { Seq::MAX };
        let mut batch = self.batch(taken.messages, settled, taken.memory);
        if taken.more || state.audit_at > Instant::now() {
            return Ok((batch, None));
        }
        // Both facts are a whole interval old, so a row that they reveal is late.
        let settled = self.suspects.settled();
        if state.head > self.cursor.highest()
            || stream::fills_a_hole(&self.sources.pool, self.shard, &self.cursor, settled).await?
        {
            return Ok((batch, Some(self.polling())));
        }
        batch.settled = batch.settled.max(settled);
        self.observe().await?;
        state.head = self.sources.watcher.head(self.shard);
        state.audit_at = Instant::now() + AUDIT_INTERVAL;
        Ok((batch, None))
    }

    fn has_late_commits(&self) -> bool {
        matches!(self.sources.layout, Layout::Courier)
    }

    async fn observe(&mut self) -> Result<()> {
        if self.has_late_commits()
            && self.cursor.has_holes()
            && self.observed.elapsed() >= SUSPECT_INTERVAL
        {
            let holders =
                stream::holders(&self.sources.pool, &self.sources.layout, self.shard).await?;
            self.suspects.observe(self.cursor.highest(), &holders);
            self.observed = Instant::now();
        }
        Ok(())
    }

    fn batch(
        &mut self,
        mut messages: Vec<Message>,
        settled: Seq,
        memory: Option<OwnedSemaphorePermit>,
    ) -> Batch {
        messages.retain(|message| self.cursor.accept(message.seq, message.id));
        Batch { messages, settled, from_wal: false, memory }
    }
}
