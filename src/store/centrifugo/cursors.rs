//! Our cursors in a Centrifugo table, whose retention knows nothing of them.
//!
//! Its shards share one sequence, so a missing id does not say whose it was. Each cursor therefore
//! remembers an id, `cleared`, up to which it was owed nothing. If the table begins above that, rows
//! have gone that may have been the shard's.

use std::time::Duration;

use anyhow::Result;

use super::Centrifugo;
use crate::config::Start;
use crate::cursor::Seq;
use crate::postgres::{Pool, explain};
use crate::retry::Alarm;

const AUDIT_INTERVAL: Duration = Duration::from_secs(2);

impl Centrifugo {
    pub(crate) async fn shards(&self, pool: &Pool) -> Result<usize> {
        Ok(pool.query_one(&self.count_shards, &[]).await?.get::<_, i32>(0).try_into()?)
    }

    /// Where each shard of a sink starts, if it has no cursor yet. A shard that is added later is owed
    /// all its rows.
    pub(crate) async fn starts(
        &self,
        pool: &Pool,
        shards: usize,
        sink: &str,
        start: Start,
    ) -> Result<Vec<Seq>> {
        let sql = format!(
            "SELECT CASE WHEN $3::text IS NULL OR EXISTS (SELECT FROM @schema@.sinks WHERE name = $2) THEN 0 ELSE coalesce(
                        (SELECT min(id + 0) - 1 FROM {0} WHERE shard_id = shard AND created_at >= $3::timestamptz),
                        (SELECT max(id) FROM {0} WHERE shard_id = shard), 0) END
             FROM generate_series(0, $1::integer - 1) AS shard",
            self.table
        );
        let rows = pool.query(&sql, &[&(shards as i32), &sink, &start.as_sql()]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Raises the alarm for cursors that were overtaken, and strands those that are ahead of a table
    /// that was made anew. Returns whether the table is empty. If it `was_empty` a moment ago, the ids
    /// below its first are of transactions that have not committed.
    pub(crate) async fn audit(
        &self,
        pool: &Pool,
        sinks: &[String],
        was_empty: bool,
    ) -> Result<bool> {
        let sql = format!(
            "WITH ends AS (
                 SELECT min(id) AS first, max(id) AS last, (
                     SELECT CASE WHEN has_sequence_privilege(name, 'SELECT, USAGE') THEN coalesce(pg_sequence_last_value(name::regclass), 0) END
                     FROM pg_get_serial_sequence($2, 'id') AS name) AS drawn
                 FROM {0}
             ), judged AS (
                 SELECT sink, shard, coalesce(highest > drawn AND NOT stranded, false) AS ahead,
                        term > 0 AND NOT $3 AND first - 1 > greatest(cleared, highest) AS overtaken,
                        greatest(cleared, coalesce((SELECT min(id) - 1 FROM {0} WHERE shard_id = shard AND id > highest), last)) AS cleared
                 FROM ends, @schema@.cursors WHERE sink = ANY ($1) FOR NO KEY UPDATE OF cursors SKIP LOCKED
             ), noted AS (
                 UPDATE @schema@.cursors c
                 SET cleared = j.cleared, overtaken_at = CASE WHEN overtaken THEN now() ELSE overtaken_at END,
                     stranded = stranded OR ahead, term = term + ahead::integer
                 FROM judged j WHERE (c.sink, c.shard) = (j.sink, j.shard) AND (ahead OR c.cleared <> j.cleared)
             )
             SELECT first IS NULL, ARRAY(SELECT DISTINCT sink FROM judged WHERE overtaken) FROM ends",
            self.table
        );
        let found = pool.query_one(&sql, &[&sinks, &self.table, &was_empty]).await?;
        for sink in found.get::<_, Vec<&str>>(1) {
            tracing::error!(
                sink,
                table = self.table,
                "Centrifugo's retention has overtaken this sink; rows may be lost"
            );
        }
        Ok(found.get(0))
    }

    /// Audits until the number of shards is no longer `known`.
    pub(crate) async fn watch(&self, pool: &Pool, sinks: &[String], known: usize, mut empty: bool) {
        let mut retry = Alarm::new("watching Centrifugo's table").retry();
        loop {
            tokio::time::sleep(AUDIT_INTERVAL).await;
            let round = async {
                empty = self.audit(pool, sinks, empty).await?;
                self.shards(pool).await
            };
            match round.await {
                Ok(shards) if shards > known => return,
                Ok(_) => retry.worked(),
                Err(error) => drop(retry.failed(&explain(&error))),
            }
        }
    }
}
