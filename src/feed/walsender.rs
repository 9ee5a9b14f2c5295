//! The replication connection of logical mode, and its temporary slot.
//!
//! The slot is only a faster way to see the table's new rows. It is never a record of progress, as
//! the cursors are. So everything that arrives is confirmed at once, and no sink can make the slot
//! retain WAL.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::wal::Wal;
use crate::postgres::pgoutput::{Frame, Value};
use crate::postgres::replication::{Consumer, receive};
use crate::postgres::{
    Fatal, Pool, Replication, SILENCE, explain, is_denied, obstacle_to_replication,
};
use crate::retry::{Alarm, Retry};
use crate::source::Source;
use crate::store::{identity, replication};
use crate::tasks::catch_panic;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The slot is dropped when this process has had no feed for this many checks in a row.
const UNUSED_CHECKS: u32 = 3;

/// Checks that the server and the role allow logical mode, and returns the publication's name.
pub(crate) async fn check_logical(pool: &Pool, source: &dyn Source) -> Result<String> {
    let refuse = |(problem, fix): (String, String)| {
        Fatal::new(
            format!("cannot use mode = \"logical\": {problem}"),
            format!("{fix}, or use mode = \"polling\""),
        )
    };
    let pooled = pool.borrow().await?;
    let obstacle =
        tokio::time::timeout(SILENCE, obstacle_to_replication(pooled.client())).await??;
    pooled.hand_back();
    if let Some(obstacle) = obstacle {
        bail!(refuse(obstacle));
    }
    let table = source.external_table();
    match replication::ensure_publication(pool, table).await {
        Err(error) if is_denied(&error) => {
            let (database, owner) = replication::database_and_owner(pool, table).await?;
            let then =
                table.map(|_| format!(" and start a relay once as {owner}")).unwrap_or_default();
            bail!(refuse((
                format!("may not create the publication: {}", explain(&error)),
                format!("run GRANT CREATE ON DATABASE {database} TO {owner}{then}")
            )))
        }
        result => result,
    }
}

/// Streams a slot into `wal` whenever this process has a feed. Runs for ever.
pub(super) async fn run(pool: &Pool, source: &dyn Source, wal: &Wal) {
    let mut retry = Alarm::new("the WAL feed (polling meanwhile)").retry();
    loop {
        while wal.wanted.receiver_count() == 0 {
            tokio::time::sleep(CHECK_INTERVAL / 10).await;
        }
        let failure = tokio::select! {
            result = catch_panic(stream(pool, source, wal, &mut retry)) => result.err(),
            () = unused(wal) => None,
        };
        wal.stop();
        if let Some(error) = failure {
            tokio::time::sleep(retry.failed(&explain(&error)).max(CHECK_INTERVAL)).await;
        }
    }
}

async fn unused(wal: &Wal) {
    let mut checks = 0;
    while checks < UNUSED_CHECKS {
        tokio::time::sleep(CHECK_INTERVAL).await;
        checks = if wal.wanted.receiver_count() == 0 { checks + 1 } else { 0 };
    }
}

/// The WAL shows a commit before a synchronous standby has it, so we could deliver a message that a
/// failover then loses. The server could also count the relay itself as that standby.
async fn refuse_synchronous_standbys(pool: &Pool) -> Result<()> {
    ensure!(
        !replication::has_synchronous_standbys(pool).await?,
        "synchronous_standby_names is set, so the WAL shows rows that a failover can lose"
    );
    Ok(())
}

async fn keep_refusing_synchronous_standbys(pool: &Pool) -> Result<Infallible> {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        refuse_synchronous_standbys(pool).await?;
    }
}

async fn stream(
    pool: &Pool,
    source: &dyn Source,
    wal: &Wal,
    retry: &mut Retry,
) -> Result<Infallible> {
    refuse_synchronous_standbys(pool).await?;
    let publication = check_logical(pool, source).await?;
    let mut connection = Replication::beside(pool).await?;
    let slot = format!("pgcourier_{:016x}", fastrand::u64(..));
    replication::create_temporary_slot(&mut connection, &slot).await?;
    // Creating the slot may have taken a long time.
    refuse_synchronous_standbys(pool).await?;
    replication::start(&mut connection, &slot, &publication).await?;
    wal.streaming.send_replace(true);
    retry.worked();
    tracing::info!(slot, "the WAL feed is streaming");
    let mut dispatcher =
        Dispatcher { pool, source, wal, places: Vec::new(), may_be_restored: false };
    tokio::select! {
        result = receive(&mut connection, &mut dispatcher) => result,
        result = keep_refusing_synchronous_standbys(pool) => result,
    }
}

/// Decodes inserted rows, and passes them to the feeds.
struct Dispatcher<'a> {
    pool: &'a Pool,
    source: &'a dyn Source,
    wal: &'a Wal,
    /// Where each of the source's columns is in a row of the WAL.
    places: Vec<Option<usize>>,
    /// The server describes the table again after any change to it. If that was a restore, the rows
    /// that follow have numbers which the feeds' cursors have passed already.
    may_be_restored: bool,
}

impl Consumer for Dispatcher<'_> {
    fn take(&mut self, frame: Frame<'_>) -> Result<()> {
        match frame {
            Frame::Keepalive { position, .. } | Frame::Commit { position } => {
                self.wal.advance(position)
            }
            Frame::Relation { columns, .. } => {
                let place =
                    |name: &&str| columns.iter().position(|column| column.name == name.as_bytes());
                self.places = self.source.columns().iter().map(place).collect();
                self.may_be_restored = true;
            }
            Frame::Change { new: Some(values), is_update: false, .. } => {
                let value = |column: usize| match values.get((*self.places.get(column)?)?)? {
                    Value::Binary(bytes) => Some(*bytes),
                    _ => None,
                };
                let (message, bytes) = self.source.decode(&value)?;
                self.wal.dispatch(message, bytes);
            }
            Frame::Change { .. } | Frame::Truncate { .. } => {
                bail!("the publication must be for inserts only")
            }
            Frame::Begin { .. } | Frame::Message { .. } | Frame::Other => {}
        }
        Ok(())
    }

    fn confirmed(&self) -> u64 {
        self.wal.position()
    }

    fn must_flush_before(&mut self, frame: &Frame<'_>) -> bool {
        self.may_be_restored && matches!(frame, Frame::Change { .. })
    }

    async fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.may_be_restored) {
            identity::require_same_tables(self.pool).await?;
        }
        Ok(())
    }
}
