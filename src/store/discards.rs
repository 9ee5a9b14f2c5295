//! The record of discarded messages. `migrations/definitions/discards.sql` explains it.

use std::collections::HashSet;

use anyhow::Result;
use pgcourier_sinks::Message;

use crate::cursor::{Seq, Shard};
use crate::postgres::Pool;

/// The highest discarded `seq`, or 0.
pub(crate) async fn highest(pool: &Pool, sink: &str, shard: Shard) -> Result<Seq> {
    let sql = "SELECT coalesce(max(seq), 0) FROM @schema@.discards WHERE sink = $1 AND shard = $2";
    Ok(pool.query_one(sql, &[&sink, &shard]).await?.get(0))
}

/// The `seq` of those `messages` that were discarded.
pub(crate) async fn among(
    pool: &Pool,
    sink: &str,
    shard: Shard,
    messages: &[Message],
) -> Result<HashSet<Seq>> {
    let (seqs, ids): (Vec<_>, Vec<_>) = messages.iter().map(|it| (it.seq, it.id)).unzip();
    let sql = "
        SELECT u.seq FROM unnest($3::bigint[], $4::uuid[]) AS u (seq, id)
        WHERE EXISTS (SELECT FROM @schema@.discards d
                      WHERE (d.sink, d.shard, d.seq, d.id) = ($1, $2, u.seq, u.id) OFFSET 0)";
    let rows = pool.query(sql, &[&sink, &shard, &seqs, &ids]).await?;
    Ok(rows.iter().map(|row| row.get(0)).collect())
}
