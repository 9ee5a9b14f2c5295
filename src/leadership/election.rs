//! Taking and handing over locks until each live relay has an even share.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::locks::{Lock, Locks};
use crate::cursor::Shard;
use crate::registry::BuiltSink;
use crate::store::installation::ShardMap;
use crate::store::locks as statements;
use crate::tasks::joined;

const HEARTBEAT: Duration = Duration::from_millis(400);
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(100);

/// Work that this process does while it holds a lock.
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
    shards: ShardMap,
    start: F,
    /// A session that takes an advisory lock twice has to release it twice, so one that is listed
    /// here is never taken again.
    held: BTreeMap<Unit, (Arc<Lock>, CancellationToken)>,
    leaders: JoinSet<(Unit, Result<()>)>,
    maintenance: JoinSet<Result<()>>,
    stop: CancellationToken,
}

/// Competes for the shards of these sinks, and runs the future that `start` returns for each [`Job`]
/// that it wins. When `stop` is cancelled or a reshard is noticed, it drains and unlocks every shard,
/// and returns. Dropping it aborts every job.
pub(crate) async fn elect(
    locks: &Arc<Locks>,
    configs: &[BuiltSink],
    shards: ShardMap,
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
        statements::join(&locks.client, &sink.name, &locks.identity, &sink.digests).await?;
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
                statements::leave(&locks.client, sinks).await?;
            }
            Some(ended) = election.leaders.join_next() => {
                let (unit, result) = joined("a shard's leader", ended)?;
                election.release(unit).await?;
                if result.is_err() {
                    election.stop.cancel();
                    outcome = result;
                }
            }
            Some(ended) = election.maintenance.join_next() => {
                joined("maintenance", ended)??;
                bail!("maintenance ended unexpectedly");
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
        let (client, try_maintenance) = (&self.locks.client, self.maintenance.is_empty());
        let all =
            statements::heartbeat(client, self.sinks, self.shards.ever, try_maintenance).await?;
        for (sink, found) in all.into_iter().enumerate() {
            if found.shard_map_version != self.shards.version {
                self.stop.cancel();
            }
            ensure!(
                found.rank.is_some() || !member,
                "the session lost its locks; behind a pooler, set direct_url"
            );
            self.locks.renew(asked);
            if found.won_maintenance && self.maintenance.is_empty() {
                self.maintenance.spawn((self.start)(Job::Maintain));
            }
            let signals = |shard: &Shard| Some(&self.held.get(&(sink, *shard))?.0.signals);
            for signals in found.redelivery_due.iter().filter_map(signals) {
                signals.redelivery_due.notify_one();
            }
            for signals in found.replay_requested.iter().filter_map(signals) {
                signals.replay_requested.notify_one();
            }
            let Some(rank) = found.rank.filter(|_| !self.stop.is_cancelled()) else { continue };
            // Shards that are out of use have little to do, so they are shared out separately.
            let (in_use, ever) = (self.shards.in_use as Shard, self.shards.ever as Shard);
            for group in [0..in_use, in_use..ever] {
                let share = match found.paused {
                    true => 0,
                    false => share(group.len(), found.members, rank, &self.sinks[sink]),
                };
                self.rebalance(sink, group, share, found.free.clone()).await?;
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
            if count >= share || !statements::try_lead(&self.locks.client, name, shard).await? {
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
        lock.flush().await?;
        statements::stop_leading(&self.locks.client, &lock.sink, lock.shard).await?;
        self.locks.renew(asked);
        tracing::debug!(sink = lock.sink, shard = lock.shard, "handed over");
        Ok(())
    }
}

/// How many shards the member at `rank` should lead. If they do not divide evenly, the sink's
/// name decides who gets the extra ones, so that one relay does not get those of every sink.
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
