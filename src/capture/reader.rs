//! Reading the slot. The relay that holds the maintenance lock does it, or a backfill while there is none.
//!
//! Changes are appended in the same transaction as a record of their position in the WAL, and the
//! slot is advanced only after that has committed. After a crash in between, the slot sends them
//! again, and the recorded position shows that they are to be skipped. So each change is appended
//! exactly once, and a slow sink never makes the slot retain WAL.

use std::convert::Infallible;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::appender::Appender;
use crate::postgres::replication::{MissingObject, Undecodable, receive};
use crate::postgres::{Pool, Replication, explain};
use crate::retry::{Alarm, Retry};
use crate::store::capture::slot::{self as capture, Slot};
use crate::tasks::catch_panic;

/// How often we check whether there is a slot to read.
const INTERVAL: Duration = Duration::from_secs(1);
/// An append that failed before will fail again soon after reconnecting. So the last error is
/// cleared only when a connection has worked for this long, and has got further than the one before.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);
/// How long we wait for another reader to release the slot, before that counts as an error.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);

/// Runs for ever.
pub(super) async fn run(pool: &Pool) {
    let mut retry = Alarm::new("logical capture").retry();
    loop {
        match catch_panic(read(pool, &mut retry)).await {
            Ok(()) => retry.worked(),
            Err(error) => {
                let cause = explain(&error);
                retry.failed(&cause);
                let _ = capture::report(pool, Some(&cause)).await;
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Reads the slot whenever no relay has that job.
pub(super) async fn stand_in(pool: &Pool) -> Result<Infallible> {
    let until_relay = async |is_running| {
        while capture::has_relay(pool).await? != is_running {
            tokio::time::sleep(INTERVAL / 2).await;
        }
        anyhow::Ok(())
    };
    let mut retry = Alarm::new("logical capture").retry();
    loop {
        until_relay(false).await?;
        tokio::select! {
            started = until_relay(true) => started?,
            result = read(pool, &mut retry) => {
                tokio::time::sleep(INTERVAL / 2).await;
                // Another backfill, or a relay that has just started, may have been first to take the slot.
                let is_taken = usable_slot(pool).await?.is_some_and(|slot| slot.is_being_read);
                if !is_taken && !capture::has_relay(pool).await? {
                    result?;
                }
            }
        }
    }
}

/// The slot to read, if any table is captured through one.
async fn usable_slot(pool: &Pool) -> Result<Option<Slot>> {
    let Some(slot) = capture::slot(pool).await? else { return Ok(None) };
    ensure!(
        !slot.lost,
        "the capture's replication slot is gone or unreadable, and changes are being missed; for each logical \
         capture run: pgcourier capture add TABLE --via logical --backfill"
    );
    ensure!(
        !slot.could_be_synchronous,
        "synchronous_standby_names could take the relay for a standby, so the slot is not read and \
         retains WAL; name the standbys there in place of *"
    );
    Ok(Some(slot))
}

/// Returns when there is no slot to read, or no longer the same one, or a transaction had to be skipped.
async fn read(pool: &Pool, retry: &mut Retry) -> Result<()> {
    let start = Instant::now();
    let slot = loop {
        match usable_slot(pool).await? {
            Some(slot) if slot.is_being_read && start.elapsed() < HANDOVER_TIMEOUT => {
                tokio::time::sleep(INTERVAL / 10).await
            }
            Some(slot) => break slot,
            None => return Ok(()),
        }
    };
    let mut connection = Replication::beside(pool).await?;
    capture::start(&mut connection, &slot).await?;
    tracing::info!(slot = slot.name, "capturing from the WAL");
    let appender = Appender::new(pool, &slot);
    let (mut decoder, mut appending) = (appender.decoder(), pin!(appender.run()));
    let error = tokio::select! {
        Err(error) = receive(&mut connection, &mut decoder) => error,
        Err(error) = &mut appending => return Err(error),
        result = watch(pool, &slot, &appender, retry) => return result,
    };
    // A restore loads rows before it creates the publications again. The server decodes by the catalog as
    // it was then, so the slot will fail at those rows for ever.
    if error.is::<MissingObject>() {
        capture::mark_unreadable(pool, &slot.name).await?;
    }
    if !error.is::<Undecodable>() {
        return Err(error);
    }
    let unfinished = tokio::select! {
        unfinished = appender.finish() => unfinished,
        Err(error) = appending => return Err(error),
    };
    let Some((commit, xid)) = unfinished else { return Err(error) };
    capture::skip_transaction(pool, &slot.name, commit, xid).await?;
    let cause = explain(&error);
    tracing::error!(
        xid,
        cause,
        "skipped the rest of a transaction that PostgreSQL cannot decode; see pgcourier status"
    );
    Ok(())
}

/// Returns when `started` is no longer the one to read. Until then it tells the appender how
/// far the standbys are, and clears the last error.
async fn watch(
    pool: &Pool,
    started: &Slot,
    appender: &Appender<'_>,
    retry: &mut Retry,
) -> Result<()> {
    let mut healthy_at = Some(Instant::now() + HEALTHY_AFTER);
    loop {
        tokio::time::sleep(INTERVAL).await;
        let appended = appender.appended();
        let Some(slot) = usable_slot(pool).await?.filter(|slot| slot.name == started.name) else {
            return Ok(());
        };
        appender.note_standbys(appended, slot.standbys);
        if healthy_at.take_if(|at| *at < Instant::now() && appended > started.confirmed).is_some() {
            retry.worked();
            capture::report(pool, None).await?;
        }
    }
}
