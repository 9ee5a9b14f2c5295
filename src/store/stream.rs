//! Reading the stream.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use pgcourier_sinks::Message;
use tokio_postgres::Row;
use uuid::Uuid;

use super::row::{self, OVERHEAD};
use super::{Layout, Shard};
use crate::cursor::{Cursor, Seq, Transaction};
use crate::postgres::{Pool, QUERY_TIMEOUT};

/// While no row is larger, a read asks for as many as should fit, and drops any that are too many.
/// That spares the server a running sum of their sizes, which is a third of its work.
const SMALL_ROW: usize = 8 << 10;

static SELECTED: LazyLock<String> =
    LazyLock::new(|| row::columns_up_to("$5") + ", async_commit OR NULL");
static PENDING: LazyLock<String> =
    LazyLock::new(|| pending_rows("SELECT * FROM @schema@.stream", "shard", "seq"));
static READ_SMALL: LazyLock<String> =
    LazyLock::new(|| format!("SELECT {} FROM {} LIMIT $4", *SELECTED, *PENDING));
static READ: LazyLock<String> = LazyLock::new(|| within_bytes(&SELECTED, &PENDING));

/// A FROM clause: up to $4 of `rows` from each of the ranges $2 to $3 of shard $1.
///
/// One statement, so one snapshot, reads the holes and what lies above them: otherwise a channel's
/// later row could be seen without its earlier one. `seq > x OR seq = ANY (holes)` would be sorted
/// whole before its LIMIT; the lateral join is an ordered index scan for each range.
pub(super) fn pending_rows(rows: &str, shard: &str, seq: &str) -> String {
    format!(
        "unnest($2::bigint[], $3::bigint[]) AS owed (first, past), LATERAL (
             {rows} WHERE {shard} = $1 AND {seq} >= owed.first AND {seq} < owed.past ORDER BY {seq} LIMIT $4
         ) AS s"
    )
}

/// A query for `columns` of the first $4 [`owed_rows`], which ends with the one that passes $5 bytes.
pub(super) fn within_bytes(columns: &str, owed: &str) -> String {
    format!(
        "SELECT {columns} FROM (
             SELECT s.*, sum(s.size + {OVERHEAD}) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM {owed} LIMIT $4
         ) AS page
         WHERE total - size - {OVERHEAD} < $5::integer"
    )
}

/// How much to read: at most `rows`, and at most one row past `bytes`.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
    /// Whether to expect small rows only. The page then ends before any other.
    small: bool,
    /// How many rows to make room for.
    expected: usize,
}

impl Limits {
    pub(crate) fn new(rows: usize, bytes: usize) -> Self {
        Self { rows: rows.min(bytes / OVERHEAD), bytes, small: true, expected: 0 }
    }

    /// These limits, fitted to rows like those of `page`: the server would fetch more in vain.
    pub(crate) fn after(self, page: &Rows) -> Self {
        let fitting = (self.bytes * page.messages.len()).checked_div(page.bytes);
        Self {
            rows: fitting.map_or(self.rows, |fitting| self.rows.min(fitting + 1)),
            bytes: page.oversized.unwrap_or(self.bytes),
            small: page.largest <= SMALL_ROW,
            expected: page.messages.len() * 9 / 8,
        }
    }
}

/// The result of one read.
#[derive(Clone, Default)]
pub(crate) struct Rows {
    pub(crate) messages: Vec<Message>,
    /// Their weight in a memory budget.
    pub(crate) bytes: usize,
    /// Every visible row that was owed, up to this, is in `messages`. `Seq::MAX` if that is all.
    pub(crate) reached: Seq,
    /// The weight of the next row, if that needs more memory than this read had.
    pub(crate) oversized: Option<usize>,
    /// The size of the largest row that the read met.
    largest: usize,
}

/// Reads what `cursor` still owes. The rows are durable when this returns.
pub(crate) async fn read(
    pool: &Pool,
    layout: &Layout,
    shard: Shard,
    cursor: &Cursor,
    Limits { rows, bytes, small, expected }: Limits,
) -> Result<Rows> {
    let (sql, whole_up_to) = match layout.centrifugo() {
        Some(table) => (&table.read, bytes),
        None if small => (&*READ_SMALL, SMALL_ROW.min(bytes)),
        None => (&*READ, bytes),
    };
    let mut page = Rows { messages: Vec::with_capacity(expected.min(rows)), ..Rows::default() };
    let mut maybe_unflushed = false;
    let take = |row: Row| {
        if page.largest > whole_up_to || page.bytes >= bytes {
            return Ok(());
        }
        maybe_unflushed |= row.get::<_, Option<bool>>(layout.columns().len()) == Some(true);
        let (message, weight) = layout.decode(row::values(&row))?;
        ensure!(message.seq > page.reached, "the stream was not read in order");
        page.largest = page.largest.max(weight - OVERHEAD);
        if page.largest <= whole_up_to {
            page.reached = message.seq;
            page.bytes += weight;
            page.messages.push(message);
        } else if page.largest > bytes {
            page.oversized = Some(weight);
        }
        Ok(())
    };
    let (firsts, pasts): (Vec<Seq>, Vec<Seq>) = cursor.pending().unzip();
    let (limit, size) = (rows as i64, i32::try_from(whole_up_to)?);
    pool.for_each(QUERY_TIMEOUT, sql, &[&shard, &firsts, &pasts, &limit, &size], take).await?;
    if maybe_unflushed {
        // A durable commit of ours flushes the WAL past every commit that we have seen.
        pool.query("UPDATE @schema@.installation SET flushed_at = now()", &[]).await?;
    }
    if page.largest <= whole_up_to && page.messages.len() < rows && page.bytes < bytes {
        page.reached = Seq::MAX;
    }
    Ok(page)
}

/// The transactions that may still add rows to the shard.
pub(crate) async fn holders(
    pool: &Pool,
    layout: &Layout,
    shard: Shard,
) -> Result<BTreeSet<Transaction>> {
    let of_table = "SELECT * FROM @schema@.writers_of($1::text::regclass)";
    let of_shard = "SELECT * FROM @schema@.writers_of((SELECT @schema@.sequence_of($1::smallint)))";
    let rows = match layout.centrifugo() {
        Some(table) => pool.query(of_table, &[&table.table]).await?,
        None => pool.query(of_shard, &[&shard]).await?,
    };
    Ok(rows
        .iter()
        .map(|row| Transaction { transaction: row.get(0), prepared: row.get(1) })
        .collect())
}

/// Whether any hole up to `through` has a row in it.
pub(crate) async fn any_gap_is_filled(
    pool: &Pool,
    shard: Shard,
    cursor: &Cursor,
    through: Seq,
) -> Result<bool> {
    let holes = cursor.gaps().take_while(|(first, _)| *first <= through);
    let (firsts, pasts): (Vec<Seq>, Vec<Seq>) =
        holes.map(|(first, past)| (first, past.min(through + 1))).unzip();
    let sql = "SELECT FROM unnest($2::bigint[], $3::bigint[]) AS hole (first, past), LATERAL (
                   SELECT FROM @schema@.stream
                   WHERE shard = $1 AND seq >= hole.first AND seq < hole.past ORDER BY seq LIMIT 1
               ) AS s LIMIT 1";
    Ok(!firsts.is_empty() && !pool.query(sql, &[&shard, &firsts, &pasts]).await?.is_empty())
}

/// The `id` of the row at `seq`.
pub(crate) async fn id_at(
    pool: &Pool,
    layout: &Layout,
    shard: Shard,
    seq: Seq,
) -> Result<Option<Uuid>> {
    let limits = Limits { rows: 1, bytes: i32::MAX as usize, small: false, expected: 1 };
    let page = read(pool, layout, shard, &Cursor::new(seq - 1, None, []), limits).await?;
    Ok(page.messages.first().filter(|message| message.seq == seq).map(|message| message.id))
}
