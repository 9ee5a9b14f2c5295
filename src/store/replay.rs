//! Which rows a sink's replay is about; `migrations/0013_replay.sql` says how one works.

use anyhow::Result;
use jiff::Timestamp;
use pgcourier_sinks::Message;

use super::{Ranges, Shard};
use crate::config::matches;
use crate::cursor::Seq;
use crate::postgres::Pool;

const LOAD: &str = "
    SELECT span, since, until, pattern FROM @schema@.replays
    WHERE sink = $1 AND shard = $2 AND state <> 'asked'";

/// By default, of no rows.
#[derive(Default)]
pub(crate) struct Replay {
    span: Vec<(Seq, Seq)>,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    pattern: Option<String>,
}

impl Replay {
    pub(crate) async fn load(pool: &Pool, sink: &str, shard: Shard) -> Result<Self> {
        let Some(row) = pool.query(LOAD, &[&sink, &shard]).await?.pop() else {
            return Ok(Self::default());
        };
        let Ranges(span) = row.try_get(0)?;
        Ok(Self { span, since: row.get(1), until: row.get(2), pattern: row.get(3) })
    }

    /// Whether the row at `seq` is read because of the replay.
    pub(crate) fn spans(&self, seq: Seq) -> bool {
        let at = self.span.partition_point(|(_, past)| *past <= seq);
        self.span.get(at).is_some_and(|(first, _)| *first <= seq)
    }

    /// Whether `message` is read because of the replay, but was not asked for.
    pub(crate) fn passes_over(&self, message: &Message) -> bool {
        self.spans(message.seq)
            && (self.since.is_some_and(|since| message.time < since)
                || self.until.is_some_and(|until| message.time >= until)
                || self.pattern.as_ref().is_some_and(|pattern| !matches(pattern, &message.channel)))
    }
}
