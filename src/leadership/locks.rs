//! The lock connection, its lease, and the checkpoints that wait to be written on it.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::Instant;

use super::health::Health;
use crate::cursor::{Cursor, FeedMode, Shard};
use crate::postgres::{Client, Pool};
use crate::store::cursors::{self, Checkpoint, TermStart};
use crate::store::erasures::Marks;
use crate::store::locks::end_session_when_idle;
use crate::store::status::{Kind, Problem};

/// Changed gaps are written whole, at about 7 bytes each. So if a cursor has more than `FEW_GAPS`, it
/// is written only as often as keeps all such cursors together to `GAPS_PER_SECOND`.
const FEW_GAPS: usize = 100;
const GAPS_PER_SECOND: u32 = 3000;
/// Well under the lag at which `status` reports a sink as behind.
const MAX_CHECKPOINT_DELAY: Duration = Duration::from_secs(20);

/// The session that holds this process's locks.
///
/// It never uses LISTEN and never reads a payload. If the relay froze, the server could otherwise
/// block while writing to it, and a blocked session is not idle, so its timeout would not fire.
pub(crate) struct Locks {
    pub(super) client: Arc<Client>,
    /// How `cursors.leader` names this process.
    pub(super) identity: String,
    pub(super) lease: Duration,
    /// Signalled when some lock has a checkpoint to be written.
    pub(super) moved: Notify,
    /// Signalled when this relay has become able or unable to deliver to some sink.
    pub(super) health_changed: Arc<Notify>,
    /// See [`Lock::watch_dead_letters`].
    pub(super) pool: OnceLock<Arc<Pool>>,
    /// See [`Locks::report_reload`].
    pub(super) reload_problem: Mutex<Option<Problem>>,
    valid_until: Mutex<Instant>,
    /// When cursors with many changed gaps may next be written.
    many_gaps_due: Mutex<Instant>,
    /// Keeps a new term from loading a cursor while the last term's checkpoint is being written.
    writing: tokio::sync::Mutex<()>,
}

/// The lock of one sink and shard, while this process holds it.
pub(crate) struct Lock {
    locks: Arc<Locks>,
    pub(crate) sink: String,
    pub(crate) shard: Shard,
    pub(crate) signals: Signals,
    /// The sink's share of the pool for work on dead letters. All its shards have the same one.
    pub(crate) dead_letter_connections: Arc<Semaphore>,
    health: Arc<Health>,
    latest: Mutex<Latest>,
    erasure_mark: AtomicI64,
}

/// How the database gets the attention of a shard's leader.
#[derive(Default)]
pub(crate) struct Signals {
    /// Dead letters are due to be redelivered or discarded.
    pub(crate) redelivery_due: Notify,
    /// A replay is to be started or cancelled.
    pub(crate) replay_requested: Notify,
    /// Rows of the shard have been erased, so what was read earlier must not be sent.
    pub(crate) rows_erased: Notify,
    /// The term of the last checkpoint that was refused, because the database has another. It is kept,
    /// since the leader does not listen until it has begun that term.
    pub(crate) superseded: watch::Sender<Option<i64>>,
}

/// Why a shard is not delivering, or not on every channel.
#[derive(Clone, Copy)]
pub(crate) struct Trouble<'a> {
    pub(crate) cause: &'a str,
    /// Whether the sink as a whole is failing, as opposed to the database or particular messages.
    pub(crate) is_sink_outage: bool,
}

#[derive(Default)]
struct Latest {
    checkpoint: Checkpoint,
    is_unwritten: bool,
    /// How often the gaps have changed, and how often they had when a write last succeeded.
    gaps_version: u64,
    stored_gaps_version: u64,
}

impl Latest {
    /// How many gaps a write would store, if they are many, and otherwise 0.
    fn many_gaps(&self) -> usize {
        let count = self.checkpoint.cursor.gap_count();
        if self.gaps_version != self.stored_gaps_version && count > FEW_GAPS { count } else { 0 }
    }
}

impl Locks {
    pub(crate) async fn new(client: Client, lease: Duration) -> Result<Arc<Self>> {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let identity = format!("{}:{}", host.to_string_lossy(), std::process::id());
        let locks = Self {
            client: Arc::new(client),
            identity,
            lease,
            moved: Notify::new(),
            health_changed: Arc::default(),
            pool: OnceLock::new(),
            reload_problem: Mutex::default(),
            valid_until: Mutex::new(Instant::now()),
            many_gaps_due: Mutex::new(Instant::now()),
            writing: tokio::sync::Mutex::default(),
        };
        locks.renew(Instant::now());
        tokio::time::timeout(lease, end_session_when_idle(&locks.client, lease)).await??;
        Ok(Arc::new(locks))
    }

    /// Sets or clears what `status` says about this relay's configuration. `text` goes on from the relay's
    /// name, and ends with a `hint:` line.
    pub(crate) fn report_reload(&self, text: Option<&str>) {
        *self.reload_problem.lock() = text.map(|text| {
            // The text may quote the file, and PostgreSQL refuses a NUL.
            let text = text.replace('\0', "");
            let (problem, fix) = text
                .rsplit_once("\nhint: ")
                .unwrap_or((&text, "fix the cause; the relay keeps trying"));
            // Of an excerpt, only the file's name and the line's number fit on one line.
            let mut lines = problem.lines().map(str::trim);
            let first = lines.next().unwrap_or_default();
            let place = lines.find_map(|line| line.strip_prefix("--> "));
            let problem = place.map_or(first.into(), |place| format!("{first} (at {place})"));
            Kind::Configuration.problem(format!("relay {} {problem}", self.identity), fix)
        });
    }

    /// Call after any answer from the server. The server counts the lease from when it answered. We
    /// count from when we `asked`, and take off a fifth, so our lease always ends first.
    pub(super) fn renew(&self, asked: Instant) {
        *self.valid_until.lock() = asked + self.lease * 4 / 5;
    }

    fn valid_until(&self) -> Instant {
        *self.valid_until.lock()
    }

    fn are_held(&self) -> bool {
        Instant::now() < self.valid_until() && !self.client.closed.is_cancelled()
    }

    /// Waits until the locks may be someone else's.
    pub(crate) async fn lost(&self) -> anyhow::Error {
        while self.are_held() {
            let _ =
                tokio::time::timeout_at(self.valid_until(), self.client.closed.cancelled()).await;
        }
        match self.client.closed.is_cancelled() {
            true => anyhow!("the connection that holds the locks was closed"),
            false => anyhow!("the lease ran out before it could be renewed"),
        }
    }

    /// Writes those checkpoints of `held` that have changed, except any that is too costly to write yet.
    pub(super) async fn flush_due(&self, mut held: Vec<Arc<Lock>>) -> Result<()> {
        let gaps = held.iter().map(|lock| lock.latest.lock().many_gaps()).sum::<usize>();
        if gaps > 0 && Instant::now() < *self.many_gaps_due.lock() {
            held.retain(|lock| lock.latest.lock().many_gaps() == 0);
            self.moved.notify_one();
        } else if gaps > 0 {
            let delay = Duration::from_secs(gaps as u64) / GAPS_PER_SECOND;
            *self.many_gaps_due.lock() = Instant::now() + delay.min(MAX_CHECKPOINT_DELAY);
        }
        self.flush(held).await
    }

    /// Writes, in one statement, those checkpoints of `held` that have changed.
    async fn flush(&self, held: Vec<Arc<Lock>>) -> Result<()> {
        let _writing = self.writing.lock().await;
        let moved: Vec<_> =
            held.iter().filter_map(|lock| Some((lock, lock.take_unwritten()?))).collect();
        if moved.is_empty() {
            return Ok(());
        }
        let rows = Vec::from_iter(
            moved
                .iter()
                .map(|(lock, (checkpoint, _))| (lock.sink.as_str(), lock.shard, checkpoint)),
        );
        let refused = cursors::write_checkpoints(&self.client, &rows).await?;
        for (index, (lock, (checkpoint, gaps_version))) in moved.iter().enumerate() {
            match refused.contains(&index) {
                true => _ = lock.signals.superseded.send_replace(Some(checkpoint.term)),
                false => lock.latest.lock().stored_gaps_version = *gaps_version,
            }
        }
        Ok(())
    }
}

impl Lock {
    pub(super) fn new(
        locks: Arc<Locks>,
        sink: String,
        shard: Shard,
        health: Arc<Health>,
        dead_letter_connections: Arc<Semaphore>,
    ) -> Self {
        let (signals, latest) = (Signals::default(), Mutex::default());
        let erasure_mark = AtomicI64::new(0);
        Self { locks, sink, shard, signals, dead_letter_connections, health, latest, erasure_mark }
    }

    /// Starts to look for due dead letters through `pool`, and to signal [`Signals::redelivery_due`] for them.
    pub(crate) fn watch_dead_letters(&self, pool: &Arc<Pool>) {
        self.locks.pool.get_or_init(|| pool.clone());
    }

    /// Signals [`Signals::rows_erased`] if the shard's erasure mark has changed. A change to 0 is ignored:
    /// it only means that the earlier erasures have finished.
    pub(crate) fn note_erasures(&self, marks: &Marks) {
        let mark = marks.of(self.shard);
        if self.erasure_mark.swap(mark, Ordering::Relaxed) != mark && mark != 0 {
            self.signals.rows_erased.notify_one();
        }
    }

    /// The connection that holds the lock. A write on it cannot happen after the lock is lost.
    pub(crate) fn connection(&self) -> &Arc<Client> {
        &self.locks.client
    }

    /// Whether the lease is still valid, so that no other relay can have the lock. A process that was
    /// frozen may have lost its lease without having noticed.
    pub(crate) fn is_held(&self) -> bool {
        self.locks.are_held()
    }

    /// See [`cursors::begin_term`].
    pub(crate) async fn begin_term(
        self: &Arc<Self>,
        above: i64,
        copied: bool,
    ) -> Result<TermStart> {
        let Self { locks, sink, shard, .. } = &**self;
        self.flush().await?;
        let (start, is_stranded) =
            cursors::begin_term(&locks.client, sink, *shard, &locks.identity, above, copied)
                .await?;
        self.update(|Latest { checkpoint, gaps_version, stored_gaps_version, .. }| {
            (checkpoint.term, checkpoint.mode) = (start.term.number, FeedMode::Polling);
            checkpoint.cursor.clone_from(&start.cursor);
            // A write of the last term that is still on its way must not count for these gaps.
            *gaps_version += 1;
            *stored_gaps_version = *gaps_version;
        });
        ensure!(
            !is_stranded,
            "the cursor of shard {shard} is ahead of the stream, as after a partial restore, and going on \
             would skip rows; see \"A stranded cursor\" in the manual"
        );
        Ok(start)
    }

    /// Has `cursor` written to the database within 100 ms, unless it has many gaps that keep changing.
    pub(crate) fn checkpoint(&self, cursor: &Cursor, mode: FeedMode) {
        self.update(|Latest { checkpoint, gaps_version, .. }| {
            *gaps_version += u64::from(!checkpoint.cursor.gaps().eq(cursor.gaps()));
            checkpoint.cursor.clone_from(cursor);
            checkpoint.mode = mode;
        });
    }

    pub(crate) fn count_delivered(&self, messages: usize) {
        if messages > 0 {
            self.update(|latest| latest.checkpoint.delivered += messages as i64);
            self.health.delivered();
        }
    }

    pub(crate) fn is_unproven(&self) -> bool {
        self.health.is_unproven()
    }

    /// Sets or clears the shard's `last_error`.
    pub(crate) fn report(&self, trouble: Option<Trouble<'_>>) {
        match trouble.filter(|trouble| trouble.is_sink_outage) {
            Some(outage) => self.health.failed(self.shard, outage.cause),
            None => self.health.stopped_failing(self.shard),
        }
        let error = trouble.map(|trouble| trouble.cause);
        if self.latest.lock().checkpoint.error.as_deref() != error {
            self.update(|latest| latest.checkpoint.error = error.map(Into::into));
        }
    }

    /// Writes the checkpoint now.
    pub(crate) async fn flush(self: &Arc<Self>) -> Result<()> {
        self.locks.flush(vec![self.clone()]).await
    }

    fn update(&self, change: impl FnOnce(&mut Latest)) {
        let mut latest = self.latest.lock();
        change(&mut latest);
        latest.is_unwritten = true;
        self.locks.moved.notify_one();
    }

    /// Also returns the version of its gaps.
    fn take_unwritten(&self) -> Option<(Checkpoint, u64)> {
        let Latest { checkpoint, is_unwritten, gaps_version, stored_gaps_version } =
            &mut *self.latest.lock();
        std::mem::take(is_unwritten).then(|| {
            let delivered = std::mem::take(&mut checkpoint.delivered);
            let has_same_gaps = gaps_version == stored_gaps_version;
            (Checkpoint { delivered, has_same_gaps, ..checkpoint.clone() }, *gaps_version)
        })
    }
}
