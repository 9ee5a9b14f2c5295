//! A shard's replay. `migrations/definitions/replay.sql` explains how one works.

use anyhow::Result;
use jiff::Timestamp;

use super::ranges::Ranges;
use crate::cursor::{Seq, Shard};
use crate::postgres::{Client, Pool};

/// The rows that a replay has made pending again. By default there are none.
#[derive(Clone, Default)]
pub(crate) struct Replay {
    /// Half-open ranges of `seq`, in order.
    pub(crate) span: Vec<(Seq, Seq)>,
    /// The rows of the span that are to be sent: those in this time range and on these channels.
    pub(crate) since: Option<Timestamp>,
    pub(crate) until: Option<Timestamp>,
    pub(crate) pattern: Option<String>,
}

/// The replay that was started last on this shard.
pub(crate) async fn load(pool: &Pool, sink: &str, shard: Shard) -> Result<Replay> {
    let sql = "SELECT span, since, until, pattern FROM @schema@.replays
               WHERE sink = $1 AND shard = $2 AND state <> 'asked'";
    let Some(row) = pool.query(sql, &[&sink, &shard]).await?.pop() else {
        return Ok(Replay::default());
    };
    let Ranges(span) = row.try_get(0)?;
    Ok(Replay { span, since: row.get(1), until: row.get(2), pattern: row.get(3) })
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
