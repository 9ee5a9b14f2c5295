//! Reading one shard's rows for one sink, in an order that is right for every channel.
//!
//! A feed starts by polling the table. In logical mode it then moves to the WAL (see [`handover`]).
//! It goes back to polling whenever its queue overflows, the replication connection breaks, or the
//! WAL falls behind the table. One cursor serves both ways, and drops any row that comes twice.

mod batch;
mod budget;
mod feeds;
mod handover;
mod large_rows;
mod pace;
mod polling;
mod reader;
mod reshard;
mod settings;
mod shared;
mod streaming;
mod wakeup;
mod wal;
mod walsender;
mod watcher;

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
pub(crate) use batch::{Batch, Batches};
pub(crate) use budget::Budget;
pub(crate) use feeds::Feeds;
pub(crate) use large_rows::{LargePermit, LargeRows};
use polling::Polling;
use reader::Reader;
pub(crate) use reshard::ReshardGate;
pub(crate) use settings::Settings;
use streaming::Streaming;
pub(crate) use walsender::check_logical;

use crate::cursor::{Cursor, FeedMode, Shard};

pub(crate) struct Feed {
    reader: Reader,
    mode: Mode,
    /// The last batch's [`Batch::more`].
    promised_more: bool,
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
        let gate = if sink.is_some() { ReshardGate::closed() } else { ReshardGate::open() };
        let reader = Reader::new(feeds, budget, sink.unwrap_or_default(), gate, shard, cursor);
        Self { mode: Mode::Polling(Polling::new(&reader)), reader, promised_more: false }
    }

    /// Also returns the mode to continue in, if that changes.
    async fn step(&mut self) -> Result<(Batch, Option<Mode>)> {
        match &mut self.mode {
            Mode::Polling(polling) => {
                let (batch, subscription) = polling.step(&mut self.reader).await?;
                Ok((batch, subscription.map(Streaming::new).map(Mode::Streaming)))
            }
            Mode::Streaming(streaming) => {
                let (batch, flow) = streaming.step(&mut self.reader).await?;
                Ok((batch, flow.is_break().then(|| Mode::Polling(Polling::new(&self.reader)))))
            }
        }
    }
}

#[async_trait]
impl Batches for Feed {
    async fn next(&mut self) -> Result<Batch> {
        loop {
            let (mut batch, next_mode) = self.step().await?;
            let closed_gaps = self.reader.cursor.close_gaps(batch.settled);
            let changed_mode = next_mode.map(|mode| self.mode = mode).is_some();
            if let Mode::Streaming(_) = self.mode {
                batch.mode = FeedMode::Logical;
            }
            let caught_up = self.promised_more && !batch.more;
            let has_news = closed_gaps || changed_mode || caught_up || batch.precedes_large_row;
            if has_news || !batch.messages.is_empty() {
                self.promised_more = batch.more;
                return Ok(batch);
            }
        }
    }
}
