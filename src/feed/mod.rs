//! One shard's rows for one sink, in an order that is right for every channel.
//!
//! A feed starts by polling the table. In logical mode it then moves to the WAL (see [`handover`])
//! and comes back whenever its queue overflows, the replication connection breaks, or the WAL lags
//! behind the table. The cursor is the same throughout, and drops whatever comes twice.

mod budget;
mod handover;
mod pace;
mod polling;
mod reshard;
mod settings;
mod shared;
mod streaming;
mod wakeup;
mod wal;
mod walsender;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub(crate) use budget::Budget;
use pgcourier_sinks::Message;
use polling::Polling;
use reshard::ReshardGate;
use shared::SharedRead;
use streaming::Streaming;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use wal::Wal;
pub(crate) use walsender::check_logical;
use watcher::Watcher;

use crate::cursor::{Cursor, FeedMode, InFlight, Seq};
use crate::postgres::Pool;
use crate::store::{Layout, Shard, stream};
pub(crate) use settings::Settings;

/// How often `pg_locks` is asked about holes. Most holes fill sooner, and never need it.
const IN_FLIGHT_INTERVAL: Duration = Duration::from_millis(250);

/// What all feeds of a session share.
pub(crate) struct Feeds {
    pub(crate) pool: Arc<Pool>,
    pub(crate) layout: Layout,
    pub(crate) settings: Settings,
    shared: Vec<SharedRead>,
    watcher: Watcher,
    wal: Wal,
}

impl Feeds {
    pub(crate) fn new(pool: Arc<Pool>, layout: Layout, settings: Settings, shards: usize) -> Self {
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
    pub(crate) mode: FeedMode,
    /// Whether the read was full, so that another follows at once.
    pub(crate) more: bool,
    /// Their share of the sink's memory.
    pub(crate) memory: Option<OwnedSemaphorePermit>,
}

pub(crate) struct Feed {
    reader: Reader,
    mode: Mode,
    /// The last batch's [`Batch::more`].
    promised_more: bool,
}

struct Reader {
    feeds: Arc<Feeds>,
    budget: Budget,
    shard: Shard,
    cursor: Cursor,
    in_flight: InFlight,
    observed: Instant,
    gate: ReshardGate,
    _wants_wal: tokio::sync::watch::Receiver<()>,
}

enum Mode {
    Polling(Polling),
    Streaming(Streaming),
}

impl Feed {
    /// Only a feed for a `sink` keeps channels in order across a reshard.
    pub(crate) fn new(
        feeds: Arc<Feeds>,
        budget: Budget,
        sink: Option<String>,
        shard: Shard,
        cursor: Cursor,
    ) -> Self {
        let (in_flight, _wants_wal) = (InFlight::default(), feeds.wal.wanted.subscribe());
        let reader = Reader {
            feeds,
            budget,
            shard,
            cursor,
            in_flight,
            observed: Instant::now(),
            gate: ReshardGate::new(sink),
            _wants_wal,
        };
        Self { mode: Polling::start(&reader), reader, promised_more: false }
    }

    /// Waits for rows, for holes to be given up, for a change of mode, or for a backlog's end.
    pub(crate) async fn next(&mut self) -> Result<Batch> {
        loop {
            let (mut batch, next_mode) = match &mut self.mode {
                Mode::Polling(polling) => self.reader.poll(polling).await?,
                Mode::Streaming(streaming) => self.reader.stream(streaming).await?,
            };
            let closed_gaps = self.reader.cursor.close_gaps(batch.settled);
            let moved = next_mode.map(|mode| self.mode = mode).is_some();
            if let Mode::Streaming(_) = self.mode {
                batch.mode = FeedMode::Logical;
            }
            let caught_up = self.promised_more && !batch.more;
            if closed_gaps || moved || caught_up || !batch.messages.is_empty() {
                self.promised_more = batch.more;
                return Ok(batch);
            }
        }
    }
}

impl Reader {
    fn has_late_commits(&self) -> bool {
        matches!(self.feeds.layout, Layout::Courier)
    }

    async fn observe(&mut self) -> Result<()> {
        if self.has_late_commits()
            && self.cursor.has_gaps()
            && self.observed.elapsed() >= IN_FLIGHT_INTERVAL
        {
            let holders = stream::holders(&self.feeds.pool, &self.feeds.layout, self.shard).await?;
            self.in_flight.observe(self.cursor.highest(), &holders);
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
        Batch { messages, settled, mode: FeedMode::Polling, more: false, memory }
    }
}
