//! Making and dropping the permanent slot, for `pgcourier capture`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::COULD_BE_SYNCHRONOUS;
use crate::postgres::{Client, Fatal, is_busy, obstacle_to_replication};

/// How long a step is tried that needs a moment without writers.
const TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) async fn ensure(client: &Client) -> Result<()> {
    let synchronous = client.text_row(&format!("SELECT {COULD_BE_SYNCHRONOUS}")).await? == ["t"];
    let synchronous = synchronous.then(|| {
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
    let slot = &client.text_row("SELECT @schema@.plan_capture_slot()").await?[0];
    if !slot.is_empty() {
        eprintln!("creating the replication slot {slot}, which waits for running transactions");
        client.batch(crate::postgres::DETECT_DISCONNECT).await?;
        client
            .batch(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"))
            .await?;
    }
    Ok(())
}

pub(crate) async fn retire(client: &Client) -> Result<()> {
    // The relay lets go of the slot within a second of the last capture's removal.
    let dropped = while_busy(|| client.batch("SELECT @schema@.retire_capture_slot()")).await;
    dropped.context("cannot drop the replication slot; run pgcourier capture remove again")
}

/// Gives a running relay the time to append what has committed so far.
pub(crate) async fn drains(client: &Client) -> Result<bool> {
    let (end, start) =
        (client.text_row("SELECT pg_current_wal_flush_lsn()").await?.remove(0), Instant::now());
    let sql = format!(
        "SELECT bool_or(confirmed_flush_lsn >= '{end}'),
                bool_or(NOT lost) AND @schema@.lock_key('maintenance') IN (SELECT key FROM @schema@.advisory_locks)
         FROM @schema@.capture_slot_state"
    );
    loop {
        let row = client.text_row(&sql).await?;
        if row[0] == "t" || row[1] != "t" || start.elapsed() > TIMEOUT {
            return Ok(row[0] == "t");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Tries `step` again for as long as a lock or a slot is taken, within [`TIMEOUT`].
pub(crate) async fn while_busy<F: Future<Output = Result<()>>>(step: impl Fn() -> F) -> Result<()> {
    let start = Instant::now();
    loop {
        match step().await {
            Err(error) if is_busy(&error) && start.elapsed() < TIMEOUT => {
                tokio::time::sleep(Duration::from_millis(250)).await
            }
            result => return result,
        }
    }
}
