//! One shard's rows for one sink, in an order that is right for every channel.
//!
//! A feed starts by polling the table. In logical mode it then moves to the WAL (see [`handover`])
//! and comes back whenever its queue overflows, the replication connection breaks, or the WAL lags
//! behind the table. The cursor is the same throughout, and drops whatever comes twice.

mod budget;
mod handover;
mod wal;
mod walsender;
mod watcher;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
pub(crate) use budget::Budget;
use handover::Handover;
use pgcourier_sinks::Message;
use tokio::sync::OwnedSemaphorePermit;
use wal::{Subscription, Wal};
pub(crate) use walsender::check_logical;
use watcher::{Poller, Watcher};

use crate::config::Source;
use crate::cursor::{Cursor, Seq, Suspects};
use crate::postgres::Pool;
use crate::store::{Shard, stream};

/// How often `pg_locks` is asked about holes. Most holes fill sooner, and never need it.
const SUSPECT_INTERVAL: Duration = Duration::from_millis(250);
/// How often a feed on the WAL checks that the table has nothing that the WAL should have brought.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);

/// What all feeds of a session share.
pub(crate) struct Sources {
    pub(crate) pool: Arc<Pool>,
    pub(crate) settings: Source,
    watcher: Watcher,
    wal: Wal,
}

impl Sources {
    pub(crate) fn new(pool: Arc<Pool>, settings: Source, shards: usize) -> Self {
        Self { pool, settings, watcher: Watcher::new(shards), wal: Wal::new(shards) }
    }

    /// Keeps the watcher's connection, and in logical mode the walsender's, going for ever.
    pub(crate) async fn run(&self) {
        let wal = async {
            if self.settings.logical {
                walsender::run(&self.pool, &self.wal).await;
            }
        };
        tokio::join!(self.watcher.run(&self.pool, self.settings, &self.wal), wal);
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
}

struct Streaming {
    subscription: Subscription,
    audit_at: tokio::time::Instant,
    /// The table's highest `seq` at the last audit.
    head: Seq,
}

impl Feed {
    pub(crate) fn new(sources: Arc<Sources>, budget: Budget, shard: Shard, cursor: Cursor) -> Self {
        let (suspects, _wants_wal) = (Suspects::default(), sources.wal.wanted.subscribe());
        let reader = Reader {
            sources,
            budget,
            shard,
            cursor,
            suspects,
            observed: Instant::now(),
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
        })
    }

    async fn poll(&mut self, state: &mut Polling) -> Result<(Batch, Option<Mode>)> {
        if state.caught_up {
            tokio::select! {
                () = state.poller.news(self.cursor.has_holes()) => {}
                () = state.handover.due(&self.sources.wal) => {}
            }
        }
        self.observe().await?;
        let ready = state.caught_up
            && state.handover.advance(&self.sources, &self.budget, self.shard).await?;
        let bytes = state.oversized.unwrap_or(self.budget.batch_bytes);
        let mut memory = self.budget.reserve(bytes).await?;
        state.poller.forget_news();
        let rows = self.sources.settings.batch_size;
        let page = stream::read(&self.sources.pool, self.shard, &self.cursor, rows, bytes).await?;
        drop(memory.split(memory.num_permits().saturating_sub(page.bytes)));
        (state.caught_up, state.oversized) = (page.reached == Seq::MAX, page.oversized);
        let batch =
            self.batch(page.messages, page.reached.min(self.suspects.settled()), Some(memory));
        let subscription = if ready && state.caught_up { state.handover.finish() } else { None };
        let audit_at = tokio::time::Instant::now() + AUDIT_INTERVAL;
        Ok((
            batch,
            subscription
                .map(|subscription| Mode::Streaming(Streaming { subscription, audit_at, head: 0 })),
        ))
    }

    async fn stream(&mut self, state: &mut Streaming) -> Result<(Batch, Option<Mode>)> {
        let _ = tokio::time::timeout_at(state.audit_at, state.subscription.ready()).await;
        let Some(taken) = state.subscription.take(self.sources.settings.batch_size) else {
            return Ok((self.batch(Vec::new(), 0, None), Some(self.polling())));
        };
        let mut batch = self.batch(taken.messages, 0, taken.memory);
        if taken.more || state.audit_at > tokio::time::Instant::now() {
            return Ok((batch, None));
        }
        // Both facts are a whole interval old, so a row that they reveal is late.
        let settled = self.suspects.settled();
        if state.head > self.cursor.highest()
            || stream::fills_a_hole(&self.sources.pool, self.shard, &self.cursor, settled).await?
        {
            return Ok((batch, Some(self.polling())));
        }
        batch.settled = settled;
        self.observe().await?;
        state.head = self.sources.watcher.head(self.shard);
        state.audit_at = tokio::time::Instant::now() + AUDIT_INTERVAL;
        Ok((batch, None))
    }

    async fn observe(&mut self) -> Result<()> {
        if self.cursor.has_holes() && self.observed.elapsed() >= SUSPECT_INTERVAL {
            let holders = stream::holders(&self.sources.pool, self.shard).await?;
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
