//! The lock connection, its lease, and the checkpoints that wait to be written on it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::cursor::{Cursor, FeedMode};
use crate::postgres::Client;
use crate::store::Shard;

const CHECKPOINT: &str = "
    UPDATE @schema@.cursors c
    SET highest = u.highest, highest_id = u.highest_id, holes = u.holes::int8multirange,
        feed = u.feed, last_error = u.error, delivered = c.delivered + u.delivered, updated_at = now()
    FROM unnest($1::text[], $2::smallint[], $3::bigint[], $4::bigint[], $5::uuid[], $6::text[], $7::text[], $8::text[], $9::bigint[])
         WITH ORDINALITY AS u (sink, shard, term, highest, highest_id, holes, feed, error, delivered, place)
    WHERE (c.sink, c.shard, c.term) = (u.sink, u.shard, u.term)
    RETURNING place";

/// The session that holds this process's locks. It never listens and never reads a payload: the
/// server's idle timeout does not fire while it is blocked writing to a frozen client.
pub(crate) struct Locks {
    pub(super) client: Client,
    /// How `cursors.leader` names this process.
    pub(super) identity: String,
    pub(super) lease: Duration,
    /// Signalled when some lock's progress is to be written.
    pub(super) moved: Notify,
    valid_until: Mutex<Instant>,
    /// Keeps a new term from loading a cursor while its last checkpoint is on the way.
    writing: tokio::sync::Mutex<()>,
}

/// The held lock of one sink and shard. Only the election makes one.
pub(crate) struct Lock {
    pub(super) locks: Arc<Locks>,
    pub(crate) sink: String,
    pub(crate) shard: Shard,
    /// Signalled when dead letters wait to be retried or discarded.
    pub(crate) redelivery_due: Notify,
    /// Signalled when a replay is to begin or to be cancelled.
    pub(crate) replay_requested: Notify,
    /// Signalled when a checkpoint found another term in the database.
    pub(super) superseded: Notify,
    progress: Mutex<Progress>,
}

#[derive(Clone, Default)]
pub(super) struct Progress {
    pub(super) term: i64,
    pub(super) cursor: Cursor,
    pub(super) mode: FeedMode,
    pub(super) error: Option<String>,
    /// How many messages since the last write.
    pub(super) delivered: i64,
    unwritten: bool,
}

impl Locks {
    pub(crate) async fn new(client: Client, lease: Duration) -> Result<Arc<Self>> {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let identity = format!("{}:{}", host.to_string_lossy(), std::process::id());
        let locks = Self {
            client,
            identity,
            lease,
            moved: Notify::new(),
            valid_until: Mutex::new(Instant::now()),
            writing: tokio::sync::Mutex::default(),
        };
        locks.renew(Instant::now());
        let sql = format!("SET idle_session_timeout = {}", lease.as_millis());
        tokio::time::timeout(lease, locks.client.batch(&sql)).await??;
        Ok(Arc::new(locks))
    }

    /// The server's lease runs from its answer, and ours from before we asked, less a margin.
    pub(super) fn renew(&self, asked: Instant) {
        *self.valid_until.lock() = asked + self.lease * 4 / 5;
    }

    fn valid_until(&self) -> Instant {
        *self.valid_until.lock()
    }

    pub(super) fn are_held(&self) -> bool {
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

    /// Writes, in one statement, the checkpoints of `held` that have moved.
    pub(super) async fn flush(&self, held: Vec<Arc<Lock>>) -> Result<()> {
        let _writing = self.writing.lock().await;
        let moved: Vec<_> =
            held.iter().filter_map(|lock| Some((lock, lock.take_unwritten()?))).collect();
        if moved.is_empty() {
            return Ok(());
        }
        let (sinks, shards): (Vec<_>, Vec<_>) =
            moved.iter().map(|(lock, _)| (lock.sink.as_str(), lock.shard)).unzip();
        let progress = || moved.iter().map(|(_, progress)| progress);
        let (terms, errors): (Vec<_>, Vec<_>) =
            progress().map(|p| (p.term, p.error.as_deref())).unzip();
        let (highest, ids): (Vec<_>, Vec<_>) =
            progress().map(|p| (p.cursor.highest(), p.cursor.highest_id())).unzip();
        let (holes, feeds): (Vec<_>, Vec<_>) =
            progress().map(|p| (p.cursor.gaps_text(), p.mode.name())).unzip();
        let delivered: Vec<_> = progress().map(|p| p.delivered).collect();
        let written = self
            .client
            .query(
                CHECKPOINT,
                &[&sinks, &shards, &terms, &highest, &ids, &holes, &feeds, &errors, &delivered],
            )
            .await?;
        if written.len() < moved.len() {
            let refused = (1..)
                .zip(&moved)
                .filter(|(place, _)| !written.iter().any(|row| row.get::<_, i64>(0) == *place));
            refused.for_each(|(_, (lock, _))| lock.superseded.notify_waiters());
        }
        Ok(())
    }
}

impl Lock {
    pub(super) fn new(locks: Arc<Locks>, sink: String, shard: Shard) -> Self {
        Self {
            locks,
            sink,
            shard,
            redelivery_due: Notify::new(),
            replay_requested: Notify::new(),
            superseded: Notify::new(),
            progress: Mutex::default(),
        }
    }

    pub(super) fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock()
    }

    fn take_unwritten(&self) -> Option<Progress> {
        let mut progress = self.progress();
        std::mem::take(&mut progress.unwritten).then(|| Progress {
            delivered: std::mem::take(&mut progress.delivered),
            ..progress.clone()
        })
    }

    /// Changes the progress, and has it written at the next checkpoint.
    pub(super) fn note(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = self.progress();
        change(&mut progress);
        progress.unwritten = true;
        self.locks.moved.notify_one();
    }

    /// Sets or clears the shard's `last_error`.
    pub(crate) fn report(&self, error: Option<&str>) {
        if self.progress().error.as_deref() != error {
            self.note(|progress| progress.error = error.map(Into::into));
        }
    }
}
