//! Logical capture: reading the permanent slot, by the one relay that holds the maintenance lock.
//!
//! Changes are appended to the stream in the same transaction as their position, and only then
//! confirmed. So each is appended once, and no sink has a say in how long the WAL is kept.
//! `migrations/0011_capture_logical.sql` turns them into publications.

mod batch;
pub(crate) mod slot;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use batch::Batch;
use futures_util::FutureExt;
use tokio_postgres::types::PgLsn;

use crate::postgres::pgoutput::{self, Frame};
use crate::postgres::{Pool, Replication, SILENCE, explain};
use crate::retry::{Alarm, Retry};

const INTERVAL: Duration = Duration::from_secs(1);

/// A walsender that the server counts as a synchronous standby would hold up every commit.
const COULD_BE_SYNCHRONOUS: &str = r#"
    regexp_split_to_array(lower(current_setting('synchronous_standby_names')), '[\s,()"]+')
        && ARRAY['*', lower(current_setting('application_name'))]"#;

pub(crate) const LOST: &str = "the capture's replication slot is gone, and changes are being missed; for each logical \
    capture run: pgcourier capture add TABLE --via logical --backfill";

struct Slot {
    name: String,
    secret: String,
    appended: (u64, i64),
    publications: String,
}

/// Runs for ever.
pub(crate) async fn run(pool: &Pool) {
    let mut retry = Alarm::new("logical capture").retry();
    loop {
        let result = match find_slot(pool).await {
            Ok(Some(slot)) => read(pool, slot, &mut retry).await,
            other => other.map(drop),
        };
        match result {
            Ok(()) => retry.worked(),
            Err(error) => {
                let cause = explain(&error);
                retry.failed(&cause);
                let _ = report(pool, Some(&cause)).await;
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn report(pool: &Pool, error: Option<&str>) -> Result<()> {
    let sql =
        "UPDATE @schema@.capture_slot SET last_error = $1 WHERE last_error IS DISTINCT FROM $1";
    pool.query(sql, &[&error]).await.map(drop)
}

/// The slot to read, if any table is captured through one.
async fn find_slot(pool: &Pool) -> Result<Option<Slot>> {
    let sql = format!(
        "SELECT name, secret::text, commit_lsn, number, lost, {COULD_BE_SYNCHRONOUS} AS synchronous,
                format('%I,%I', @schema@.capture_publication(true), @schema@.capture_publication(false)) AS publications
         FROM @schema@.capture_slot JOIN @schema@.capture_slot_state USING (name)
         WHERE EXISTS (SELECT FROM @schema@.captures WHERE via = 'logical')"
    );
    let Some(row) = pool.query(&sql, &[]).await?.pop() else { return Ok(None) };
    ensure!(!row.get::<_, bool>("lost"), LOST);
    ensure!(
        !row.get::<_, bool>("synchronous"),
        "synchronous_standby_names could take the relay for a standby, so the slot is not read and \
         retains WAL; name the standbys there in place of *"
    );
    let appended = (row.get::<_, PgLsn>("commit_lsn").into(), row.get("number"));
    Ok(Some(Slot {
        name: row.get("name"),
        secret: row.get("secret"),
        appended,
        publications: row.get("publications"),
    }))
}

/// Returns when the slot is no longer wanted.
async fn read(pool: &Pool, slot: Slot, retry: &mut Retry) -> Result<()> {
    let mut connection = Replication::beside(pool).await?;
    let formats = "SET search_path = pg_catalog; SET DateStyle = ISO; SET IntervalStyle = postgres;
                   SET extra_float_digits = 1; SET bytea_output = hex";
    connection.query(formats).await?;
    let options =
        format!("proto_version '1', messages 'true', publication_names '{}'", slot.publications);
    connection
        .start(&format!("START_REPLICATION SLOT {} LOGICAL 0/0 ({options})", slot.name))
        .await?;
    tracing::info!(slot = slot.name, "capturing from the WAL");
    let wanted = async {
        loop {
            tokio::time::sleep(INTERVAL).await;
            if find_slot(pool).await?.is_none_or(|now| now.name != slot.name) {
                return Ok(());
            }
        }
    };
    let mut reader = Reader { connection, pool, slot: &slot.name, confirmed: 0 };
    tokio::select! {
        result = reader.run(Batch::new(&slot.secret, slot.appended), retry) => result,
        result = wanted => result,
    }
}

struct Reader<'a> {
    connection: Replication,
    pool: &'a Pool,
    slot: &'a str,
    confirmed: u64,
}

impl Reader<'_> {
    async fn run(&mut self, mut batch: Batch, retry: &mut Retry) -> Result<()> {
        let began = Instant::now();
        let (mut heard, mut told) = (began, began);
        let mut reported = false;
        loop {
            let mut next = tokio::time::timeout(INTERVAL, self.connection.next()).await.ok();
            let mut asked = false;
            while let Some(bytes) = next.transpose()? {
                heard = Instant::now();
                let frame = pgoutput::decode(&bytes)?;
                asked |= matches!(frame, Frame::Keepalive { reply: true, .. });
                if batch.is_ended_by(&frame) {
                    self.append(&mut batch).await?;
                }
                batch.take_in(frame)?;
                next = if told.elapsed() < INTERVAL {
                    self.connection.next().now_or_never()
                } else {
                    None
                };
            }
            if heard.elapsed() > SILENCE {
                bail!("the walsender is silent");
            }
            self.append(&mut batch).await?;
            if asked || told.elapsed() >= INTERVAL {
                self.connection.confirm(self.confirmed, !asked).await?;
                told = Instant::now();
            }
            // An append that failed before fails again soon after connecting.
            if !reported && began.elapsed() > 2 * INTERVAL {
                reported = true;
                retry.worked();
                report(self.pool, None).await?;
            }
        }
    }

    /// Keeps the replication connection alive meanwhile.
    async fn append(&mut self, batch: &mut Batch) -> Result<()> {
        if let Some(taken) = batch.take()? {
            let (pool, slot) = (self.pool, self.slot);
            let mut write = std::pin::pin!(async move {
                let sql =
                    "SELECT @schema@.append_captured($1, $2, $3, $4, $5, $6::text::jsonb)::text";
                let (from, to) = (PgLsn::from(taken.from.0), PgLsn::from(taken.to.0));
                pool.query_slow(
                    sql,
                    &[&slot, &from, &taken.from.1, &to, &taken.to.1, &taken.tables],
                )
                .await
            });
            while tokio::time::timeout(INTERVAL, &mut write).await.ok().transpose()?.is_none() {
                self.connection.confirm(self.confirmed, false).await?;
            }
        }
        self.confirmed = batch.received();
        Ok(())
    }
}
