//! Publishing the rows that a captured table already has, on several connections at once.
//!
//! `migrations/definitions/capture_backfill.sql` explains how a row is kept in order with its changes. This
//! module reads the ranges, builds their messages, and chooses how many rows a range has: more while appends
//! are fast, and fewer when one is slow, or a range has a locked row or very large ones.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;

use super::message::{Builder, Op, Origin, transaction_fields};
use super::reader;
use super::table::Table;
use crate::postgres::pgoutput::Value;
use crate::postgres::{Client, Pool, copy, is_busy};
use crate::store::admin::backfill::{self as store, Layout, Range, RangeId};
use crate::store::admin::captures::Existing;
use crate::store::capture::built::Built;

const CONNECTIONS: usize = 4;
const FIRST_ROWS: i32 = 32;
const MAX_ROWS: i32 = 4000;
/// A range grows until its messages are this large, and is cut again if its rows are twice as large.
const TARGET_BYTES: usize = 2 << 20;
/// How long an append should take, and how long if its rows are locked throughout, which can delay the
/// application.
const TARGET_TIME: Duration = Duration::from_millis(200);
const TARGET_TIME_WITH_LOCKS: Duration = Duration::from_millis(40);
/// A failed optimistic append is wasted, so after one this many ranges do not try that.
const CAUTIOUS_RANGES: u32 = 32;

pub(crate) struct Capture<'a> {
    name: &'a str,
    is_logical: bool,
    is_outbox: bool,
}

impl<'a> From<&'a Existing> for Capture<'a> {
    fn from(capture: &'a Existing) -> Self {
        Self {
            name: &capture.name,
            is_logical: capture.via == "logical",
            is_outbox: capture.spec.is_outbox(),
        }
    }
}

struct Backfill<'a> {
    capture: Capture<'a>,
    /// The ranges that no connection is working on. The first in key order is last.
    ranges: Mutex<Vec<RangeId>>,
    published: AtomicU64,
    /// How many more ranges are appended in the way that tolerates changed rows.
    cautious_for: AtomicU32,
    /// Takes the number of rows published, and what the backfill is waiting for if anything.
    progress: &'a (dyn Fn(u64, &'static str) + Sync),
}

/// The rows of one range, ready to append.
#[derive(Default)]
struct Rows {
    messages: Built,
    versions: Vec<i64>,
}

/// Starts or resumes a backfill, and returns how many rows it has published in all. `pool` must belong to
/// the session of `client`.
pub(crate) async fn run(
    client: &Client,
    pool: &Pool,
    capture: Capture<'_>,
    progress: &(dyn Fn(u64, &'static str) + Sync),
) -> Result<u64> {
    let mut ranges = store::begin(client, capture.name).await?;
    ranges.reverse();
    // The rows of an outbox share channels, so they are published strictly in key order.
    let wanted = if capture.is_outbox { 1 } else { CONNECTIONS };
    let mut clients = vec![pool.connect().await?];
    let needs_slot = capture.is_logical && !capture.is_outbox;
    if needs_slot {
        // The slot's reader must have its connection before we take what the server has left.
        pool.borrow().await?.hand_back();
    }
    while clients.len() < wanted
        && let Ok(another) = pool.connect().await
    {
        clients.push(another);
    }
    let backfill = Backfill {
        capture,
        ranges: Mutex::new(ranges),
        published: 0.into(),
        cautious_for: 0.into(),
        progress,
    };
    tokio::select! {
        done = try_join_all(clients.iter().map(|client| backfill.work(client))) => done?,
        Err(error) = reader::stand_in(pool), if needs_slot => return Err(error),
    };
    futures_util::future::join_all(clients.into_iter().map(Client::close)).await;
    Ok(backfill.published.load(Relaxed))
}

impl Backfill<'_> {
    async fn work(&self, client: &Client) -> Result<()> {
        store::join(client, self.capture.name).await?;
        // Ranges that this connection could not publish at their size, as a stack like the shared one.
        let (mut own, mut size) = (Vec::new(), FIRST_ROWS);
        let mut known = None;
        loop {
            let next = match own.is_empty() {
                true => cut(client, &mut *self.ranges.lock().await, size).await,
                false => cut(client, &mut own, size).await,
            };
            let range = match next {
                Ok(Some(range)) => range,
                Ok(None) => return Ok(()),
                Err(error) if is_busy(&error) => {
                    (self.progress)(
                        self.published.load(Relaxed),
                        "(waiting for a lock on the table)",
                    );
                    continue;
                }
                Err(error) => return Err(error),
            };
            match self.publish(client, range, size, &mut known).await {
                Ok(Some(next_size)) => {
                    size = next_size;
                    continue;
                }
                Err(error) if !is_busy(&error) => return Err(error),
                Err(_) if size == 1 => {
                    (self.progress)(self.published.load(Relaxed), "(waiting for a locked row)")
                }
                _ => {}
            }
            own.push(range);
            // The table may have been altered.
            known = None;
            size = (size / 2).max(1);
        }
    }

    /// Publishes a range that was cut at `size` rows. Returns the size for the next, or `None` if this one
    /// must be tried again in smaller parts.
    async fn publish(
        &self,
        client: &Client,
        range: RangeId,
        size: i32,
        known: &mut Option<(Layout, Table)>,
    ) -> Result<Option<i32>> {
        let (layout, table) = match known {
            Some(known) => known,
            None => {
                let (layout, description) = store::layout(client, self.capture.name).await?;
                known.insert((layout, Table::new(description)?))
            }
        };
        let range = store::describe(client, range, layout).await?;
        let rows = match read(client, &range, table, false).await {
            Ok(Some(rows)) => rows,
            Err(error) if is_busy(&error) => return Err(error),
            // The server may be unable to print one of the values, or the table was just altered.
            _ if size > 1 => return Ok(None),
            _ => read(client, &range, table, true).await?.context("a row is too large")?,
        };
        let Capture { is_logical, is_outbox, .. } = self.capture;
        if is_logical && !is_outbox && !rows.versions.is_empty() {
            self.await_earlier_changes(client).await?;
        }
        let (start, bytes) = (Instant::now(), rows.messages.bytes());
        let is_optimistic =
            self.cautious_for.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err();
        let appended =
            store::append(client, &range, &rows.versions, rows.messages, is_optimistic).await;
        let Some(published) =
            appended.inspect_err(|_| self.cautious_for.store(CAUTIOUS_RANGES, Relaxed))?
        else {
            return Ok(None);
        };
        self.published.fetch_max(published, Relaxed);
        (self.progress)(self.published.load(Relaxed), "");
        let holds_rows = !is_logical && !is_outbox && !is_optimistic;
        let target = if holds_rows { TARGET_TIME_WITH_LOCKS } else { TARGET_TIME };
        let room =
            (target.div_duration_f64(start.elapsed())).min(TARGET_BYTES as f64 / bytes as f64);
        Ok(Some(((f64::from(size) * room.clamp(0.5, 2.0)).ceil() as i32).min(MAX_ROWS)))
    }

    async fn await_earlier_changes(&self, client: &Client) -> Result<()> {
        let (watermark, start) = (store::write_watermark(client).await?, Instant::now());
        loop {
            let pause =
                (start.elapsed() / 2).clamp(Duration::from_millis(2), Duration::from_millis(200));
            tokio::time::sleep(pause).await;
            if store::has_passed(client, watermark).await? {
                return Ok(());
            }
            if start.elapsed() > Duration::from_secs(2) {
                let remark =
                    "(waiting for earlier changes to be read from the slot; see pgcourier status)";
                (self.progress)(self.published.load(Relaxed), remark);
            }
        }
    }
}

/// Takes about `size` rows from the last of `ranges`.
async fn cut(client: &Client, ranges: &mut Vec<RangeId>, size: i32) -> Result<Option<RangeId>> {
    let Some(&last) = ranges.last() else { return Ok(None) };
    let piece = store::cut(client, last, size).await?;
    ranges.pop_if(|last| *last == piece);
    Ok(Some(piece))
}

/// Returns `None` if the rows are too large to hold at once. With `as_json`, the server converts them,
/// and limits the size of each.
async fn read(
    client: &Client,
    range: &Range<'_>,
    table: &Table,
    as_json: bool,
) -> Result<Option<Rows>> {
    let mut lines = pin!(store::read(client, range, as_json).await?);
    let transaction = transaction_fields(&range.source["txid"], &range.source["time"]);
    let lsn = range.source["lsn"].as_u64();
    let (mut rows, mut builder) = (Rows::default(), Builder::default());
    if table.outbox.is_none() {
        rows.messages.declare(&table.name, &table.column_types);
    }
    while let Some(line) = lines.try_next().await? {
        if !as_json && rows.messages.bytes() + line.len() > 2 * TARGET_BYTES {
            return Ok(None);
        }
        let fields = Vec::from_iter(copy::values(&line));
        let version = str::from_utf8(fields[0].as_deref().unwrap_or_default())?.parse()?;
        let origin =
            Origin { transaction: &transaction, lsn, commit: None, row_version: Some(version) };
        rows.versions.push(version);
        if as_json {
            let json = fields.get(1).and_then(Option::as_deref).context("a row has no JSON")?;
            builder.add_json(&mut rows.messages, table.relation, Some(table), origin, json);
        } else {
            let values =
                fields[1..].iter().map(|field| field.as_deref().map_or(Value::Null, Value::Text));
            builder.add(&mut rows.messages, table, origin, Op::Read, None, Some(values.collect()));
        }
    }
    Ok(Some(rows))
}
