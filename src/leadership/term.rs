//! One spell of leading a shard, and the writes that only its leader may make.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pgcourier_sinks::Rejection;

use super::locks::Lock;
use crate::cursor::{Cursor, FeedMode, Seq};
use crate::store::Ranges;

const BEGIN: &str = "
    SELECT term, generation, copied_since, parkings, stranded, highest, highest_id, holes, releases
    FROM @schema@.begin_term($1, $2, $3, $4, $5)";

const SUPERSEDED: &str = "the cursor was changed by someone else";

pub(crate) struct Term {
    pub(crate) lock: Arc<Lock>,
    pub(crate) number: i64,
    pub(crate) generation: i64,
    /// The term since which a broker has had a copy of the cursor.
    pub(crate) copied_since: Option<i64>,
    pub(crate) parkings: i64,
    pub(crate) releases: i64,
}

/// A message to set aside.
pub(crate) struct Parked {
    pub(crate) seq: Seq,
    /// Whether the rest of its channel waits behind it.
    pub(crate) holds: bool,
    /// Absent for a message that only waits.
    pub(crate) rejection: Option<Rejection>,
}

impl Term {
    /// Begins a term above the last one and `above`, and loads the cursor. `copied` says that a
    /// broker will keep a copy of it.
    pub(crate) async fn begin(
        lock: &Arc<Lock>,
        above: i64,
        copied: bool,
    ) -> Result<(Self, Cursor)> {
        let Lock { locks, sink, shard, .. } = &**lock;
        locks.flush(vec![lock.clone()]).await?;
        let rows =
            locks.client.query(BEGIN, &[sink, shard, &locks.identity, &above, &copied]).await?;
        let row = rows
            .first()
            .context("the sink was removed from the database; restart the relay to add it again")?;
        let Ranges(holes) = row.try_get("holes")?;
        let cursor = Cursor::new(row.get("highest"), row.get("highest_id"), holes);
        let term = Self {
            lock: lock.clone(),
            number: row.get("term"),
            generation: row.get("generation"),
            copied_since: row.get("copied_since"),
            parkings: row.get("parkings"),
            releases: row.get("releases"),
        };
        lock.note(|progress| {
            (progress.term, progress.mode) = (term.number, FeedMode::Polling);
            progress.cursor.clone_from(&cursor);
        });
        ensure!(
            !row.get::<_, bool>("stranded"),
            "the cursor of shard {shard} is ahead of the stream, as after a partial restore, and going on \
             would skip rows; see \"A stranded cursor\" in the manual"
        );
        Ok((term, cursor))
    }

    /// Call before every send: a process that was frozen may have lost its lease without noticing.
    pub(crate) fn require_lease(&self) -> Result<()> {
        ensure!(self.lock.locks.are_held(), "the lease has run out");
        Ok(())
    }

    /// Waits until the database is found to have another term.
    pub(crate) fn superseded(&self) -> impl Future<Output = anyhow::Error> + use<> {
        let lock = self.lock.clone();
        async move {
            lock.superseded.notified().await;
            anyhow::anyhow!(SUPERSEDED)
        }
    }

    /// Notes that all which `cursor` covers is delivered or parked. It is written within 100 ms.
    pub(crate) fn checkpoint(&self, cursor: &Cursor, mode: FeedMode) {
        self.lock.note(|progress| {
            progress.cursor.clone_from(cursor);
            progress.mode = mode;
        });
    }

    pub(crate) fn count_delivered(&self, messages: usize) {
        self.lock.progress().delivered += messages as i64;
    }

    /// Begins or cancels a replay from `cursor`, if that is asked for. The term is then over.
    pub(crate) async fn turn_replay(&self, cursor: &Cursor) -> Result<bool> {
        self.checkpoint(cursor, FeedMode::Polling);
        self.flush().await?;
        let Lock { locks, sink, shard, .. } = &*self.lock;
        Ok(locks
            .client
            .query_one("SELECT @schema@.turn_replay($1, $2, $3)", &[sink, shard, &self.number])
            .await?
            .get(0))
    }

    /// Writes the checkpoint now.
    pub(crate) async fn flush(&self) -> Result<()> {
        self.lock.locks.flush(vec![self.lock.clone()]).await
    }

    /// Copies rows of the stream to the dead letters. Rows of another table come as `copies`.
    pub(crate) async fn park(
        &mut self,
        letters: &[Parked],
        copies: Option<serde_json::Value>,
    ) -> Result<()> {
        let (seqs, holds, errors, may_mend) = columns(letters);
        let Lock { locks, sink, shard, .. } = &*self.lock;
        let sql = "SELECT @schema@.park($1, $2, $3, $4, $5, $6, $7, $8)";
        let row = locks
            .client
            .query_one(
                sql,
                &[sink, shard, &self.number, &seqs, &holds, &errors, &may_mend, &copies],
            )
            .await?;
        self.parkings = row.get::<_, Option<i64>>(0).context(SUPERSEDED)?;
        Ok(())
    }

    /// Deletes the letters that are `gone`, and records the new errors of those that `failed`.
    /// `copied` says that a once-only sink has stored them, which counts as one of the `releases`.
    pub(crate) async fn record_releases(
        &mut self,
        gone: &[Seq],
        failed: &[Parked],
        copied: bool,
    ) -> Result<()> {
        let (seqs, holds, errors, may_mend) = columns(failed);
        let Lock { locks, sink, shard, .. } = &*self.lock;
        let sql = "SELECT @schema@.settle_letters($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        let row = locks
            .client
            .query_one(
                sql,
                &[sink, shard, &self.number, &gone, &copied, &seqs, &holds, &errors, &may_mend],
            )
            .await?;
        self.releases = row.get::<_, Option<i64>>(0).context(SUPERSEDED)?;
        Ok(())
    }
}

/// `seq`, `holds`, the error, and whether it may mend.
type Columns<'a> = (Vec<Seq>, Vec<bool>, Vec<Option<&'a str>>, Vec<bool>);

fn columns(letters: &[Parked]) -> Columns<'_> {
    let rows = letters.iter().map(|Parked { seq, holds, rejection }| {
        let rejection = rejection.as_ref();
        (
            *seq,
            *holds,
            rejection.map(|r| r.reason.as_str()),
            rejection.is_some_and(Rejection::is_transient),
        )
    });
    rows.collect()
}
