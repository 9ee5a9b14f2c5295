//! Requesting, cancelling and watching a replay. A request is a row for each shard, and that
//! shard's leader acts on it; see `migrations/definitions/replay.sql`.

use anyhow::Result;
use jiff::Timestamp;
use tokio_postgres::types::Type;

use crate::postgres::Client;

/// Which messages to send again. `None` sets no limit.
pub(crate) struct Selection<'a> {
    /// Those published at this time or later.
    pub(crate) since: Option<Timestamp>,
    /// Those published before this time.
    pub(crate) until: Option<Timestamp>,
    /// Those whose channel matches this pattern.
    pub(crate) channels: Option<&'a str>,
}

/// How far a sink's replay has got.
pub(crate) struct ReplayState {
    /// An estimate of the stream's rows that are still to be read, on any channel.
    pub(crate) rows_left: u64,
    /// Whether some shard's leader has yet to act on the request or the cancellation.
    pub(crate) awaits_leader: bool,
    pub(crate) blocker: Option<Blocker>,
}

impl ReplayState {
    pub(crate) fn is_finished(&self) -> bool {
        self.rows_left == 0 && !self.awaits_leader
    }
}

/// Why a sink is not delivering, so that its replay cannot advance.
pub(crate) enum Blocker {
    Paused,
    NoRelay,
    /// Holds the last error of one of its shards.
    Failing(String),
}

/// Requests a replay. Fails if the sink has an unfinished one.
pub(crate) async fn request(client: &Client, sink: &str, selection: Selection<'_>) -> Result<()> {
    let params = [
        (&sink as _, Type::TEXT),
        (&selection.since as _, Type::TIMESTAMPTZ),
        (&selection.until as _, Type::TIMESTAMPTZ),
        (&selection.channels as _, Type::TEXT),
    ];
    client.ask("SELECT @schema@.ask_replay($1, $2, $3, $4)::text", &params).await.map(drop)
}

/// Asks the leaders to end the sink's replay, if it has one.
pub(crate) async fn cancel(client: &Client, sink: &str) -> Result<()> {
    client.ask("SELECT @schema@.cancel_replay($1)::text", &[(&sink, Type::TEXT)]).await.map(drop)
}

pub(crate) async fn state(client: &Client, sink: &str) -> Result<ReplayState> {
    let sql = "
        SELECT @schema@.replay_left($1) AS rows_left,
               EXISTS (SELECT FROM @schema@.replays WHERE sink = $1 AND state <> 'begun') AS awaits_leader,
               EXISTS (SELECT FROM @schema@.sinks WHERE name = $1 AND paused) AS paused,
               (@schema@.member_key($1) NOT IN (SELECT key FROM @schema@.advisory_locks)) IS TRUE AS no_relay,
               (SELECT min(last_error) FROM @schema@.cursors WHERE sink = $1) AS last_error";
    let row = client.ask(sql, &[(&sink, Type::TEXT)]).await?.swap_remove(0);
    let blocker = if row.get("paused") {
        Some(Blocker::Paused)
    } else if row.get("no_relay") {
        Some(Blocker::NoRelay)
    } else {
        row.get::<_, Option<String>>("last_error").map(Blocker::Failing)
    };
    Ok(ReplayState {
        rows_left: row.get::<_, i64>("rows_left") as u64,
        awaits_leader: row.get("awaits_leader"),
        blocker,
    })
}
