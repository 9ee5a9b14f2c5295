//! Keeping a channel in order across a reshard; `migrations/0014_reshard.sql` explains the rule.

use std::time::Duration;

use anyhow::Result;
use pgcourier_sinks::Message;

use crate::cursor::{SHARD_MAP_SHIFT, Seq};
use crate::postgres::Pool;

const INTERVAL: Duration = Duration::from_millis(50);

/// Lets a feed's rows pass once its sink is owed nothing of an earlier era.
pub(super) struct ReshardGate {
    /// Absent where no order across shards is kept.
    sink: Option<String>,
    open: Seq,
    wanted: Seq,
}

impl ReshardGate {
    pub(super) fn new(sink: Option<String>) -> Self {
        Self { open: if sink.is_some() { 0 } else { Seq::MAX }, wanted: 0, sink }
    }

    /// Cuts `messages` short at the first that must wait, and returns the last `seq` that may pass.
    pub(super) fn cut(&mut self, messages: &mut Vec<Message>) -> Option<Seq> {
        let at = messages.iter().position(|message| message.seq >> SHARD_MAP_SHIFT > self.open)?;
        self.wanted = messages[at].seq >> SHARD_MAP_SHIFT;
        messages.truncate(at);
        Some((self.wanted << SHARD_MAP_SHIFT) - 1)
    }

    /// Waits until what was cut off may pass.
    pub(super) async fn wait(&mut self, pool: &Pool) -> Result<()> {
        while self.wanted > self.open {
            let params = [&self.sink as _, &(self.wanted as i32) as _];
            match pool.query_one("SELECT @schema@.owes_before($1, $2)", &params).await?.get(0) {
                true => tokio::time::sleep(INTERVAL).await,
                false => self.open = self.wanted,
            }
        }
        Ok(())
    }
}
