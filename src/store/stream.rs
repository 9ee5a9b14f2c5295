//! Statements on our own stream table.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::Result;

use super::read::{self, Limits, Probe, Query, Rows, SMALL_ROW, pending_rows, within_bytes};
use super::row;
use crate::cursor::{Cursor, Seq, Shard, Transaction};
use crate::postgres::{Client, Pool};

static SELECTED: LazyLock<String> =
    LazyLock::new(|| row::columns_up_to("$5") + ", async_commit OR NULL");
static PENDING: LazyLock<String> =
    LazyLock::new(|| pending_rows("SELECT * FROM @schema@.stream", "shard", "seq"));
static READ_SMALL: LazyLock<String> =
    LazyLock::new(|| format!("SELECT {} FROM {} LIMIT $4", *SELECTED, *PENDING));
static READ: LazyLock<String> = LazyLock::new(|| within_bytes(&SELECTED, &PENDING));

pub(crate) async fn read(
    pool: &Pool,
    shard: Shard,
    cursor: &Cursor,
    limits: Limits,
) -> Result<Rows> {
    let (sql, whole_up_to) = match limits.small {
        true => (&*READ_SMALL, SMALL_ROW.min(limits.bytes)),
        false => (&*READ, limits.bytes),
    };
    let query = Query { sql, whole_up_to, async_commit: row::COLUMNS.len() };
    read::read(pool, query, |found| row::decode(row::values(found)), shard, cursor, limits).await
}

/// Reads each shard's sequence first, so that an idle shard costs no look at the table.
pub(crate) async fn probe(client: &Client, known: &[Seq]) -> Result<Probe> {
    let sql = "
        SELECT drawn, CASE WHEN drawn > known THEN
            (SELECT max(seq) FROM @schema@.stream WHERE shard = (place - 1)::smallint AND seq > known) END AS head,
            current_setting('synchronous_standby_names') = '' AS commits_are_local
        FROM unnest($1::bigint[]) WITH ORDINALITY AS u (known, place),
             coalesce(pg_sequence_last_value(@schema@.sequence_of(place::integer - 1)), 0) AS drawn";
    read::probe(client, sql, known).await
}

/// For each shard, a cursor that covers everything committed so far.
pub(crate) async fn latest_cursors(client: &Client) -> Result<Vec<Cursor>> {
    let sql = "
        SELECT highest, holes
        FROM generate_series(0, @schema@.shard_count() - 1) AS shard, @schema@.cursor_at(shard, 'infinity')";
    read::cursors(client, sql).await
}

/// The transactions that may still add rows to `shard`.
pub(crate) async fn in_flight(pool: &Pool, shard: Shard) -> Result<BTreeSet<Transaction>> {
    let sql = "SELECT * FROM @schema@.writers_of((SELECT @schema@.sequence_of($1::smallint)))";
    Ok(read::transactions(&pool.query(sql, &[&shard]).await?))
}

/// Whether any of the cursor's gaps up to `through` has a row in it.
pub(crate) async fn any_gap_is_filled(
    pool: &Pool,
    shard: Shard,
    cursor: &Cursor,
    through: Seq,
) -> Result<bool> {
    let gaps = cursor.gaps().take_while(|(first, _)| *first <= through);
    let (firsts, pasts): (Vec<Seq>, Vec<Seq>) =
        gaps.map(|(first, past)| (first, past.min(through + 1))).unzip();
    let sql = "SELECT FROM unnest($2::bigint[], $3::bigint[]) AS gap (first, past), LATERAL (
                   SELECT FROM @schema@.stream
                   WHERE shard = $1 AND seq >= gap.first AND seq < gap.past ORDER BY seq LIMIT 1
               ) AS s LIMIT 1";
    Ok(!firsts.is_empty() && !pool.query(sql, &[&shard, &firsts, &pasts]).await?.is_empty())
}
