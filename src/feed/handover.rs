//! Moving a polling feed to the WAL with no gap.
//!
//! A subscription brings every commit that is decoded after it was made. An earlier commit is
//! either visible in the table by then, or belongs to a transaction that still holds the shard's
//! sequence. So once those holders have gone, one poll that drains the table closes the gap.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tokio_postgres::types::PgLsn;

use super::wal::{Subscription, Wal};
use super::{Budget, Feeds};
use crate::cursor::InFlight;
use crate::store::{Shard, stream};

const STEP_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Handover {
    joining: Option<Joining>,
    next_step: Instant,
}

struct Joining {
    subscription: Subscription,
    /// Tracks the holders at the time of subscribing, as the suspects of a made-up value, 1.
    holders: InFlight,
    /// Until the WAL feed is this far it is behind the table, and polling is faster.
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

    /// Returns whether a poll that starts now and drains the table completes the move.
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
                let flushed: PgLsn =
                    feeds.pool.query_one("SELECT pg_current_wal_flush_lsn()", &[]).await?.get(0);
                (
                    self.joining.insert(Joining {
                        subscription,
                        holders: InFlight::default(),
                        flushed: flushed.into(),
                    }),
                    1,
                )
            }
        };
        joining.holders.observe(drawn, &stream::holders(&feeds.pool, &feeds.layout, shard).await?);
        Ok(joining.holders.settled() == 1 && feeds.wal.position() >= joining.flushed)
    }

    pub(super) fn finish(&mut self) -> Option<Subscription> {
        self.joining.take().map(|joining| joining.subscription)
    }
}
