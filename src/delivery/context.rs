//! What the leader of a shard is given to work with.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use pgcourier_sinks::Message;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::sink_state::SinkState;
use crate::cursor::{Cursor, FeedMode, Seq, SeqSet, Shard};
use crate::feed::Batches;
use crate::leadership::{Signals, Trouble};
use crate::store::cursors::TermStart;
use crate::store::dead_letters::DeadLetterStore;
use crate::store::read::Rows;
use crate::store::replay::Replay;
use crate::tick::Ticks;

/// The error when the database has begun another term.
pub(super) const SUPERSEDED: &str = "the cursor was changed by someone else";

/// One shard of one sink, for as long as this process holds its lock.
pub(crate) struct ShardContext {
    pub(crate) sink: Arc<SinkState>,
    pub(crate) shard: Shard,
    pub(crate) installation: Uuid,
    pub(crate) store: Arc<dyn ShardStore>,
    pub(crate) dead_letters: Box<dyn DeadLetterStore>,
    /// The most messages in a merged batch, and the most dead letters or deferred rows to read at a time.
    pub(crate) batch_size: usize,
    pub(crate) ticks: Ticks,
    /// Cancelled when the shard is to be handed over.
    pub(crate) drain: CancellationToken,
    /// How long the batch in flight may then still take.
    pub(crate) drain_timeout: Duration,
}

/// The database's side of one shard of one sink: its lock, its rows and its cursor.
#[async_trait]
pub(crate) trait ShardStore: Send + Sync {
    fn signals(&self) -> &Signals;

    /// Whether the lease is still valid, so that no other relay can have taken over the shard.
    fn has_lease(&self) -> bool;

    /// Writes the last checkpoint, and begins a term that is higher than both the last one and
    /// `above`. `copied` says that a broker will keep a copy of the cursor.
    async fn begin_term(&self, above: i64, copied: bool) -> Result<TermStart>;

    /// Records that the shard was claimed in the broker under `key`, and whether the broker had nothing
    /// there. Returns true if that shows that the broker has lost its data.
    async fn note_claim(&self, key: &str, was_empty: bool) -> Result<bool>;

    /// The rows that `cursor` does not cover, now and as they commit.
    fn feed(&self, cursor: Cursor) -> Box<dyn Batches>;

    /// Up to this many `rows`, and about this many `bytes`, of those that are pending for `cursor`.
    async fn read(&self, cursor: &Cursor, rows: usize, bytes: usize) -> Result<Rows>;

    /// The `seq` and `id` of the first visible row that is pending for `cursor`.
    async fn first_pending(&self, cursor: &Cursor) -> Result<Option<(Seq, Uuid)>>;

    /// Schedules `cursor` to be stored under the current term.
    fn checkpoint(&self, cursor: &Cursor, mode: FeedMode);

    /// Stores the last checkpoint now.
    async fn flush(&self) -> Result<()>;

    /// Adds to the count that `status` shows.
    fn count_delivered(&self, messages: usize);

    /// Whether this relay has delivered nothing to the sink yet, and another relay could lead instead.
    fn is_unproven(&self) -> bool;

    /// Sets or clears the error that `status` shows.
    fn report(&self, trouble: Option<Trouble<'_>>);

    /// Pauses the whole sink, on every relay.
    async fn pause_sink(&self, reason: &str) -> Result<()>;

    /// Checks for erasures now, and signals [`Signals::rows_erased`] if there is a new one.
    async fn look_for_erasures(&self) -> Result<()>;

    /// The replay that was started last.
    async fn replay(&self) -> Result<Replay>;

    /// Sets the replay's [`remaining`](Replay::remaining) rows, after the cursor has gone back.
    async fn rewind_replay(&self, term: i64, remaining: &SeqSet) -> Result<()>;

    /// The highest `seq` of a message that an operator has discarded, or 0.
    async fn highest_discarded(&self) -> Result<Seq>;

    /// Those of `messages` that an operator has discarded.
    async fn discarded_among(&self, messages: &[Message]) -> Result<HashSet<Seq>>;

    /// Starts or cancels a replay, if a command has asked for that. If this returns true, the stored
    /// cursor has changed and `term` is over.
    async fn apply_replay_request(&self, term: i64) -> Result<bool>;
}

impl ShardContext {
    pub(super) fn sink_name(&self) -> &str {
        &self.sink.config.name
    }
}

impl dyn ShardStore {
    /// Call before every call to the sink: a process that was frozen may have lost its lease without
    /// having noticed.
    pub(super) fn require_lease(&self) -> Result<()> {
        ensure!(self.has_lease(), "the lease has run out");
        Ok(())
    }
}
