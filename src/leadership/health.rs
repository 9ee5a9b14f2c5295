//! Finding out whether this relay can deliver to a sink.
//!
//! There are three kinds of evidence. A delivery proves that it can, and overrides all that came
//! before. Outages that leaders report show that it cannot. When there is neither, because the sink
//! is idle, a call hangs or the relay leads nothing, the sink's `check` is asked.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::config::Destination;
use crate::cursor::Shard;
use crate::store::locks::Peers;
use crate::tasks::catch_panic;

/// How long an outage still counts when no shard is retrying, so that nothing can confirm it.
const OUTAGE_LINGERS: Duration = Duration::from_secs(3);
/// Failures with no delivery between them are one outage, unless they are this far apart. That is
/// longer than a relay stands by, so one that comes back too early gives up at its first failure.
const SAME_OUTAGE: Duration = Duration::from_secs(120);
/// The longest time between two checks, however long the lease is.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A check that takes longer is dropped, and another is started.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// What the evidence says.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Fitness {
    /// Nothing has been delivered, and no check has ended.
    #[default]
    Unknown,
    Fit,
    /// The check fails, or does not answer.
    Unreachable(String),
    /// The check finds nothing wrong, but writes fail.
    Refused(String),
}

impl Fitness {
    pub(super) fn failure(&self) -> Option<&str> {
        match self {
            Self::Unknown | Self::Fit => None,
            Self::Unreachable(cause) | Self::Refused(cause) => Some(cause),
        }
    }
}

/// The evidence about one sink, during one database session.
pub(super) struct Health {
    lease: Duration,
    evidence: Mutex<Evidence>,
    /// Whether another relay runs the sink. If none does, there is no choice to make, and no check.
    has_peers: watch::Sender<bool>,
    /// Signalled when the election should not wait for its next heartbeat.
    changed: Arc<Notify>,
}

#[derive(Default)]
struct Evidence {
    /// By the latest check or delivery.
    checked: Fitness,
    delivered_at: Option<Instant>,
    has_able_peer: bool,
    outage: Option<Outage>,
    /// The shards whose latest attempt met an outage.
    failing: BTreeSet<Shard>,
}

struct Outage {
    first: Instant,
    latest: Instant,
    cause: String,
}

impl Health {
    pub(super) fn new(lease: Duration, changed: Arc<Notify>) -> Self {
        Self { lease, evidence: Mutex::default(), has_peers: watch::Sender::new(false), changed }
    }

    /// How long failures must go on to count. One broken connection is no reason to move shards.
    fn grace(&self) -> Duration {
        self.lease / 10
    }

    pub(super) fn fitness(&self) -> Fitness {
        let Evidence { checked, outage, failing, .. } = &*self.evidence.lock();
        let counts = |outage: &&Outage| {
            outage.latest - outage.first >= self.grace()
                && (!failing.is_empty() || outage.latest.elapsed() < OUTAGE_LINGERS)
        };
        match outage.as_ref().filter(counts) {
            Some(outage) if checked.failure().is_none() => Fitness::Refused(outage.cause.clone()),
            _ => checked.clone(),
        }
    }

    pub(super) fn delivered(&self) {
        let evidence = &mut *self.evidence.lock();
        (evidence.checked, evidence.outage) = (Fitness::Fit, None);
        evidence.delivered_at = Some(Instant::now());
    }

    /// Records that the leader of `shard` found the whole sink failing.
    pub(super) fn failed(&self, shard: Shard, cause: &str) {
        self.update(|evidence| {
            let latest = Instant::now();
            let ongoing = evidence.outage.take().filter(|last| latest - last.latest < SAME_OUTAGE);
            let first = ongoing.map_or(latest, |outage| outage.first);
            evidence.outage = Some(Outage { first, latest, cause: cause.into() });
            evidence.failing.insert(shard);
        });
    }

    /// Records that `shard` is not waiting out an outage. That alone does not prove that writes work.
    pub(super) fn stopped_failing(&self, shard: Shard) {
        self.evidence.lock().failing.remove(&shard);
    }

    /// Whether this relay has delivered nothing yet, while another one is leading without a failure.
    pub(super) fn is_unproven(&self) -> bool {
        let evidence = self.evidence.lock();
        evidence.delivered_at.is_none() && evidence.has_able_peer
    }

    pub(super) fn set_peers(&self, peers: Peers) {
        self.evidence.lock().has_able_peer = peers.able > 0;
        let has_peers = peers.running > 0;
        self.has_peers.send_if_modified(|known| std::mem::replace(known, has_peers) != has_peers);
    }

    /// Records that another relay has just taken a shard that we wanted. When two relays start together,
    /// this can be the only sign of the other until the next heartbeat. Without it, a relay that may not
    /// write would think itself alone for that long, and park messages that the other could deliver.
    pub(super) fn lost_shard_to_peer(&self) {
        self.evidence.lock().has_able_peer = true;
    }

    /// Checks the sink whenever a quarter of the lease has passed without a delivery. With the two
    /// fifths that a check may take, that leaves a third of the lease for handing the shards over.
    pub(super) async fn keep_checking(self: Arc<Self>, destination: Destination) {
        let interval = MAX_CHECK_INTERVAL.min(self.lease / 4);
        let (mut has_peers, mut fastest) = (self.has_peers.subscribe(), None::<Duration>);
        while has_peers.wait_for(|has_peers| *has_peers).await.is_ok() {
            let (began, delivered_at) = (Instant::now(), self.evidence.lock().delivered_at);
            if let Some(due) = delivered_at.map(|at| at + interval).filter(|due| *due > began) {
                sleep_until(due).await;
                continue;
            }
            // A broker that is far away may never answer within the usual limit.
            let limit = (self.lease * 2 / 5).max(3 * fastest.unwrap_or_default());
            let mut check = std::pin::pin!(timeout(CHECK_TIMEOUT, self.check(&destination)));
            let silence = || Fitness::Unreachable(format!("no answer within {limit:.1?}"));
            let found = match timeout(limit, &mut check).await {
                Ok(found) => found,
                Err(_) => {
                    self.record_check(began, silence());
                    check.await
                }
            };
            if found == Ok(Fitness::Fit) {
                fastest = Some(began.elapsed().min(fastest.unwrap_or(Duration::MAX)));
            }
            self.record_check(began, found.unwrap_or_else(|_| silence()));
            sleep(interval).await;
        }
    }

    /// Tries twice, since the first attempt may only find that an idle connection was closed.
    async fn check(&self, destination: &Destination) -> Fitness {
        let attempt = || catch_panic(async { Ok(destination.check().await?) });
        if attempt().await.is_ok() {
            return Fitness::Fit;
        }
        sleep(self.grace().min(MAX_CHECK_INTERVAL)).await;
        attempt()
            .await
            .map_or_else(|error| Fitness::Unreachable(error.to_string()), |()| Fitness::Fit)
    }

    fn record_check(&self, began: Instant, found: Fitness) {
        self.update(|evidence| {
            if evidence.delivered_at.is_none_or(|at| at < began) {
                evidence.checked = found;
            }
        });
    }

    fn update(&self, change: impl FnOnce(&mut Evidence)) {
        let before = std::mem::discriminant(&self.fitness());
        change(&mut self.evidence.lock());
        if std::mem::discriminant(&self.fitness()) != before {
            self.changed.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_outage_counts_once_it_lasts_and_only_a_delivery_erases_it() {
        let health = Health::new(Duration::from_secs(5), Arc::default());
        let refused = Fitness::Refused("refused".into());
        health.delivered();
        health.failed(0, "refused");
        sleep(Duration::from_secs(1)).await;
        assert_eq!(health.fitness(), Fitness::Fit);
        health.failed(0, "refused");
        sleep(Duration::from_secs(20)).await;
        assert_eq!(health.fitness(), refused);
        health.stopped_failing(0);
        assert_eq!(health.fitness(), Fitness::Fit);
        health.failed(1, "refused");
        assert_eq!(health.fitness(), refused);
        health.delivered();
        assert_eq!(health.fitness(), Fitness::Fit);
    }
}
