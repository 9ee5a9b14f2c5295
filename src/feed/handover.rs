//! Moving a polling feed to the WAL without missing a row.
//!
//! A subscription to the WAL brings every commit that is decoded after it was made. A commit that
//! was decoded earlier is either visible in the table by then, or about to be, and in that case its
//! transaction still holds the lock on the shard's sequence. So the feed subscribes, waits for the
//! transactions that held that lock to end, and then polls until it has read the whole table. Any
//! row is then either among those, or will come from the subscription.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::budget::Budget;
use super::feeds::Feeds;
use super::wal::{Subscription, Wal};
use crate::cursor::{InFlight, Shard};
use crate::store::replication::flushed_position;

const STEP_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Handover {
    joining: Option<Joining>,
    next_step: Instant,
}

struct Joining {
    subscription: Subscription,
    /// The transactions that were running when we subscribed. They are tracked as the possible
    /// writers of an imaginary row with `seq` 1, which is settled when they have all ended.
    earlier: InFlight,
    /// Until the replication stream has come this far, it is behind the table and polling is faster.
    flushed: u64,
}

impl Default for Handover {
    fn default() -> Self {
        Self { joining: None, next_step: Instant::now() }
    }
}

impl Handover {
    /// Waits until [`advance`](Self::advance) has something to do; in polling mode, for ever.
    pub(super) async fn due(&self, wal: &Wal) {
        let _ = wal.streaming.subscribe().wait_for(|streaming| *streaming).await;
        tokio::time::sleep_until(self.next_step).await;
    }

    /// Returns whether a poll that starts now and reads the whole table completes the move.
    pub(super) async fn advance(
        &mut self,
        feeds: &Feeds,
        budget: &Budget,
        shard: Shard,
    ) -> Result<bool> {
        self.joining.take_if(|joining| !joining.subscription.is_open());
        if !*feeds.wal.streaming.borrow() || Instant::now() < self.next_step {
            return Ok(false);
        }
        self.next_step = Instant::now() + STEP_INTERVAL;
        let (joining, drawn) = match &mut self.joining {
            Some(joining) => (joining, 0),
            None => {
                let Some(subscription) = feeds.wal.subscribe(shard, budget) else {
                    return Ok(false);
                };
                let flushed = flushed_position(&feeds.pool).await?;
                (
                    self.joining.insert(Joining {
                        subscription,
                        earlier: InFlight::default(),
                        flushed,
                    }),
                    1,
                )
            }
        };
        joining.earlier.observe(drawn, feeds.source.in_flight(&feeds.pool, shard).await?);
        Ok(joining.earlier.settled() == 1 && feeds.wal.position() >= joining.flushed)
    }

    pub(super) fn finish(&mut self) -> Option<Subscription> {
        self.joining.take().map(|joining| joining.subscription)
    }
}
