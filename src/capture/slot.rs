//! Creating and dropping the permanent slot.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::postgres::{Client, Fatal, is_busy, obstacle_to_replication};
use crate::store::capture::slot as capture;

/// How long a command waits for other sessions before it gives up.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);

/// Creates the slot, unless there is a usable one. That can take long, so it first calls `announce`.
pub(crate) async fn ensure(client: &Client, announce: fn(&str)) -> Result<()> {
    let synchronous = capture::could_be_synchronous(client).await?.then(|| {
        (
            "synchronous_standby_names could take the relay for a standby".into(),
            "name the standbys there".into(),
        )
    });
    if let Some((problem, fix)) = obstacle_to_replication(client).await?.or(synchronous) {
        bail!(Fatal::new(
            format!("cannot use --via logical: {problem}"),
            format!("{fix}, or use --via trigger")
        ));
    }
    if let Some(slot) = capture::plan_slot(client).await? {
        announce(&format!(
            "creating the replication slot {slot}, which waits for running transactions"
        ));
        capture::create_slot(client, &slot).await?;
    }
    Ok(())
}

/// Drops the slot if no capture uses it.
pub(crate) async fn retire(client: &Client) -> Result<()> {
    // The relay stops reading the slot within a second of the last capture's removal.
    let dropped = while_busy(TIMEOUT, || capture::retire_slot(client)).await;
    dropped.context("cannot drop the replication slot; run pgcourier capture remove again")
}

/// Waits for a running relay to append everything that has committed so far. Returns whether it did.
pub(crate) async fn drains(client: &Client) -> Result<bool> {
    let (end, start) = (capture::end_of_wal(client).await?, Instant::now());
    loop {
        let (is_drained, is_being_read) = capture::progress(client, &end).await?;
        if is_drained || !is_being_read || start.elapsed() > TIMEOUT {
            return Ok(is_drained);
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Retries `step`, for up to `timeout`, while another session has a lock or a slot that it needs.
pub(crate) async fn while_busy<F: Future<Output = Result<()>>>(
    timeout: Duration,
    step: impl Fn() -> F,
) -> Result<()> {
    let start = Instant::now();
    loop {
        match step().await {
            Err(error) if is_busy(&error) && start.elapsed() < timeout => {
                tokio::time::sleep(Duration::from_millis(250)).await
            }
            result => return result,
        }
    }
}
