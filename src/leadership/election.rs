//! Taking and handing over locks until each live relay has an even share.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::{Lock, Locks};
use crate::registry::BuiltSink;
use crate::store::Shard;

const HEARTBEAT: Duration = Duration::from_millis(400);
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(100);

/// A relay is a *member* of a sink while it shares that sink's key. For each sink this gives the
/// members, the free shards, the shards with letters due and with a replay asked for, and whether it
/// is paused. It also tries for the maintenance lock.
const HEARTBEAT_QUERY: &str = "
    WITH held AS MATERIALIZED (SELECT key, pid FROM @schema@.advisory_locks)
    SELECT pg_backend_pid() AS own_pid, @schema@.era(),
           (SELECT $2 AND pg_try_advisory_lock(@schema@.lock_key('maintenance'))) AS maintains,
           ARRAY(SELECT pid FROM held WHERE key = @schema@.member_key(name) ORDER BY pid) AS members,
           ARRAY(SELECT shard::smallint FROM generate_series(0, $3::integer - 1) AS shard
                 WHERE @schema@.lead_key(name, shard) NOT IN (SELECT key FROM held)) AS free,
           ARRAY(SELECT shard FROM @schema@.cursors c WHERE sink = name AND parkings > 0 AND EXISTS (
                     SELECT FROM @schema@.dead_letters d
                     WHERE d.sink = c.sink AND d.shard = c.shard AND retry_at <= now() OFFSET 0)) AS letters_due,
           ARRAY(SELECT shard FROM @schema@.replays WHERE sink = name AND state <> 'begun') AS replay_asked,
           EXISTS (SELECT FROM @schema@.sinks k WHERE k.name = u.name AND paused OFFSET 0) AS paused
    FROM unnest($1::text[]) AS u (name)";

const JOIN: &str = "SELECT @schema@.join_sink($1, $2, $3)::text";
const LEAVE: &str =
    "SELECT pg_advisory_unlock_shared(@schema@.member_key(name)) FROM unnest($1::text[]) AS name";
const TAKE: &str = "SELECT pg_try_advisory_lock(@schema@.lead_key($1::text, $2::smallint))";
const RELEASE: &str = "
    WITH vacated AS (UPDATE @schema@.cursors SET leader = NULL, feed = NULL, last_error = NULL WHERE sink = $1 AND shard = $2)
    SELECT pg_advisory_unlock(@schema@.lead_key($1::text, $2::smallint))";

/// The shards that a session leads.
#[derive(Clone, Copy)]
pub(crate) struct Shards {
    pub(crate) in_use: usize,
    /// With those that a reshard has taken out of use, which may still have rows to deliver.
    pub(crate) ever: usize,
    /// How many reshards there have been.
    pub(crate) era: i32,
}

/// Work that a lock entitles this process to.
pub(crate) enum Job {
    /// Deliver a shard of the sink at this index, until `drain` is cancelled.
    Lead { sink: usize, lock: Arc<Lock>, drain: CancellationToken },
    /// Do the installation's maintenance.
    Maintain,
}

type Work = Pin<Box<dyn Future<Output = Result<()>> + Send>>;
type Unit = (usize, Shard);

struct Election<'a, F> {
    locks: &'a Arc<Locks>,
    sinks: &'a [String],
    shards: Shards,
    start: F,
    /// Advisory locks stack, so one that is listed here is never taken again.
    held: BTreeMap<Unit, (Arc<Lock>, CancellationToken)>,
    leaders: JoinSet<(Unit, Result<()>)>,
    maintenance: JoinSet<Result<()>>,
    stop: CancellationToken,
}

/// Takes part in the election for `sinks`, running what `start` makes of each [`Job`]. Returns once
/// `stop` is cancelled or the shards have changed, and all are drained and unlocked. Dropping it
/// aborts every job.
pub(crate) async fn elect(
    locks: &Arc<Locks>,
    configs: &[BuiltSink],
    shards: Shards,
    stop: &CancellationToken,
    start: impl Fn(Job) -> Work,
) -> Result<()> {
    let sinks = &configs.iter().map(|sink| sink.name.clone()).collect::<Vec<_>>();
    let (held, leaders, maintenance) = (BTreeMap::new(), JoinSet::new(), JoinSet::new());
    let mut election = Election {
        locks,
        sinks,
        shards,
        start,
        held,
        leaders,
        maintenance,
        stop: stop.child_token(),
    };
    for sink in configs {
        locks.client.query(JOIN, &[&sink.name, &locks.identity, &sink.digests]).await?;
    }
    let [mut heartbeat, mut checkpoint] = [HEARTBEAT.min(locks.lease / 5), CHECKPOINT_INTERVAL]
        .map(|period| {
            let mut interval = tokio::time::interval(period);
            interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
            interval
        });
    let (mut member, mut unwritten) = (true, false);
    let mut outcome = Ok(());
    while member || !election.held.is_empty() {
        tokio::select! {
            biased;
            () = election.stop.cancelled(), if member => {
                member = false;
                locks.client.query(LEAVE, &[&sinks]).await?;
            }
            Some(ended) = election.leaders.join_next() => {
                let (unit, result) = ended?;
                election.release(unit).await?;
                if result.is_err() {
                    election.stop.cancel();
                    outcome = result;
                }
            }
            _ = heartbeat.tick() => election.heartbeat(member).await?,
            () = locks.moved.notified(), if !unwritten => unwritten = true,
            _ = checkpoint.tick(), if unwritten => {
                unwritten = false;
                locks.flush(election.held.values().map(|held| held.0.clone()).collect()).await?;
            }
        }
    }
    outcome
}

impl<F: Fn(Job) -> Work> Election<'_, F> {
    async fn heartbeat(&mut self, member: bool) -> Result<()> {
        let asked = Instant::now();
        let rows = self
            .locks
            .client
            .query(
                HEARTBEAT_QUERY,
                &[&self.sinks, &self.maintenance.is_empty(), &(self.shards.ever as i32)],
            )
            .await?;
        for (sink, row) in rows.iter().enumerate() {
            if row.get::<_, i32>("era") != self.shards.era {
                self.stop.cancel();
            }
            let members: Vec<i32> = row.get("members");
            let rank = members.iter().position(|pid| *pid == row.get::<_, i32>("own_pid"));
            ensure!(
                rank.is_some() || !member,
                "the session lost its locks; behind a pooler, set direct_url"
            );
            self.locks.renew(asked);
            if row.get("maintains") && self.maintenance.is_empty() {
                self.maintenance.spawn((self.start)(Job::Maintain));
            }
            for shard in row.get::<_, Vec<Shard>>("letters_due") {
                self.held.get(&(sink, shard)).inspect(|(lock, _)| lock.redelivery_due.notify_one());
            }
            for shard in row.get::<_, Vec<Shard>>("replay_asked") {
                self.held
                    .get(&(sink, shard))
                    .inspect(|(lock, _)| lock.replay_requested.notify_one());
            }
            let Some(rank) = rank.filter(|_| !self.stop.is_cancelled()) else { continue };
            let (in_use, ever) = (self.shards.in_use as Shard, self.shards.ever as Shard);
            for group in [0..in_use, in_use..ever] {
                let share = if row.get("paused") {
                    0
                } else {
                    share(group.len(), members.len(), rank, &self.sinks[sink])
                };
                self.rebalance(sink, group, share, row.get("free")).await?;
            }
        }
        Ok(())
    }

    async fn rebalance(
        &mut self,
        sink: usize,
        group: Range<Shard>,
        share: usize,
        mut free: Vec<Shard>,
    ) -> Result<()> {
        free.retain(|shard| group.contains(shard));
        let mine =
            self.held.range((sink, group.start)..(sink, group.end)).map(|(_, (_, drain))| drain);
        let mine: Vec<_> = mine.filter(|drain| !drain.is_cancelled()).collect();
        mine.iter().skip(share).for_each(|drain| drain.cancel());
        let (name, mut count) = (&self.sinks[sink], mine.len());
        for shard in free {
            let asked = Instant::now();
            if count >= share
                || !self.locks.client.query_one(TAKE, &[name, &shard]).await?.get::<_, bool>(0)
            {
                continue;
            }
            self.locks.renew(asked);
            count += 1;
            tracing::debug!(sink = name, shard, "leading");
            let (lock, drain) = (
                Arc::new(Lock::new(self.locks.clone(), name.clone(), shard)),
                self.stop.child_token(),
            );
            self.held.insert((sink, shard), (lock.clone(), drain.clone()));
            let work = (self.start)(Job::Lead { sink, lock, drain });
            self.leaders.spawn(async move { ((sink, shard), work.await) });
        }
        Ok(())
    }

    async fn release(&mut self, unit: Unit) -> Result<()> {
        let Some((lock, _)) = self.held.remove(&unit) else { return Ok(()) };
        let asked = Instant::now();
        self.locks.flush(vec![lock.clone()]).await?;
        self.locks.client.query(RELEASE, &[&lock.sink, &lock.shard]).await?;
        self.locks.renew(asked);
        tracing::debug!(sink = lock.sink, shard = lock.shard, "handed over");
        Ok(())
    }
}

/// How many shards the member at `rank` should lead. The sink's name decides who gets the odd
/// ones, so that they do not all fall to one relay.
fn share(shards: usize, members: usize, rank: usize, sink: &str) -> usize {
    let turn = rank + sink.bytes().map(usize::from).sum::<usize>();
    shards / members + usize::from(turn % members < shards % members)
}

#[cfg(test)]
mod tests {
    proptest::proptest! {
        #[test]
        fn shares_are_even_and_cover_every_shard(shards in 1..70usize, members in 1..12usize, sink in "[a-z]{1,4}") {
            let shares: Vec<_> = (0..members).map(|rank| super::share(shards, members, rank, &sink)).collect();
            assert_eq!(shares.iter().sum::<usize>(), shards);
            assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1);
        }
    }
}
