//! One read of a shard for all the sinks that have caught up with it.

use anyhow::Result;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::cursor::{Cursor, Seq};
use crate::store::read::Rows;

/// A larger read is part of a backlog, which the sinks will drain at different speeds.
const MAX_SHARED_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct SharedRead(Mutex<Option<Cached>>);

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
        let mut slot = self.0.lock().await;
        let is_usable = |cached: &&mut Cached| {
            cached.announcements >= heard && cursor.is_pending_within(&cached.cursor)
        };
        if let Some(cached) = slot.as_mut().filter(is_usable) {
            let found = (cached.rows.clone(), cached.began);
            cached.takers -= 1;
            slot.take_if(|cached| cached.takers == 0);
            return Ok(found);
        }
        let (announcements, began) = (announcements(), Instant::now());
        let rows = read.await?;
        *slot = (rows.reached == Seq::MAX && rows.bytes <= MAX_SHARED_BYTES).then(|| Cached {
            rows: rows.clone(),
            cursor: cursor.clone(),
            announcements,
            began,
            takers: others,
        });
        Ok((rows, began))
    }
}
