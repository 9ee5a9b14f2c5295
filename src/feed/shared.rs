//! One read for all the feeds that have caught up: of a shard for all its sinks, or of several shards at once.
//!
//! At a steady load each shard has a row or two to read, and a statement costs far more than they do. So a feed that is
//! about to wait leaves its cursor here. When the watcher has found new rows in several shards, it reads them all with
//! one statement, and only then wakes the feeds. A feed that finds nothing here that it can use reads for itself.

use anyhow::Result;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::cursor::{Cursor, Seq};
use crate::store::read::Rows;

/// A larger read is part of a backlog, which the sinks will drain at different speeds.
const MAX_SHARED_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct SharedRead {
    cached: Mutex<Option<Cached>>,
    /// The cursor of the waiting feed that is furthest behind.
    waiting: parking_lot::Mutex<Option<Cursor>>,
}

struct Cached {
    rows: Rows,
    /// The cursor that they were read for.
    cursor: Cursor,
    /// How many announcements the watcher had made, and the time, just before the read began.
    announcements: u64,
    began: Instant,
    /// How many more feeds may want them.
    takers: usize,
}

impl SharedRead {
    /// Asks the watcher to read for `cursor` when it next finds rows in this shard.
    pub(super) fn request(&self, cursor: &Cursor) {
        let mut waiting = self.waiting.lock();
        if waiting.as_ref().is_none_or(|other| other.is_pending_within(cursor)) {
            *waiting = Some(cursor.clone());
        }
    }

    /// The cursor to read for, if a feed is waiting and the shard `has_moved` or that cursor has gaps.
    pub(super) fn take_request(&self, has_moved: bool) -> Option<Cursor> {
        self.waiting.lock().take_if(|cursor| has_moved || cursor.has_gaps())
    }

    /// Caches the watcher's read of all the pending rows of `cursor`, for this many feeds (`takers`).
    /// `announcement` is the number that the watcher's next announcement will have. The read must have
    /// begun after the probe that causes that announcement.
    pub(super) fn put(
        &self,
        rows: Rows,
        cursor: Cursor,
        began: Instant,
        announcement: u64,
        takers: usize,
    ) {
        if let Ok(mut slot) = self.cached.try_lock() {
            let is_kept = takers > 0 && rows.bytes <= MAX_SHARED_BYTES;
            *slot = is_kept.then_some(Cached {
                rows,
                cursor,
                announcements: announcement,
                began,
                takers,
            });
        }
    }

    /// The pending rows of `cursor`, and when their read began. That is another feed's read if it
    /// began after the watcher's latest announcement, and then it may include rows that `cursor`
    /// covers. Otherwise it is `read`, which is kept for the `others` that poll this shard.
    pub(super) async fn get(
        &self,
        cursor: &Cursor,
        announcements: impl Fn() -> u64,
        others: usize,
        read: impl Future<Output = Result<Rows>>,
    ) -> Result<(Rows, Instant)> {
        let heard = announcements();
        let mut slot = self.cached.lock().await;
        let is_usable = |cached: &&mut Cached| {
            cached.announcements >= heard && cursor.is_pending_within(&cached.cursor)
        };
        if let Some(cached) = slot.as_mut().filter(is_usable) {
            cached.takers -= 1;
            let rows = if cached.takers == 0 {
                std::mem::take(&mut cached.rows)
            } else {
                cached.rows.clone()
            };
            let found = (rows, cached.began);
            slot.take_if(|cached| cached.takers == 0);
            return Ok(found);
        }
        let (announcements, began) = (announcements(), Instant::now());
        let rows = read.await?;
        let is_kept = others > 0 && rows.reached == Seq::MAX && rows.bytes <= MAX_SHARED_BYTES;
        *slot = is_kept.then(|| Cached {
            rows: rows.clone(),
            cursor: cursor.clone(),
            announcements,
            began,
            takers: others,
        });
        Ok((rows, began))
    }
}
