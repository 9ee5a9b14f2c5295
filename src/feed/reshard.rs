//! Keeping a channel in order across a reshard.
//!
//! After a reshard, a channel's offsets 1 to 9 may be in shard 2 and its offset 10 in shard 5, and
//! those shards can have different leaders. So no shard delivers a row of a new shard-map version
//! until the sink's stored cursors, on all shards, cover every row of the earlier versions.

use std::time::Duration;

use anyhow::Result;
use pgcourier_sinks::Message;

use crate::cursor::{SHARD_MAP_SHIFT, Seq};

const INTERVAL: Duration = Duration::from_millis(50);

/// Holds back a feed's rows while an earlier shard-map version has undelivered ones.
pub(crate) struct ReshardGate {
    /// Rows up to this version may pass.
    passes: Seq,
    /// The version of the row that was held back last.
    wanted: Seq,
}

impl ReshardGate {
    /// Lets only the first version pass, until the database says otherwise.
    pub(crate) fn closed() -> Self {
        Self { passes: 0, wanted: 0 }
    }

    /// Lets everything pass.
    pub(crate) fn open() -> Self {
        Self { passes: Seq::MAX, wanted: 0 }
    }

    /// Cuts `messages` short at the first one that must wait. If there is one, returns the last
    /// `seq` before its version.
    pub(crate) fn cut(&mut self, messages: &mut Vec<Message>) -> Option<Seq> {
        let at =
            messages.iter().position(|message| message.seq >> SHARD_MAP_SHIFT > self.passes)?;
        self.wanted = messages[at].seq >> SHARD_MAP_SHIFT;
        messages.truncate(at);
        Some((self.wanted << SHARD_MAP_SHIFT) - 1)
    }

    /// Waits until the rows that were cut off may pass.
    pub(crate) async fn wait<F: Future<Output = Result<bool>>>(
        &mut self,
        has_pending_before: impl Fn(i32) -> F,
    ) -> Result<()> {
        while self.wanted > self.passes {
            match has_pending_before(self.wanted as i32).await? {
                true => tokio::time::sleep(INTERVAL).await,
                false => self.passes = self.wanted,
            }
        }
        Ok(())
    }
}
