//! The advisory locks that say which relay leads what. All of these statements run on the one
//! connection that holds a process's locks.

use std::time::Duration;

use anyhow::Result;

use crate::cursor::Shard;
use crate::postgres::Client;

/// Makes the server end this session, and so free its locks, after `idle` without a statement.
pub(crate) async fn end_session_when_idle(client: &Client, idle: Duration) -> Result<()> {
    client.batch(&format!("SET idle_session_timeout = {}", idle.as_millis())).await
}

/// Makes this relay a *member* of `sink`: one of those that share its shards.
pub(crate) async fn join(
    client: &Client,
    sink: &str,
    identity: &str,
    digests: &serde_json::Value,
) -> Result<()> {
    client
        .query("SELECT @schema@.join_sink($1, $2, $3)::text", &[&sink, &identity, digests])
        .await
        .map(drop)
}

pub(crate) async fn leave(client: &Client, sinks: &[String]) -> Result<()> {
    let sql = "SELECT pg_advisory_unlock_shared(@schema@.member_key(name)) FROM unnest($1::text[]) AS name";
    client.query(sql, &[&sinks]).await.map(drop)
}

/// Returns whether the shard's lock was free, and is now ours.
pub(crate) async fn try_lead(client: &Client, sink: &str, shard: Shard) -> Result<bool> {
    let sql = "SELECT pg_try_advisory_lock(@schema@.lead_key($1::text, $2::smallint))";
    Ok(client.query_one(sql, &[&sink, &shard]).await?.get(0))
}

pub(crate) async fn stop_leading(client: &Client, sink: &str, shard: Shard) -> Result<()> {
    let sql = "
        WITH vacated AS (UPDATE @schema@.cursors SET leader = NULL, feed = NULL, last_error = NULL WHERE sink = $1 AND shard = $2)
        SELECT pg_advisory_unlock(@schema@.lead_key($1::text, $2::smallint))";
    client.query(sql, &[&sink, &shard]).await.map(drop)
}

/// What a heartbeat found for one sink.
pub(crate) struct Heartbeat {
    pub(crate) shard_map_version: i32,
    /// Whether this heartbeat got the maintenance lock.
    pub(crate) won_maintenance: bool,
    /// How many relays are members of the sink.
    pub(crate) members: usize,
    /// This relay's place among them, if it is one.
    pub(crate) rank: Option<usize>,
    /// The shards with no leader.
    pub(crate) free: Vec<Shard>,
    /// The shards with dead letters that are due to be redelivered or discarded.
    pub(crate) redelivery_due: Vec<Shard>,
    /// The shards on which a replay is to be started or cancelled.
    pub(crate) replay_requested: Vec<Shard>,
    pub(crate) paused: bool,
}

/// Returns one result for each of `sinks`, which have `shards` shards.
pub(crate) async fn heartbeat(
    client: &Client,
    sinks: &[String],
    shards: usize,
    try_maintenance: bool,
) -> Result<Vec<Heartbeat>> {
    let sql = "
        WITH held AS MATERIALIZED (SELECT key, pid FROM @schema@.advisory_locks)
        SELECT pg_backend_pid() AS own_pid, @schema@.era(),
               (SELECT $2 AND pg_try_advisory_lock(@schema@.lock_key('maintenance'))) AS maintains,
               ARRAY(SELECT pid FROM held WHERE key = @schema@.member_key(name) ORDER BY pid) AS members,
               ARRAY(SELECT shard::smallint FROM generate_series(0, $3::integer - 1) AS shard
                     WHERE @schema@.lead_key(name, shard) NOT IN (SELECT key FROM held)) AS free,
               ARRAY(SELECT shard FROM @schema@.cursors c WHERE sink = name AND parkings > 0 AND EXISTS (
                         SELECT FROM @schema@.dead_letters d
                         WHERE d.sink = c.sink AND d.shard = c.shard AND retry_at <= now() OFFSET 0)) AS redelivery_due,
               ARRAY(SELECT shard FROM @schema@.replays WHERE sink = name AND state <> 'begun') AS replay_requested,
               EXISTS (SELECT FROM @schema@.sinks k WHERE k.name = u.name AND paused OFFSET 0) AS paused
        FROM unnest($1::text[]) AS u (name)";
    let rows = client.query(sql, &[&sinks, &try_maintenance, &(shards as i32)]).await?;
    let decode = |row: &tokio_postgres::Row| {
        let (members, own): (Vec<i32>, i32) = (row.get("members"), row.get("own_pid"));
        Heartbeat {
            shard_map_version: row.get("era"),
            won_maintenance: row.get("maintains"),
            members: members.len(),
            rank: members.iter().position(|pid| *pid == own),
            free: row.get("free"),
            redelivery_due: row.get("redelivery_due"),
            replay_requested: row.get("replay_requested"),
            paused: row.get("paused"),
        }
    };
    Ok(rows.iter().map(decode).collect())
}
