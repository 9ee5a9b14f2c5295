//! The model database behind the traits that delivery uses.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;
use pgcourier_sinks::{Blame, Message};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::broker::OUTAGE;
use super::database::{Database, ReplayState};
use super::world::{State, World};
use crate::config::OnReject;
use crate::cursor::{Cursor, FeedMode, Seq, SeqSet, Shard};
use crate::delivery::ShardStore;
use crate::feed::{Batch, Batches, ReshardGate};
use crate::leadership::{Signals, Trouble};
use crate::store::cursors::{Checkpoint, TermStart};
use crate::store::dead_letters::{DeadLetter, DeadLetterStore, Due};
use crate::store::read::Rows;
use crate::store::replay::Replay;

/// One relay's hold on one shard's lock.
pub(super) struct Session {
    pub(super) world: Arc<World>,
    pub(super) shard: Shard,
    /// Cancelled when the lock is lost.
    pub(super) lost: CancellationToken,
    pub(super) signals: Signals,
    /// Whether the broker refuses this relay's password.
    pub(super) is_misconfigured: AtomicBool,
    /// Signalled when there is a checkpoint to write.
    pub(super) moved: Notify,
    latest: Mutex<(Checkpoint, bool)>,
    /// As in the real relay, a term does not begin while a checkpoint is being written.
    writing: tokio::sync::Mutex<()>,
}

impl Session {
    pub(super) fn new(world: &Arc<World>, shard: Shard) -> Arc<Self> {
        let (lost, signals, is_misconfigured, moved, latest, writing) = Default::default();
        Arc::new(Self {
            world: world.clone(),
            shard,
            lost,
            signals,
            is_misconfigured,
            moved,
            latest,
            writing,
        })
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.lost.is_cancelled()
    }

    /// As in the real relay, a session that has ended reads nothing, since the database may be another.
    async fn query<T>(&self, query: impl FnOnce(&mut Database) -> T) -> Result<T> {
        self.write(|state| query(&mut state.database)).await
    }

    /// A statement on the connection that holds the lock.
    async fn write<T>(&self, statement: impl FnOnce(&mut State) -> T) -> Result<T> {
        let serve = |state: &mut State| {
            ensure!(self.is_alive(), "the connection that holds the locks was closed");
            Ok(statement(state))
        };
        self.world.call(self.shard, serve).await?
    }

    fn update(&self, change: impl FnOnce(&mut Checkpoint)) {
        let (checkpoint, is_unwritten) = &mut *self.latest.lock();
        change(checkpoint);
        *is_unwritten = true;
        self.moved.notify_one();
    }
}

#[async_trait]
impl ShardStore for Arc<Session> {
    fn signals(&self) -> &Signals {
        &self.signals
    }

    async fn pause_sink(&self, _: &str) -> Result<()> {
        unreachable!("no scripted sink is ever gone")
    }

    async fn look_for_erasures(&self) -> Result<()> {
        Ok(())
    }

    fn has_lease(&self) -> bool {
        self.is_alive()
    }

    async fn begin_term(&self, above: i64, copied: bool) -> Result<TermStart> {
        self.flush().await?;
        let start =
            self.write(|state| state.database.begin_term(self.shard, above, copied)).await?;
        self.world.state().note(self.shard, "term", [start.term.number]);
        self.update(|checkpoint| {
            (checkpoint.term, checkpoint.cursor) = (start.term.number, start.cursor.clone())
        });
        Ok(start)
    }

    fn feed(&self, cursor: Cursor) -> Box<dyn Batches> {
        Box::new(Feed {
            session: self.clone(),
            cursor,
            gate: ReshardGate::closed(),
            promised_more: false,
        })
    }

    /// A row's size is not modelled, so a read is cut short at random instead.
    async fn read(&self, cursor: &Cursor, limit: usize, _: usize) -> Result<Rows> {
        let query = |state: &mut State| {
            let mut rows = Rows::default();
            let pending = state.database.rows(self.shard).filter(|row| !cursor.covers(row.seq));
            rows.messages.extend(pending.cloned());
            rows.messages.sort_by_key(|row| row.seq);
            rows.messages.truncate(if state.fault(4) {
                state.random.usize(1..=limit)
            } else {
                limit
            });
            rows.reached = rows.messages.last().map_or(Seq::MAX, |row| row.seq);
            state.note(self.shard, "deferred rows read", rows.messages.iter().map(|row| row.seq));
            rows
        };
        self.write(query).await
    }

    async fn first_pending(&self, cursor: &Cursor) -> Result<Option<(Seq, Uuid)>> {
        let query = |database: &mut Database| {
            database
                .rows(self.shard)
                .filter(|row| !cursor.covers(row.seq))
                .map(|row| (row.seq, row.id))
                .min()
        };
        self.query(query).await
    }

    fn checkpoint(&self, cursor: &Cursor, _: FeedMode) {
        self.update(|checkpoint| checkpoint.cursor = cursor.clone());
    }

    /// In the real relay a checkpoint fails only with its connection, which loses the lock too.
    async fn flush(&self) -> Result<()> {
        let _writing = self.writing.lock().await;
        let Checkpoint { term, cursor, error, .. } = {
            let (checkpoint, is_unwritten) = &mut *self.latest.lock();
            if !std::mem::take(is_unwritten) {
                return Ok(());
            }
            checkpoint.clone()
        };
        let statement = |state: &mut State| {
            let gaps = cursor.gaps().flat_map(|(first, past)| [first, past]);
            let written = Vec::from_iter([cursor.highest()].into_iter().chain(gaps));
            match state.database.in_term(self.shard, term) {
                Some(row) => {
                    row.set_cursor(cursor);
                    row.error = error;
                }
                None => {
                    self.signals.superseded.send_replace(Some(term));
                    return state.note(self.shard, "superseded", [term]);
                }
            }
            state.note(self.shard, "checkpoint (highest, gaps)", written);
        };
        self.write(statement).await.inspect_err(|_| self.lost.cancel())
    }

    fn count_delivered(&self, _: usize) {}

    fn is_unproven(&self) -> bool {
        false
    }

    fn report(&self, trouble: Option<Trouble<'_>>) {
        let error = trouble.map(|trouble| trouble.cause);
        if let Some(error) = error.filter(|error| error.contains("panicked")) {
            self.world.state().violations.push(error.into());
        }
        if self.latest.lock().0.error.as_deref() != error {
            self.update(|checkpoint| checkpoint.error = error.map(Into::into));
        }
    }

    async fn replay(&self) -> Result<Replay> {
        let stored =
            self.query(|database| database.shards[self.shard as usize].replay.clone()).await?;
        Ok(stored
            .filter(|(state, _)| *state != ReplayState::Asked)
            .map(|(_, replay)| replay)
            .unwrap_or_default())
    }

    async fn rewind_replay(&self, term: i64, remaining: &SeqSet) -> Result<()> {
        let statement = |state: &mut State| {
            let row = state.database.in_term(self.shard, term);
            if let Some((ReplayState::Begun | ReplayState::Cancelled, replay)) =
                row.and_then(|row| row.replay.as_mut())
            {
                replay.remaining = remaining.clone();
                state.note(self.shard, "replay rewound", []);
            }
        };
        self.write(statement).await
    }

    /// It changes only the status, which is not modelled.
    async fn note_claim(&self, _: &str, _: bool) -> Result<bool> {
        Ok(false)
    }

    async fn highest_discarded(&self) -> Result<Seq> {
        let query = |database: &mut Database| {
            let discarded =
                database.rows(self.shard).filter(|row| database.discarded.contains_key(&row.id));
            discarded.map(|row| row.seq).max().unwrap_or(0)
        };
        self.query(query).await
    }

    async fn discarded_among(&self, messages: &[Message]) -> Result<HashSet<Seq>> {
        let query = |database: &mut Database| {
            let discarded = messages.iter().filter(|it| database.discarded.contains_key(&it.id));
            discarded.map(|message| message.seq).collect()
        };
        self.query(query).await
    }

    async fn apply_replay_request(&self, term: i64) -> Result<bool> {
        let statement = |state: &mut State| {
            let Some(was) = state.database.apply_replay_request(self.shard, term) else {
                return false;
            };
            state.note(
                self.shard,
                if was == ReplayState::Asked { "replay started" } else { "replay cancelled" },
                [],
            );
            true
        };
        self.write(statement).await
    }
}

#[async_trait]
impl DeadLetterStore for Arc<Session> {
    async fn any(&self) -> Result<bool> {
        let query = |database: &mut Database| {
            database.parked_in(self.shard).next().is_some()
                || (database.version > 0
                    && database.dead_letters.values().any(|parked| parked.holds))
        };
        self.query(query).await
    }

    async fn holds(&self, messages: &[Message]) -> Result<HashMap<String, Seq>> {
        let query = |database: &mut Database| {
            let first = |Message { channel, .. }: &Message| {
                Some((channel.clone(), database.first_held(channel)?.message.seq))
            };
            messages.iter().filter_map(first).collect()
        };
        self.query(query).await
    }

    async fn parked(&self, messages: &[Message]) -> Result<HashSet<Seq>> {
        let seqs = messages.iter().map(|message| message.seq);
        self.query(|database| {
            seqs.filter(|seq| database.dead_letters.contains_key(&(*seq, self.shard))).collect()
        })
        .await
    }

    async fn redelivered_after(&self, releases: i64) -> Result<Vec<Seq>> {
        self.query(|database| {
            database.shards[self.shard as usize].redeliveries[releases as usize..].concat()
        })
        .await
    }

    async fn discarded(&self, rows: usize) -> Result<Vec<Seq>> {
        let query = |database: &mut Database| {
            let discarded = database
                .parked_in(self.shard)
                .filter(|parked| parked.is_due() && parked.is_discarded);
            discarded.map(|parked| parked.message.seq).take(rows).collect()
        };
        self.query(query).await
    }

    async fn any_due(&self) -> Result<bool> {
        self.query(|database| {
            database.parked_in(self.shard).any(|parked| parked.is_due() && !parked.is_discarded)
        })
        .await
    }

    async fn due(&self, rows: usize, _: usize, _: bool) -> Result<Vec<Due>> {
        self.query(|database| database.due(self.shard, rows)).await
    }

    async fn park(&self, term: i64, parked: &[DeadLetter]) -> Result<Option<i64>> {
        let statement = |state: &mut State| {
            state.note(self.shard, "parked", parked.iter().map(|one| one.message.seq));
            for DeadLetter { message, rejection, .. } in parked {
                let is_at_fault = state.broker.unexplained.contains(&message.id);
                match rejection.as_ref().map(|rejection| (rejection.blame, &rejection.reason)) {
                    None | Some((Blame::Message, _)) => {}
                    Some((Blame::Unknown, reason)) if reason != OUTAGE || is_at_fault => {
                        state.note(self.shard, "parked on evidence", [message.seq])
                    }
                    // The last success before an outage can pass for evidence, unless that would skip.
                    Some((Blame::Unknown, _)) if self.world.setup.on_reject == OnReject::Hold => {}
                    Some(_) => state.violations.push(format!("an outage parked {}", message.seq)),
                }
            }
            state.database.park(self.shard, term, parked)
        };
        self.write(statement).await
    }

    async fn settle(
        &self,
        term: i64,
        gone: &[Seq],
        committed: bool,
        failed: &[DeadLetter],
    ) -> Result<Option<i64>> {
        let statement = |state: &mut State| {
            if !gone.is_empty() {
                state.note(self.shard, "redelivered", gone.iter().copied());
            }
            state.database.settle(self.shard, term, gone, committed, failed)
        };
        self.write(statement).await
    }
}

/// Gives the same batches as the real feed, with the real gate.
struct Feed {
    session: Arc<Session>,
    cursor: Cursor,
    gate: ReshardGate,
    promised_more: bool,
}

impl Feed {
    /// The pending rows, how far the gaps are settled, and whether that was all of them.
    fn select(&self, database: &Database) -> (Vec<Message>, Seq, bool) {
        let (shard, setup) = (self.session.shard, &self.session.world.setup);
        let mut rows =
            Vec::from_iter(database.rows(shard).filter(|row| !self.cursor.covers(row.seq)));
        if !setup.commit_order {
            rows.sort_by_key(|row| row.seq);
        }
        let unread = rows.split_off(setup.batch_size.min(rows.len()));
        let settled = unread.iter().map(|row| row.seq - 1).fold(database.settled(shard), Seq::min);
        let more = rows.len() == setup.batch_size;
        (rows.into_iter().cloned().collect(), settled, more)
    }
}

#[async_trait]
impl Batches for Feed {
    async fn next(&mut self) -> Result<Batch> {
        let session = self.session.clone();
        loop {
            let changed = session.world.transaction_ended.notified();
            self.gate
                .wait(|version| session.query(move |database| database.has_pending_before(version)))
                .await?;
            let (mut messages, mut settled, mut more) =
                session.query(|database| self.select(database)).await?;
            if let Some(last) = self.gate.cut(&mut messages) {
                (settled, more) = (settled.min(last), true);
            }
            messages.iter().for_each(|message| _ = self.cursor.accept(message.seq, message.id));
            let closed_gaps = self.cursor.close_gaps(settled);
            if closed_gaps || (self.promised_more && !more) || !messages.is_empty() {
                self.promised_more = more;
                return Ok(Batch { messages, settled, more, ..Batch::default() });
            } else if !more {
                changed.await;
            }
        }
    }
}
