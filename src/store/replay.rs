//! A shard's replay. `migrations/definitions/replay.sql` explains how one works.

use anyhow::Result;
use jiff::Timestamp;

use super::ranges::Ranges;
use crate::cursor::{Seq, SeqSet, Shard};
use crate::postgres::{Client, Pool};

/// The rows that a replay has made pending again. By default there are none.
#[derive(Clone, Default)]
pub(crate) struct Replay {
    pub(crate) span: SeqSet,
    /// The part of the span that the replay has not passed yet.
    pub(crate) remaining: SeqSet,
    /// The remaining rows that are to be sent: those in this time range and on these channels.
    pub(crate) since: Option<Timestamp>,
    pub(crate) until: Option<Timestamp>,
    pub(crate) pattern: Option<String>,
}

/// The replay that was started last on this shard.
pub(crate) async fn load(pool: &Pool, sink: &str, shard: Shard) -> Result<Replay> {
    let sql = "SELECT span, remaining, since, until, pattern FROM @schema@.replays
               WHERE sink = $1 AND shard = $2 AND state <> 'asked'";
    let Some(row) = pool.query(sql, &[&sink, &shard]).await?.pop() else {
        return Ok(Replay::default());
    };
    let set = |column| row.try_get(column).map(|Ranges(ranges)| SeqSet::from_iter(ranges));
    Ok(Replay {
        span: set("span")?,
        remaining: set("remaining")?,
        since: row.get("since"),
        until: row.get("until"),
        pattern: row.get("pattern"),
    })
}

/// Sets the rows that the replay has yet to pass. It does nothing if `term` is over.
pub(crate) async fn rewind(
    client: &Client,
    sink: &str,
    shard: Shard,
    term: i64,
    remaining: &SeqSet,
) -> Result<()> {
    let (firsts, pasts): (Vec<Seq>, Vec<Seq>) = remaining.ranges().unzip();
    let sql = "
        UPDATE @schema@.replays r
        SET remaining = (SELECT coalesce(range_agg(int8range(first, past)), '{}')
                         FROM unnest($4::bigint[], $5::bigint[]) AS u (first, past))
        FROM @schema@.cursors c
        WHERE (c.sink, c.shard, c.term) = ($1, $2, $3) AND (r.sink, r.shard) = (c.sink, c.shard) AND r.state <> 'asked'";
    client.query(sql, &[&sink, &shard, &term, &firsts, &pasts]).await.map(drop)
}

/// Starts or cancels a replay, if a command has asked for that. If this returns true, the stored
/// cursor has changed and `term` is over.
pub(crate) async fn apply_request(
    client: &Client,
    sink: &str,
    shard: Shard,
    term: i64,
) -> Result<bool> {
    let sql = "SELECT @schema@.turn_replay($1, $2, $3)";
    Ok(client.query_one(sql, &[&sink, &shard, &term]).await?.get(0))
}
