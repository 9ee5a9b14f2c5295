//! Reading the dead letters for a shard's leader.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use pgcourier_sinks::Message;

use super::{Shard, row};
use crate::cursor::Seq;
use crate::postgres::Pool;

/// A FROM clause. For each due skipped letter, itself; for each due held channel, its letters from the first on,
/// as far as they are of one era and so of this shard. The channels share the batch, since a sink may
/// send each one's messages in turn. Unless $5, it ends before a letter of more than $4 bytes.
const DUE: &str = "
    FROM (
        SELECT l.*, sum(l.size) OVER so_far AS total, max(l.size) OVER so_far AS largest
        FROM (
            SELECT channel, CASE WHEN NOT holds THEN letter END AS skipped, min(seq) / @schema@.era_start(1) AS era,
                   $3 / count(*) OVER () AS share
            FROM (SELECT * FROM @schema@.dead_letters
                  WHERE sink = $1 AND shard = $2 AND retry_at <= now() AND NOT discarded
                  ORDER BY retry_at, seq LIMIT $3) AS marked
            GROUP BY 1, 2 ORDER BY min(retry_at), min(seq)
        ) AS due, LATERAL (
            (SELECT * FROM @schema@.dead_letters
             WHERE due.skipped IS NULL AND sink = $1 AND channel = due.channel AND holds AND NOT discarded
               AND seq >= @schema@.era_start(due.era) AND seq < @schema@.era_start(due.era + 1)
             ORDER BY seq LIMIT due.share)
            UNION ALL SELECT * FROM @schema@.dead_letters WHERE letter = due.skipped
        ) AS l
        WINDOW so_far AS (ROWS UNBOUNDED PRECEDING) LIMIT $3
    ) AS page
    WHERE total - size < $4 AND ($5 OR largest <= $4)";

/// One sink's letters on one shard.
pub(crate) struct Letters<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) sink: &'a str,
    pub(crate) shard: Shard,
}

impl Letters<'_> {
    /// Whether any letter may concern this shard. After a reshard, another shard's can hold its channels.
    pub(crate) async fn any(&self) -> Result<bool> {
        let sql = "(SELECT FROM @schema@.dead_letters WHERE sink = $1 AND shard = $2 ORDER BY seq LIMIT 1)
                   UNION ALL (SELECT FROM @schema@.dead_letters WHERE sink = $1 AND holds AND @schema@.era() > 0 ORDER BY channel LIMIT 1)";
        Ok(!self.pool.query(sql, &[&self.sink, &self.shard]).await?.is_empty())
    }

    /// Which of these messages' channels are held, and from which `seq` on.
    pub(crate) async fn holds(&self, messages: &[Message]) -> Result<HashMap<String, Seq>> {
        let mut channels: Vec<&str> =
            messages.iter().map(|message| message.channel.as_str()).collect();
        channels.sort_unstable();
        channels.dedup();
        let sql =
            "SELECT asked.channel, first.seq FROM unnest($2::text[]) AS asked (channel), LATERAL (
                       SELECT seq FROM @schema@.dead_letters
                       WHERE sink = $1 AND channel = asked.channel AND holds ORDER BY seq LIMIT 1
                   ) AS first";
        let rows = self.pool.query(sql, &[&self.sink, &channels]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// Which of these messages are parked already, by a leader that did not get to checkpoint.
    pub(crate) async fn parked(&self, messages: &[Message]) -> Result<HashSet<Seq>> {
        let seqs: Vec<Seq> = messages.iter().map(|message| message.seq).collect();
        let sql = "SELECT seq FROM @schema@.dead_letters WHERE sink = $1 AND shard = $2 AND seq = ANY ($3)";
        let rows = self.pool.query(sql, &[&self.sink, &self.shard, &seqs]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// The letters that a once-only sink took after its first `releases` releases.
    pub(crate) async fn released_after(&self, releases: i64) -> Result<Vec<Seq>> {
        let sql = "SELECT unnest(seqs) FROM @schema@.releases WHERE sink = $1 AND shard = $2 AND release > $3";
        let rows = self.pool.query(sql, &[&self.sink, &self.shard, &releases]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Up to `rows` letters that an operator has discarded.
    pub(crate) async fn discarded(&self, rows: usize) -> Result<Vec<Seq>> {
        let sql = "SELECT seq FROM @schema@.dead_letters
                   WHERE sink = $1 AND shard = $2 AND retry_at <= now() AND discarded LIMIT $3";
        let found = self.pool.query(sql, &[&self.sink, &self.shard, &(rows as i64)]).await?;
        Ok(found.iter().map(|row| row.get(0)).collect())
    }

    pub(crate) async fn any_due(&self) -> Result<bool> {
        let sql = "SELECT FROM @schema@.dead_letters WHERE sink = $1 AND shard = $2 AND retry_at <= now() AND NOT discarded LIMIT 1";
        Ok(!self.pool.query(sql, &[&self.sink, &self.shard]).await?.is_empty())
    }

    /// The next letters to send again, in order, each with whether it holds its channel. One of
    /// more than `bytes` comes only if `large` ones may.
    pub(crate) async fn due(
        &self,
        rows: usize,
        bytes: usize,
        large: bool,
    ) -> Result<Vec<(Message, bool)>> {
        let sql = format!("SELECT {}, holds {DUE}", row::COLUMNS.join(", "));
        let found = self
            .pool
            .query(&sql, &[&self.sink, &self.shard, &(rows as i64), &(bytes as i64), &large])
            .await?;
        let letters = found
            .into_iter()
            .map(|found| Ok((row::decode(row::values(&found))?.0, found.get(row::COLUMNS.len()))));
        let mut letters = letters.collect::<Result<Vec<(Message, bool)>>>()?;
        letters.sort_by_key(|(message, _)| message.seq);
        Ok(letters)
    }
}
