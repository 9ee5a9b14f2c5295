//! Deciding whether this relay shares a sink's shards, or stands by.
//!
//! ```text
//!                 no other member; or it is fit, and its pause is over;
//!                 or its check passes, and every member is failing
//!   standing by ──────────────────────────────────────────────────────► member
//!               ◄──────────────────────────────────────────────────────
//!                 it is failing, and another member is not
//! ```
//!
//! Say that the lease is 5 s, and the broker refuses relay B's writes but passes its check. B has
//! failed for half a second at 0:01, and stands by. Only a write can show that it has recovered, so
//! it takes its share again at 0:06. Its first write fails, and it hands the shards straight back.
//! It tries again at 0:16, at 0:36, at 1:16, and then once a minute.

use std::time::Duration;

use tokio::time::Instant;

use super::health::Fitness;
use crate::store::locks::Peers;

/// The longest pause before a fit relay returns. One that has been a member for this long starts
/// again from the shortest.
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Standing {
    state: State,
    shortest_pause: Duration,
    next_pause: Duration,
    /// How long another member must have been without a failure before we leave it everything. One
    /// that has just joined has yet to get a shard and try it. If the broker is refusing everyone,
    /// two relays would otherwise pass all shards back and forth.
    trust_after: Duration,
    able_peer_since: Option<Instant>,
}

#[derive(Clone, Copy)]
enum State {
    StandingBy { until: Instant },
    Member { since: Instant },
}

impl Standing {
    pub(super) fn new(lease: Duration, heartbeat: Duration, now: Instant) -> Self {
        Self {
            state: State::StandingBy { until: now },
            shortest_pause: lease,
            next_pause: lease,
            trust_after: 3 * heartbeat,
            able_peer_since: None,
        }
    }

    pub(super) fn is_member(&self) -> bool {
        matches!(self.state, State::Member { .. })
    }

    /// Returns whether [`is_member`](Self::is_member) has changed.
    pub(super) fn reconsider(&mut self, fitness: &Fitness, peers: Peers, now: Instant) -> bool {
        self.able_peer_since = (peers.able > 0).then(|| self.able_peer_since.unwrap_or(now));
        self.state = match self.state {
            State::Member { since } => {
                let has_successor =
                    self.able_peer_since.is_some_and(|since| now - since >= self.trust_after);
                if fitness.failure().is_none() || !has_successor {
                    return false;
                }
                let is_relapse = now - since < MAX_PAUSE;
                let pause =
                    MAX_PAUSE.min(if is_relapse { self.next_pause } else { self.shortest_pause });
                self.next_pause = 2 * pause;
                State::StandingBy { until: now + pause }
            }
            State::StandingBy { until } => {
                let joins = match fitness {
                    Fitness::Unknown | Fitness::Unreachable(_) => peers.members == 0,
                    Fitness::Refused(_) => peers.able == 0,
                    Fitness::Fit => peers.able == 0 || now >= until,
                };
                if !joins {
                    return false;
                }
                State::Member { since: now }
            }
        };
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const NOBODY: Peers = Peers { running: 0, members: 0, able: 0 };
    const FAILING: Peers = Peers { running: 1, members: 1, able: 0 };
    const ABLE: Peers = Peers { running: 1, members: 1, able: 1 };

    #[test]
    fn a_relay_that_cannot_reach_the_sink_leads_only_for_want_of_another() {
        let (start, unreachable) = (Instant::now(), Fitness::Unreachable(String::new()));
        let mut standing = Standing::new(5 * SECOND, SECOND / 2, start);
        let steps = [
            (ABLE, false),
            (FAILING, false),
            (NOBODY, true),
            (FAILING, true),
            (ABLE, true),
            (ABLE, false),
        ];
        for (step, (peers, is_member)) in (0..).zip(steps) {
            standing.reconsider(&unreachable, peers, start + 2 * step * SECOND);
            assert_eq!(standing.is_member(), is_member, "at step {step}");
        }
    }

    #[test]
    fn a_relay_whose_writes_fail_tries_ever_more_rarely() {
        let start = Instant::now();
        let mut standing = Standing::new(5 * SECOND, SECOND / 5, start);
        let joins = (0..200).filter(|second| {
            let fitness =
                if standing.is_member() { Fitness::Refused(String::new()) } else { Fitness::Fit };
            standing.reconsider(&fitness, ABLE, start + *second * SECOND) && standing.is_member()
        });
        assert_eq!(Vec::from_iter(joins), [0, 6, 17, 38, 79, 140]);
    }
}
