//! The loop that reads a replication stream, for both the WAL feed and logical capture.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::FutureExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::connection::{Replication, SILENCE};
use crate::postgres::pgoutput::{self, Frame};

/// How often the server is told how far we are.
const STATUS_INTERVAL: Duration = Duration::from_secs(1);

/// What is done with a stream's frames. One that buffers them overrides the last two methods.
pub(crate) trait Consumer: Send {
    fn take(&mut self, frame: Frame<'_>) -> Result<()>;

    /// The position before which the server may recycle the WAL.
    fn confirmed(&self) -> u64;

    /// Whether to [`flush`](Self::flush) before taking `frame`.
    fn must_flush_before(&mut self, _frame: &Frame<'_>) -> bool {
        false
    }

    /// Writes out what is buffered. Called whenever no frame is waiting, and about once a second.
    fn flush(&mut self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

/// Passes every frame to `consumer`, keeps the connection alive, and fails if the server goes silent.
pub(crate) async fn receive(
    connection: &mut Replication,
    consumer: &mut impl Consumer,
) -> Result<Infallible> {
    let (mut last_heard, mut status_due) = (Instant::now(), Instant::now());
    loop {
        let mut next = timeout_at(status_due, connection.next()).await.ok();
        let has_heard = next.is_some();
        ensure!(has_heard || last_heard.elapsed() < SILENCE, "the walsender is silent");
        let mut reply_requested = false;
        while let Some(bytes) = next.transpose()? {
            // Megabytes can arrive without a wait. The tasks that they wake must get to run.
            tokio::task::coop::consume_budget().await;
            let frame = pgoutput::decode(&bytes)?;
            reply_requested |= matches!(frame, Frame::Keepalive { reply: true, .. });
            if consumer.must_flush_before(&frame) {
                flush(connection, consumer).await?;
            }
            consumer.take(frame)?;
            next =
                if Instant::now() < status_due { connection.next().now_or_never() } else { None };
        }
        flush(connection, consumer).await?;
        let now = Instant::now();
        if has_heard {
            last_heard = now;
        }
        if reply_requested || now >= status_due {
            connection.confirm(consumer.confirmed(), !reply_requested).await?;
            status_due = now + STATUS_INTERVAL;
        }
    }
}

/// A flush can take longer than the server waits for us, so status updates go on meanwhile.
async fn flush(connection: &mut Replication, consumer: &mut impl Consumer) -> Result<()> {
    let confirmed = consumer.confirmed();
    let mut flush = pin!(consumer.flush());
    loop {
        match timeout(STATUS_INTERVAL, &mut flush).await {
            Ok(result) => return result,
            Err(_) => connection.confirm(confirmed, false).await?,
        }
    }
}
