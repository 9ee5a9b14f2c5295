//! The stored cursor of each sink and shard.

use anyhow::{Context, Result};

use super::ranges::Ranges;
use crate::cursor::{Cursor, FeedMode, Shard};
use crate::postgres::{Client, Pool};

/// One unbroken period in which one relay leads a shard.
#[derive(Clone, Copy)]
pub(crate) struct Term {
    /// Higher than that of any earlier term. A write that names an older term changes nothing.
    pub(crate) number: i64,
    /// Raised whenever a replay moves the cursor, which makes a broker's copy of it invalid.
    pub(crate) generation: i64,
    /// The term since which every leader has kept a copy of the cursor in the broker.
    pub(crate) copied_since: Option<i64>,
}

/// Comparing these with a broker's copy shows whether either side has gone back in time. Their
/// names are those of the columns, and of the fields in that copy.
#[derive(Clone, Copy, Default)]
pub(crate) struct DeadLetterCounts {
    /// How many times messages have been parked.
    pub(crate) parkings: i64,
    /// How many of an exactly-once sink's commits have redelivered dead letters.
    pub(crate) releases: i64,
}

/// What a new term starts from.
pub(crate) struct TermStart {
    pub(crate) term: Term,
    pub(crate) cursor: Cursor,
    pub(crate) counts: DeadLetterCounts,
}

/// Begins a term that is higher than both the last one and `above`. `copied` says that a broker will
/// keep a copy of the cursor. Also returns whether the cursor is stranded: ahead of the stream.
pub(crate) async fn begin_term(
    client: &Client,
    sink: &str,
    shard: Shard,
    leader: &str,
    above: i64,
    copied: bool,
) -> Result<(TermStart, bool)> {
    let sql = "
        SELECT term, generation, copied_since, parkings, stranded, highest, highest_id, holes, releases
        FROM @schema@.begin_term($1, $2, $3, $4, $5)";
    let rows = client.query(sql, &[&sink, &shard, &leader, &above, &copied]).await?;
    let row = rows
        .first()
        .context("the sink was removed from the database; restart the relay to add it again")?;
    let Ranges(gaps) = row.try_get("holes")?;
    let start = TermStart {
        term: Term {
            number: row.get("term"),
            generation: row.get("generation"),
            copied_since: row.get("copied_since"),
        },
        cursor: Cursor::new(row.get("highest"), row.get("highest_id"), gaps),
        counts: DeadLetterCounts { parkings: row.get("parkings"), releases: row.get("releases") },
    };
    Ok((start, row.get("stranded")))
}

/// What a leader writes to its shard's row.
#[derive(Clone, Default)]
pub(crate) struct Checkpoint {
    pub(crate) term: i64,
    pub(crate) cursor: Cursor,
    /// Whether the row has these gaps already. They are then not written, since they can be large.
    pub(crate) has_same_gaps: bool,
    pub(crate) mode: FeedMode,
    pub(crate) error: Option<String>,
    /// How many messages were delivered since the last checkpoint was written.
    pub(crate) delivered: i64,
}

/// Writes the checkpoints of several sinks and shards in one statement. Returns the indexes of those
/// that were refused because their term is over.
pub(crate) async fn write_checkpoints(
    client: &Client,
    all: &[(&str, Shard, &Checkpoint)],
) -> Result<Vec<usize>> {
    // The table's trigger checks the same, but a restore creates it only after loading the rows.
    let sql = "
        UPDATE @schema@.cursors c
        SET highest = u.highest, highest_id = u.highest_id, holes = coalesce(u.holes::int8multirange, c.holes),
            feed = u.feed, last_error = u.error, delivered = c.delivered + u.delivered, updated_at = now()
        FROM unnest($1::text[], $2::smallint[], $3::bigint[], $4::bigint[], $5::uuid[], $6::text[], $7::text[], $8::text[], $9::bigint[])
             WITH ORDINALITY AS u (sink, shard, term, highest, highest_id, holes, feed, error, delivered, place)
        WHERE (c.sink, c.shard, c.term) = (u.sink, u.shard, u.term) AND @schema@.same_tables()
        RETURNING place";
    let (sinks, shards): (Vec<_>, Vec<_>) =
        all.iter().map(|(sink, shard, _)| (*sink, *shard)).unzip();
    let each = || all.iter().map(|(_, _, checkpoint)| checkpoint);
    let (terms, errors): (Vec<_>, Vec<_>) = each().map(|c| (c.term, c.error.as_deref())).unzip();
    let (highest, ids): (Vec<_>, Vec<_>) =
        each().map(|c| (c.cursor.highest(), c.cursor.highest_id())).unzip();
    let (gaps, feeds): (Vec<_>, Vec<_>) =
        each().map(|c| ((!c.has_same_gaps).then(|| c.cursor.gaps_text()), c.mode.name())).unzip();
    let delivered: Vec<_> = each().map(|c| c.delivered).collect();
    let written = client
        .query(sql, &[&sinks, &shards, &terms, &highest, &ids, &gaps, &feeds, &errors, &delivered])
        .await?;
    let mut is_refused = vec![true; all.len()];
    written.iter().for_each(|row| is_refused[row.get::<_, i64>(0) as usize - 1] = false);
    Ok((0..all.len()).filter(|index| is_refused[*index]).collect())
}

/// Whether the stored cursors of `sink` have any pending row from before this shard-map version.
pub(crate) async fn has_pending_before(pool: &Pool, sink: &str, version: i32) -> Result<bool> {
    Ok(pool.query_one("SELECT @schema@.owes_before($1, $2)", &[&sink, &version]).await?.get(0))
}
