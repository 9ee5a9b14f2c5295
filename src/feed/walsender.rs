//! The replication connection of logical mode, with its temporary slot.
//!
//! The slot is only a faster view of the table, never a record of progress. So everything received
//! is confirmed at once, and no sink can make it retain WAL.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::wal::Wal;
use crate::postgres::pgoutput::{self, Frame};
use crate::postgres::{Fatal, Pool, Replication, explain};
use crate::retry::{Alarm, Retry};
use crate::store::row;

const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// After this much silence either side gives the other up. A walsender that is replaying a giant
/// transaction answers only every half of it.
const SILENCE: Duration = Duration::from_secs(20);
/// A slot is kept for this many intervals after the last shard has gone elsewhere.
const UNUSED_FOR: u32 = 3;

/// Checks that the server and the role allow logical mode, and returns the publication's name.
pub(crate) async fn check_logical(pool: &Pool) -> Result<String> {
    let sql = "
        SELECT current_setting('wal_level'), quote_ident(current_user), quote_ident(current_database()),
               rolsuper OR rolreplication OR EXISTS (
                   SELECT FROM pg_roles r WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'member')),
               (SELECT relowner::regrole::text FROM pg_class WHERE oid = '@schema@.stream'::regclass)
        FROM pg_roles WHERE rolname = current_user";
    let found = pool.query_one(sql, &[]).await?;
    let (level, role, database, owner): (&str, &str, &str, &str) =
        (found.get(0), found.get(1), found.get(2), found.get(4));
    let refuse = |problem: String, fix: String| {
        Fatal::new(
            format!("cannot use mode = \"logical\": {problem}"),
            format!("{fix}, or use mode = \"polling\""),
        )
    };
    if level != "logical" {
        bail!(refuse(
            format!("wal_level is {level:?}"),
            "run ALTER SYSTEM SET wal_level = logical and restart PostgreSQL".into()
        ));
    }
    if !found.get::<_, bool>(3) {
        let fix = format!(
            "run ALTER ROLE {role} REPLICATION (on Amazon RDS: GRANT rds_replication TO {role})"
        );
        bail!(refuse(format!("role {role} may not replicate"), fix));
    }
    match pool.query_one("SELECT @schema@.ensure_publication()", &[]).await {
        Ok(row) => Ok(row.get(0)),
        Err(error) if crate::postgres::is_denied(&error) => {
            let problem = format!("role {owner} may not create the publication");
            bail!(refuse(problem, format!("run GRANT CREATE ON DATABASE {database} TO {owner}")))
        }
        Err(error) => Err(error),
    }
}

/// Keeps a slot streaming into `wal` whenever this process has a feed.
pub(super) async fn run(pool: &Pool, wal: &Wal) {
    let mut retry = Alarm::new("the WAL feed (polling meanwhile)").retry();
    loop {
        while wal.wanted.receiver_count() == 0 {
            tokio::time::sleep(STATUS_INTERVAL / 10).await;
        }
        let Err(error) = tokio::select! {
            result = stream(pool, wal, &mut retry) => result,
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

async fn stream(pool: &Pool, wal: &Wal, retry: &mut Retry) -> Result<Infallible> {
    refuse_synchronous_standbys(pool).await?;
    let publication = check_logical(pool).await?;
    let mut connection = Replication::connect(&pool.connector).await?;
    ensure!(
        connection.query(&pool.witness_query()).await?.as_deref() == Some("t"),
        "the server has changed"
    );
    // Making a slot waits for running transactions. As SQL, unlike as a replication command, it
    // notices a relay that dies meanwhile, and so does not outlive it.
    let slot = format!("pgcourier_{:016x}", fastrand::u64(..));
    let timeouts = "SET statement_timeout = 0; SET lock_timeout = 0; SET idle_session_timeout = '20s'; SET client_min_messages = warning; SET wal_sender_timeout";
    connection.query(&format!("{timeouts} = {}", SILENCE.as_millis())).await?;
    connection.query(crate::postgres::NOTICE_DEPARTURE).await?;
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
        result = receive(&mut connection, wal) => result,
        result = keep_refusing_synchronous_standbys(pool) => result,
    }
}

async fn keep_refusing_synchronous_standbys(pool: &Pool) -> Result<Infallible> {
    loop {
        tokio::time::sleep(STATUS_INTERVAL).await;
        refuse_synchronous_standbys(pool).await?;
    }
}

async fn receive(connection: &mut Replication, wal: &Wal) -> Result<Infallible> {
    let mut status = tokio::time::interval(STATUS_INTERVAL);
    status.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut places, mut heard, mut busy) = (Vec::new(), Instant::now(), false);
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
        match pgoutput::decode(&bytes)? {
            Frame::Keepalive { position, reply } => {
                wal.advance(position);
                if reply {
                    connection.confirm(wal.position(), false).await?;
                }
            }
            Frame::Commit { position } => wal.advance(position),
            Frame::Relation { columns } => {
                let place = |name: &&str| columns.iter().position(|column| column == name);
                places = row::COLUMNS
                    .iter()
                    .map(place)
                    .collect::<Option<_>>()
                    .context("the publication is not the stream's")?;
            }
            Frame::Insert { values } => {
                let (message, bytes) = row::decode(|column| *values.get(*places.get(column)?)?)?;
                wal.dispatch(message, bytes);
            }
            Frame::Other => {}
        }
    }
}
