//! Adding, changing and removing a capture, for a command or for the configuration. The session must hold
//! the [lock on captures](captures::lock).

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::slot;
use crate::postgres::{Client, Fatal, is_busy};
use crate::store::admin::captures::{self, Spec};

/// How to get a lock on a captured table without blocking the application for long.
///
/// Suppose a long transaction has written to the table. Our lock request waits for it, and every
/// later write queues behind our request. So each attempt gives up after `attempt`, which lets those
/// writes through, and is repeated after a pause.
#[derive(Clone, Copy)]
pub(crate) struct Locking {
    pub(crate) attempt: Duration,
    /// For how long to repeat it.
    pub(crate) total: Duration,
}

/// The error when another transaction had the table locked for all that time.
#[derive(Debug, thiserror::Error)]
#[error("timed out waiting for other transactions to unlock the table; nothing was changed")]
pub(crate) struct Locked;

impl Locking {
    pub(crate) async fn run<F: Future<Output = Result<()>>>(
        self,
        client: &Client,
        change: impl Fn() -> F,
    ) -> Result<()> {
        captures::set_lock_timeout(client, Some(self.attempt)).await?;
        let result = slot::while_busy(self.total, change).await;
        captures::set_lock_timeout(client, None).await?;
        match result {
            Err(error) if is_busy(&error) => bail!(Locked),
            result => result,
        }
    }
}

/// Refuses a new capture that could not be added, or not be backfilled.
pub(crate) async fn check_new(client: &Client, spec: &Spec, backfill: bool) -> Result<()> {
    let name = spec.name();
    ensure!(
        !backfill || spec.has_key() || !spec.is_outbox(),
        "cannot backfill {name}: it has no primary key, which an outbox's rows are published in the order of"
    );
    if captures::is_name_taken(client, name).await? {
        bail!(Fatal::new(
            format!(
                "the name {name} is taken by the capture of a table that was since renamed or dropped"
            ),
            format!("run pgcourier capture remove {name} first")
        ));
    }
    Ok(())
}
