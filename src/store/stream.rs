//! Reading the stream.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use pgcourier_sinks::Message;
use uuid::Uuid;

use super::{Layout, Shard, row};
use crate::cursor::{Cursor, Holder, Seq};
use crate::postgres::Pool;

/// One statement, so one snapshot, reads the holes and what lies above them: otherwise a channel's
/// later row could be seen without its earlier one.
///
/// `seq > x OR seq = ANY (holes)` would be sorted whole before its LIMIT. The lateral join is an
/// ordered index scan for each range. It stops after the row that passes $5 bytes, and a row larger
/// than $5 by itself comes without its payload.
const READ: &str = "
    SELECT shard, seq, id, channel, channel_offset, epoch, key, type, headers,
           CASE WHEN size <= $5 THEN payload END, CASE WHEN size <= $5 THEN payload_bytes END,
           removed, created_at, size,
           CASE WHEN size <= $5 THEN previous END, CASE WHEN size <= $5 THEN previous_bytes END,
           async_commit
    FROM (
        SELECT s.*, sum(s.size + $6::integer) OVER (ROWS UNBOUNDED PRECEDING) AS total
        FROM unnest($2::bigint[], $3::bigint[]) AS owed (first, past), LATERAL (
            SELECT * FROM @schema@.stream
            WHERE shard = $1 AND seq >= owed.first AND seq < owed.past ORDER BY seq LIMIT $4
        ) AS s
        LIMIT $4
    ) AS page
    WHERE total - size - $6 < $5::integer";

/// The result of one read.
#[derive(Clone)]
pub(crate) struct Page {
    pub(crate) messages: Vec<Message>,
    /// Their weight in a memory budget.
    pub(crate) bytes: usize,
    /// Every visible row that was owed, up to this, is in `messages`. `Seq::MAX` if that is all.
    pub(crate) reached: Seq,
    /// The size of the next row, if that was too large for this read.
    pub(crate) oversized: Option<usize>,
}

/// Reads what `cursor` still owes: at most `rows`, and at most one row past `bytes`. The rows are
/// durable when this returns.
pub(crate) async fn read(
    pool: &Pool,
    layout: &Layout,
    shard: Shard,
    cursor: &Cursor,
    rows: usize,
    bytes: usize,
) -> Result<Page> {
    let (firsts, pasts): (Vec<Seq>, Vec<Seq>) = cursor.owed().unzip();
    let (limit, budget, overhead) = (rows as i64, i32::try_from(bytes)?, row::OVERHEAD as i32);
    let sql = layout.centrifugo().map_or(READ, |table| &table.read);
    let found = pool.query(sql, &[&shard, &firsts, &pasts, &limit, &budget, &overhead]).await?;
    if found.iter().any(|row| row.get::<_, bool>(layout.columns().len())) {
        // A durable commit of ours flushes the WAL past every commit that we have seen.
        pool.query("UPDATE @schema@.installation SET flushed_at = now()", &[]).await?;
    }
    let mut page =
        Page { messages: Vec::with_capacity(found.len()), bytes: 0, reached: 0, oversized: None };
    for row in found {
        let (message, weight) = layout.decode(row::values(&row))?;
        ensure!(message.seq > page.reached, "the stream was not read in order");
        if weight - row::OVERHEAD > bytes {
            return Ok(Page { oversized: Some(weight), ..page });
        }
        page.reached = message.seq;
        page.bytes += weight;
        page.messages.push(message);
    }
    if page.messages.len() < rows && page.bytes < bytes {
        page.reached = Seq::MAX;
    }
    Ok(page)
}

/// The transactions that may still add rows to the shard.
pub(crate) async fn holders(
    pool: &Pool,
    layout: &Layout,
    shard: Shard,
) -> Result<BTreeSet<Holder>> {
    let writers = "SELECT virtualtransaction, pid IS NULL FROM pg_locks
                   WHERE locktype = 'relation' AND mode = 'RowExclusiveLock' AND relation = $1::text::regclass
                     AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    let rows = match layout.centrifugo() {
        Some(table) => pool.query(writers, &[&table.table]).await?,
        None => {
            pool.query("SELECT * FROM @schema@.sequence_holders($1::smallint)", &[&shard]).await?
        }
    };
    Ok(rows.iter().map(|row| Holder { transaction: row.get(0), prepared: row.get(1) }).collect())
}

/// Whether any hole up to `through` has a row in it.
pub(crate) async fn fills_a_hole(
    pool: &Pool,
    shard: Shard,
    cursor: &Cursor,
    through: Seq,
) -> Result<bool> {
    let holes = cursor.holes().take_while(|(first, _)| *first <= through);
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
    let page =
        read(pool, layout, shard, &Cursor::new(seq - 1, None, []), 1, i32::MAX as usize).await?;
    Ok(page.messages.first().filter(|message| message.seq == seq).map(|message| message.id))
}
