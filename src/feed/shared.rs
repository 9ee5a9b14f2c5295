//! One read of a shard for all the sinks that have caught up with it.

use anyhow::Result;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::cursor::{Cursor, Seq};
use crate::store::stream::Rows;

/// A larger page is a backlog's, and the sinks are about to part ways.
const LARGEST: usize = 256 << 10;

#[derive(Default)]
pub(super) struct SharedRead(Mutex<Option<Kept>>);

struct Kept {
    page: Rows,
    cursor: Cursor,
    /// The watcher's count of news, and the time, before the read began.
    tick: u64,
    began: Instant,
    takers: usize,
}

impl SharedRead {
    /// A page for `cursor` that misses none of the news up to `tick`, and when its read began. It
    /// may hold rows that the cursor has. `others` more feeds poll this shard.
    pub(super) async fn get(
        &self,
        cursor: &Cursor,
        tick: impl Fn() -> u64,
        others: usize,
        read: impl Future<Output = Result<Rows>>,
    ) -> Result<(Rows, Instant)> {
        let heard = tick();
        let mut slot = self.0.lock().await;
        if let Some(kept) = slot
            .as_mut()
            .filter(|kept| kept.tick >= heard && cursor.is_pending_within(&kept.cursor))
        {
            let found = (kept.page.clone(), kept.began);
            kept.takers -= 1;
            slot.take_if(|kept| kept.takers == 0);
            return Ok(found);
        }
        let (tick, began) = (tick(), Instant::now());
        let page = read.await?;
        *slot = (page.reached == Seq::MAX && page.bytes <= LARGEST).then(|| Kept {
            page: page.clone(),
            cursor: cursor.clone(),
            tick,
            began,
            takers: others,
        });
        Ok((page, began))
    }
}
