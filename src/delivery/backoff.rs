//! Reporting a shard's failures, and pausing before the next attempt.

use anyhow::{Result, ensure};

use super::context::ShardContext;
use crate::leadership::Trouble;
use crate::retry::Retry;

pub(super) struct Backoff<'a> {
    shard: &'a ShardContext,
    retry: Retry,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(shard: &'a ShardContext) -> Self {
        Self { shard, retry: shard.sink.alarm.retry() }
    }

    /// Shows `cause` in the status, the log and the metrics, and then pauses. If the shard is to be
    /// handed over, it returns `cause` as an error instead, since there should be no further attempt.
    pub(super) async fn failed(&mut self, cause: String, is_sink_outage: bool) -> Result<()> {
        self.shard.store.report(Some(Trouble { cause: &cause, is_sink_outage }));
        self.shard.sink.meters.retries.inc();
        let pause = tokio::time::sleep(self.retry.failed(&cause));
        ensure!(self.shard.drain.run_until_cancelled(pause).await.is_some(), cause);
        Ok(())
    }

    /// Clears the reported failure, and makes the next pause short again.
    pub(super) fn succeeded(&mut self) {
        self.retry.worked();
        self.shard.store.report(None);
    }
}
