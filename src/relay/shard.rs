//! Leading one shard of one sink: read, deliver, checkpoint.

use std::time::Duration;

use anyhow::{Context, Result};
use pgcourier_sinks::Failure;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::cursor::FeedMode;
use crate::delivery::{Delivery, ShardContext};
use crate::feed::{Batch, Feed};
use crate::postgres::explain;
use crate::retry::Retry;
use crate::tick;

const IDLE_CHECK: Duration = Duration::from_secs(2);

/// Delivers until the shard is drained. Any fault begins a new term, which starts again from what
/// is stored; only a sink that is closed for good is an error.
pub(super) async fn lead(post: ShardContext, drain_timeout: Duration) -> Result<()> {
    let terms = async {
        let mut retry = post.sink.alarm.retry();
        while !post.drain.is_cancelled() {
            match serve_term(&post, &mut retry).await {
                Ok(()) => {}
                Err(error) if matches!(error.downcast_ref(), Some(Failure::Closed(_))) => {
                    return Err(error);
                }
                Err(error) => {
                    let cause = explain(&error);
                    post.lock.report(Some(&cause));
                    post.sink.meters.retries.inc();
                    post.drain.run_until_cancelled(tokio::time::sleep(retry.failed(&cause))).await;
                }
            }
        }
        Ok(())
    };
    let deadline = async {
        post.drain.cancelled().await;
        tokio::time::sleep(drain_timeout).await;
        let (sink, shard) = (&post.lock.sink, post.lock.shard);
        tracing::warn!(
            sink,
            shard,
            "the batch in flight outlasted drain_timeout and will be sent again"
        );
    };
    tokio::select! {
        result = terms => result,
        () = deadline => Ok(()),
    }
}

/// Returns when the shard is drained, or a replay has moved its cursor.
async fn serve_term(post: &ShardContext, retry: &mut Retry) -> Result<()> {
    let Some(delivery) = post.drain.run_until_cancelled(Delivery::begin(post, retry)).await else {
        return Ok(());
    };
    let mut delivery = delivery?;
    let feed = Feed::new(
        post.feeds.clone(),
        post.sink.budget.clone(),
        Some(post.lock.sink.clone()),
        post.lock.shard,
        delivery.cursor.clone(),
    );
    let (mut batches, _reader) = read_ahead(feed);
    let superseded = delivery.term.superseded();
    let work = async {
        let mut _leading = post.sink.meters.leading(FeedMode::Polling);
        while !post.drain.is_cancelled() {
            tokio::select! {
                batch = batches.recv() => {
                    let batch = batch.context("the feed ended")??;
                    _leading = post.sink.meters.leading(batch.mode);
                    delivery.deliver(batch).await?;
                    deliver_until_committed(&mut delivery, &mut batches).await?;
                }
                () = post.lock.replay_requested.notified() => if delivery.term.turn_replay(&delivery.cursor).await? {
                    break;
                },
                () = post.lock.redelivery_due.notified() => delivery.release().await?,
                () = tokio::time::sleep_until(tick::next(IDLE_CHECK)) => delivery.verify().await?,
                () = post.drain.cancelled() => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        result = work => result,
        error = superseded => Err(error),
    }
}

/// Nothing else may come between staged messages and their commit.
async fn deliver_until_committed(
    delivery: &mut Delivery<'_>,
    batches: &mut mpsc::Receiver<Result<Batch>>,
) -> Result<()> {
    while let Some(due) = delivery.commit_due() {
        match tokio::time::timeout_at(due, batches.recv()).await {
            Ok(batch) => delivery.deliver(batch.context("the feed ended")??).await?,
            Err(_) => delivery.commit_staged().await?,
        }
    }
    Ok(())
}

/// Reads one batch while the one before it is in flight. The first error is the last item.
fn read_ahead(mut feed: Feed) -> (mpsc::Receiver<Result<Batch>>, AbortOnDropHandle<()>) {
    let (sender, batches) = mpsc::channel(1);
    let reader = tokio::spawn(async move {
        while let Ok(slot) = sender.reserve().await {
            let batch = feed.next().await;
            let failed = batch.is_err();
            slot.send(batch);
            if failed {
                break;
            }
        }
    });
    (batches, AbortOnDropHandle::new(reader))
}
