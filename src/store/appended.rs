//! The rows that this process has just appended to the stream, so that it need not read them back.
//!
//! A read gives the same rows with this as without it. Say that a batch of captured changes took the `seq`s 11
//! to 14 and 16 of a shard, and has committed. A read from 10 takes those five from memory, and asks the table
//! only for 15. It looks at memory first, so the table's snapshot has everything that committed before the batch.
//! Whatever is not in memory, because delivery is behind or another relay appended it, comes from the table.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use pgcourier_sinks::Message;
use tokio::sync::Notify;

use super::capture::bulk::Copied;
use super::read::{Limits, SMALL_ROW};
use super::row::OVERHEAD;
use crate::cursor::{Cursor, Seq, Shard};

/// The oldest batches are forgotten beyond this many bytes, or after this long.
const MAX_BYTES: usize = 5 << 20;
const MAX_AGE: Duration = Duration::from_secs(2);
/// An append waits at most this long for delivery to catch up.
const MAX_WAIT: Duration = Duration::from_millis(200);
/// It does not wait for a shard that is more rows behind than this. So a slow sink holds the slot back by a
/// bounded amount, and then no more.
const MAX_LAG: Seq = 20_000;

#[derive(Default)]
pub(crate) struct Appended {
    /// In the order of their `seq`s, each with when it committed.
    batches: Mutex<VecDeque<(Instant, Arc<Copied>)>>,
    /// The shards whose last read left some of the batches' rows unread, and when that was.
    lagging: Mutex<HashMap<Shard, Instant>>,
    has_caught_up: Notify,
}

impl Appended {
    /// `batch` must have committed durably.
    pub(super) fn add(&self, batch: Copied) {
        let mut batches = self.batches.lock();
        batches.push_back((Instant::now(), batch.into()));
        while batches.iter().map(|(_, batch)| batch.bytes()).sum::<usize>() > MAX_BYTES {
            batches.pop_front();
        }
    }

    /// Waits a moment if delivery is a little behind. Otherwise it would read from the table, which is slower,
    /// and so would stay behind.
    pub(super) async fn let_delivery_catch_up(&self) {
        let deadline = Instant::now() + MAX_WAIT;
        loop {
            let caught_up = self.has_caught_up.notified();
            let Some(latest) = self.lagging.lock().values().max().copied() else { return };
            if tokio::time::timeout_at(deadline.min(latest + MAX_WAIT).into(), caught_up)
                .await
                .is_err()
            {
                return;
            }
        }
    }

    /// Some rows that are pending for `cursor`, in order, each with what it counts for in a memory budget. It
    /// gives none if there are more rows before them than one read could take.
    pub(super) fn pending(
        &self,
        shard: Shard,
        cursor: &Cursor,
        limits: Limits,
    ) -> Result<Vec<(Message, usize)>> {
        let batches = {
            let mut batches = self.batches.lock();
            batches.retain(|(at, _)| at.elapsed() < MAX_AGE);
            Vec::from_iter(batches.iter().map(|(_, batch)| batch.clone()))
        };
        let places = batches
            .iter()
            .flat_map(|batch| batch.places_in(shard).iter().map(move |place| (batch, place)));
        let (mut rows, mut bytes, mut last, mut is_lagging) = (Vec::new(), 0, 0, false);
        for (batch, place) in places.filter(|(_, place)| !cursor.covers(place.seq)) {
            let lag = place.seq - cursor.highest();
            if lag > limits.rows as Seq
                || place.seq <= last
                || rows.len() >= limits.rows
                || bytes >= limits.bytes
            {
                is_lagging = lag < MAX_LAG;
                break;
            }
            let (message, weight) = batch.decode(place)?;
            if weight - OVERHEAD > SMALL_ROW.min(limits.bytes) {
                break;
            }
            (bytes, last) = (bytes + weight, place.seq);
            rows.push((message, weight));
        }
        if is_lagging {
            self.lagging.lock().insert(shard, Instant::now());
        } else if self.lagging.lock().remove(&shard).is_some() {
            self.has_caught_up.notify_waiters();
        }
        Ok(rows)
    }
}
