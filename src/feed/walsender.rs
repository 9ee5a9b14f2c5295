//! The replication connection of logical mode, with its temporary slot.
//!
//! The slot is only a faster view of the table, never a record of progress. So everything received
//! is confirmed at once, and no sink can make it retain WAL.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::wal::Wal;
use crate::postgres::pgoutput::{self, Frame, Value};
use crate::postgres::{Fatal, Pool, Replication, SILENCE, explain, obstacle_to_replication};
use crate::retry::{Alarm, Retry};
use crate::store::Layout;

const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// A slot is kept for this many intervals after the last shard has gone elsewhere.
const UNUSED_FOR: u32 = 3;

/// Checks that the server and the role allow logical mode, and returns the publication's name.
pub(crate) async fn check_logical(pool: &Pool, layout: &Layout) -> Result<String> {
    let refuse = |(problem, fix): (String, String)| {
        Fatal::new(
            format!("cannot use mode = \"logical\": {problem}"),
            format!("{fix}, or use mode = \"polling\""),
        )
    };
    let pooled = pool.borrow().await?;
    let obstacle = tokio::time::timeout(SILENCE, obstacle_to_replication(&pooled.client)).await??;
    pooled.hand_back();
    if let Some(obstacle) = obstacle {
        bail!(refuse(obstacle));
    }
    let table = layout.centrifugo().map(|table| &table.table);
    let sql = "SELECT CASE WHEN $1::text IS NULL THEN @schema@.ensure_publication() ELSE @schema@.publish_inserts($1::regclass) END";
    match pool.query_one(sql, &[&table]).await {
        Ok(row) => Ok(row.get(0)),
        Err(error) if crate::postgres::is_denied(&error) => {
            let sql = "SELECT quote_ident(current_database()), relowner::regrole::text
                       FROM pg_class WHERE oid = coalesce($1::text, '@schema@.stream')::regclass";
            let found = pool.query_one(sql, &[&table]).await?;
            let (database, owner): (&str, &str) = (found.get(0), found.get(1));
            let once = if table.is_some() {
                format!(" and start a relay once as {owner}")
            } else {
                String::new()
            };
            let problem = format!("may not create the publication: {}", explain(&error));
            bail!(refuse((
                problem,
                format!("run GRANT CREATE ON DATABASE {database} TO {owner}{once}")
            )))
        }
        Err(error) => Err(error),
    }
}

/// Keeps a slot streaming into `wal` whenever this process has a feed.
pub(super) async fn run(pool: &Pool, layout: &Layout, wal: &Wal) {
    let mut retry = Alarm::new("the WAL feed (polling meanwhile)").retry();
    loop {
        while wal.wanted.receiver_count() == 0 {
            tokio::time::sleep(STATUS_INTERVAL / 10).await;
        }
        let Err(error) = tokio::select! {
            result = stream(pool, layout, wal, &mut retry) => result,
            () = unused(wal) => {
                wal.stop();
                continue;
            }
        };
        wal.stop();
        tokio::time::sleep(retry.failed(&explain(&error)).max(STATUS_INTERVAL)).await;
    }
}

async fn unused(wal: &Wal) {
    let mut checks = 0;
    while checks < UNUSED_FOR {
        tokio::time::sleep(STATUS_INTERVAL).await;
        checks = if wal.wanted.receiver_count() == 0 { checks + 1 } else { 0 };
    }
}

/// The WAL shows a commit before a synchronous standby has it, and the relay itself could be
/// counted as that standby.
async fn refuse_synchronous_standbys(pool: &Pool) -> Result<()> {
    let found = pool.query_one("SELECT current_setting('synchronous_standby_names')", &[]).await?;
    ensure!(
        found.get::<_, &str>(0).is_empty(),
        "synchronous_standby_names is set, so the WAL shows rows that a failover can lose"
    );
    Ok(())
}

async fn stream(pool: &Pool, layout: &Layout, wal: &Wal, retry: &mut Retry) -> Result<Infallible> {
    refuse_synchronous_standbys(pool).await?;
    let publication = check_logical(pool, layout).await?;
    let mut connection = Replication::beside(pool).await?;
    // Making a slot waits for running transactions. As SQL, unlike as a replication command, it
    // notices a relay that dies meanwhile, and so does not outlive it.
    let slot = format!("pgcourier_{:016x}", fastrand::u64(..));
    connection
        .query(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput', true)"))
        .await?;
    refuse_synchronous_standbys(pool).await?;
    let options =
        format!("proto_version '1', binary 'true', publication_names '\"{publication}\"'");
    connection.start(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})")).await?;
    wal.streaming.send_replace(true);
    retry.worked();
    tracing::info!(slot, "the WAL feed is streaming");
    tokio::select! {
        result = receive(&mut connection, layout, wal) => result,
        result = keep_refusing_synchronous_standbys(pool) => result,
    }
}

async fn keep_refusing_synchronous_standbys(pool: &Pool) -> Result<Infallible> {
    loop {
        tokio::time::sleep(STATUS_INTERVAL).await;
        refuse_synchronous_standbys(pool).await?;
    }
}

async fn receive(connection: &mut Replication, layout: &Layout, wal: &Wal) -> Result<Infallible> {
    let mut status = tokio::time::interval(STATUS_INTERVAL);
    status.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    // Where each of the layout's columns is in a row of the WAL.
    let mut places = Vec::<Option<usize>>::new();
    let mut heard = Instant::now();
    let mut busy = false;
    loop {
        let bytes = tokio::select! {
            bytes = connection.next() => bytes?,
            _ = status.tick() => {
                if std::mem::take(&mut busy) {
                    heard = Instant::now();
                }
                ensure!(heard.elapsed() < SILENCE, "the walsender is silent");
                connection.confirm(wal.position(), true).await?;
                continue;
            }
        };
        busy = true;
        // Megabytes can come without a wait, and the feeds that this wakes must get their turn.
        tokio::task::coop::consume_budget().await;
        match pgoutput::decode(&bytes)? {
            Frame::Keepalive { position, reply } => {
                wal.advance(position);
                if reply {
                    connection.confirm(wal.position(), false).await?;
                }
            }
            Frame::Commit { position } => wal.advance(position),
            Frame::Relation { columns, .. } => {
                let place = |name: &&str| columns.iter().position(|column| column.0 == *name);
                places = layout.columns().iter().map(place).collect();
            }
            Frame::Change { new: Some(values), is_update: false, .. } => {
                let (message, bytes) =
                    layout.decode(|column| match values.get((*places.get(column)?)?)? {
                        Value::Binary(bytes) => Some(*bytes),
                        _ => None,
                    })?;
                wal.dispatch(message, bytes);
            }
            Frame::Change { .. } | Frame::Truncate { .. } => {
                bail!("the publication must be for inserts only")
            }
            Frame::Begin { .. } | Frame::Message { .. } | Frame::Other => {}
        }
    }
}
