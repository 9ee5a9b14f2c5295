//! Leading one shard of one sink: one term after another, until the shard is handed over.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use pgcourier_sinks::Failure;
use tokio::time::{Instant, sleep, sleep_until};

use super::backoff::Backoff;
use super::context::{SUPERSEDED, ShardContext};
use super::pipeline::{CarriedOver, Pipeline};
use super::read_ahead::ReadAhead;
use super::turn::Rotation;
use crate::cursor::FeedMode;
use crate::postgres::explain;
use crate::tasks::catch_panic;

const IDLE_CHECK: Duration = Duration::from_secs(2);

/// Delivers until the shard is drained. After an error it pauses and begins a new term. Only a sink
/// that is closed for good makes it fail.
pub(crate) async fn lead(shard: ShardContext) -> Result<()> {
    let terms = async {
        let (mut backoff, mut carried) = (Backoff::new(&shard), CarriedOver::default());
        while !shard.drain.is_cancelled() {
            match catch_panic(serve_term(&shard, &mut backoff, &mut carried)).await {
                Ok(()) => {}
                Err(error) => {
                    match error.downcast_ref() {
                        Some(Failure::Closed(_)) => return Err(error),
                        Some(Failure::Gone(reason)) => pause_sink(&shard, reason).await,
                        _ => {}
                    }
                    let _ = backoff.failed(explain(&error), error.is::<Failure>()).await;
                }
            }
        }
        Ok(())
    };
    let timeout = async {
        shard.drain.cancelled().await;
        sleep(shard.drain_timeout).await;
        tracing::warn!(
            sink = shard.sink_name(),
            shard = shard.shard,
            "the batch in flight outlasted drain_timeout and will be sent again"
        );
    };
    // Here and below, `biased` keeps the order of events the same in every run of the simulation.
    tokio::select! {
        biased;
        result = terms => result,
        () = timeout => Ok(()),
    }
}

/// If this fails, the destination says again that it is gone at the next attempt.
async fn pause_sink(shard: &ShardContext, reason: &str) {
    if shard.store.pause_sink(reason).await.is_ok() {
        tracing::error!(
            sink = shard.sink_name(),
            reason,
            "paused the sink, since its destination is gone; its messages are kept for pgcourier sinks resume"
        );
    }
}

/// Returns when the shard is drained, a replay has moved its cursor, or some of its rows have been erased.
async fn serve_term<'s>(
    shard: &'s ShardContext,
    backoff: &mut Backoff<'s>,
    carried: &mut CarriedOver,
) -> Result<()> {
    let begun = shard.drain.run_until_cancelled(Pipeline::begin(shard, backoff, carried)).await;
    let Some(pipeline) = begun.transpose()? else { return Ok(()) };
    let (term, mut superseded) = (pipeline.term(), shard.store.signals().superseded.subscribe());
    tokio::select! {
        biased;
        true = superseded.wait_for(|refused| *refused == Some(term)).map(|found| found.is_ok()) => bail!(SUPERSEDED),
        result = handle_events(shard, pipeline) => result,
    }
}

async fn handle_events(shard: &ShardContext, mut pipeline: Pipeline<'_, '_>) -> Result<()> {
    let feed = shard.store.feed(pipeline.cursor().into_owned());
    let mut batches = ReadAhead::start(feed, shard.batch_size);
    let (signals, meters) = (shard.store.signals(), &shard.sink.meters);
    let mut _leading = meters.leading(FeedMode::Polling);
    let mut rotation = Rotation::default();
    loop {
        let (deadline, has_room) = (pipeline.commit_deadline(), pipeline.has_room());
        let is_committed = deadline.is_none();
        let deferred_turn = pipeline.deferred_turn().filter(|_| is_committed);
        let deferred_wait = deferred_turn.is_some_and(|at| at <= Instant::now());
        let batch_waits = has_room && batches.is_ready();
        let may_redeliver = rotation.may_redeliver(batch_waits, deferred_wait);
        tokio::select! {
            biased;
            () = shard.drain.cancelled() => {
                pipeline.finish().await?;
                return pipeline.finish_pending().await;
            }
            () = signals.rows_erased.notified() => return pipeline.finish().await,
            Some(ended) = pipeline.large_call_ended() => pipeline.finish_large(ended?).await?,
            () = signals.replay_requested.notified(), if is_committed => {
                if pipeline.apply_replay_request().await? {
                    return Ok(());
                }
            }
            () = signals.redelivery_due.notified(), if is_committed && may_redeliver => {
                pipeline.redeliver().await?;
                rotation.redelivered();
            }
            () = reached(deferred_turn), if rotation.may_deliver_deferred(batch_waits) => {
                pipeline.deliver_deferred().await?;
                rotation.delivered_deferred(pipeline.has_room() && batches.is_ready());
            }
            batch = batches.next(), if has_room => {
                rotation = Rotation::default();
                let batch = batch?;
                _leading = meters.leading(batch.mode);
                pipeline.deliver(batch).await?;
            }
            () = sleep_until(deadline.unwrap_or_else(|| shard.ticks.next(IDLE_CHECK))) => match deadline {
                Some(_) => pipeline.commit().await?,
                None => pipeline.verify().await?,
            },
        }
    }
}

/// Waits until `time`, or for ever. Unlike a timer, it is ready at once if that has only just passed.
async fn reached(time: Option<Instant>) {
    match time {
        Some(time) if time <= Instant::now() => {}
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
