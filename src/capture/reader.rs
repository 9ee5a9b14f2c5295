//! Appending the slot's changes to the stream. Only the relay that holds the maintenance lock does it.
//!
//! Changes are appended in the same transaction as a record of their position in the WAL, and the
//! slot is advanced only after that has committed. After a crash in between, the slot sends them
//! again, and the recorded position shows that they are to be skipped. So each change is appended
//! exactly once, and a slow sink never makes the slot retain WAL.
//! `migrations/definitions/capture_logical.sql` turns the changes into messages.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::batch::Batch;
use crate::postgres::pgoutput::Frame;
use crate::postgres::replication::{Consumer, MissingObject, receive};
use crate::postgres::{Pool, Replication, explain};
use crate::retry::{Alarm, Retry};
use crate::store::capture::{self, Slot};
use crate::tasks::catch_panic;

/// How often we check whether there is a slot to read.
const INTERVAL: Duration = Duration::from_secs(1);
/// An append that failed before will fail again soon after reconnecting. So the last error is
/// cleared only when a connection has worked for this long.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);

/// Runs for ever.
pub(crate) async fn run(pool: &Pool) {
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

/// Returns when there is no slot to read, or no longer the same one.
async fn read(pool: &Pool, retry: &mut Retry) -> Result<()> {
    let Some(slot) = usable_slot(pool).await? else { return Ok(()) };
    let mut connection = Replication::beside(pool).await?;
    capture::start(&mut connection, &slot).await?;
    tracing::info!(slot = slot.name, "capturing from the WAL");
    let retired = async {
        loop {
            tokio::time::sleep(INTERVAL).await;
            if usable_slot(pool).await?.is_none_or(|now| now.name != slot.name) {
                return Ok(());
            }
        }
    };
    let mut appender = Appender {
        pool,
        slot: &slot.name,
        batch: Batch::new(&slot.secret, slot.appended),
        confirmed: 0,
        retry,
        healthy_at: Some(Instant::now() + HEALTHY_AFTER),
    };
    tokio::select! {
        Err(error) = receive(&mut connection, &mut appender) => {
            // A restore loads rows before it creates the publications again. The server decodes by the
            // catalog as it was then, so the slot will fail at those rows for ever.
            if error.is::<MissingObject>() {
                capture::mark_unreadable(pool, &slot.name).await?;
            }
            Err(error)
        }
        result = retired => result,
    }
}

struct Appender<'a> {
    pool: &'a Pool,
    slot: &'a str,
    batch: Batch,
    confirmed: u64,
    retry: &'a mut Retry,
    /// When to clear the last error, unless that has been done.
    healthy_at: Option<Instant>,
}

impl Consumer for Appender<'_> {
    fn take(&mut self, frame: Frame<'_>) -> Result<()> {
        self.batch.add(frame)
    }

    fn confirmed(&self) -> u64 {
        self.confirmed
    }

    fn must_flush_before(&self, frame: &Frame<'_>) -> bool {
        self.batch.is_ended_by(frame)
    }

    async fn flush(&mut self) -> Result<()> {
        if let Some(changes) = self.batch.take()? {
            capture::append(self.pool, self.slot, changes).await?;
        }
        self.confirmed = self.batch.received();
        if self.healthy_at.take_if(|at| *at < Instant::now()).is_some() {
            self.retry.worked();
            capture::report(self.pool, None).await?;
        }
        Ok(())
    }
}
