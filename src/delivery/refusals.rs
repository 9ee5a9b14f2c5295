//! Messages that the sink has refused without being able to blame them.
//!
//! Parking such a message at once would turn an outage into dead letters. Waiting for it would let
//! one message stop its shard for ever. So its channel is [deferred](super::deferred), and it is
//! tried again while the other channels go on. What those do is the evidence:
//!
//! | time | what happens | what it shows |
//! |---|---|---|
//! | 0 ms | The sink refuses message 7 with an unknown error. | nothing yet |
//! | 50 ms | It refuses 7 again. | nothing yet: everything may be failing |
//! | 90 ms | It stores message 8, of another channel. | the sink works |
//! | 150 ms | It refuses 7 a third time. | 7 is at fault, and is parked |
//!
//! A message that the sink [blames on the destination](Blame::Destination) is never parked.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use pgcourier_sinks::{Blame, Message, Rejection};
use tokio::time::Instant;
use uuid::Uuid;

use crate::config::OnReject;
use crate::cursor::Seq;

/// How many times a message must be refused before it can be blamed.
const ATTEMPTS: u32 = 3;
const MIN_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// A shorter refusal, as while a topic is being created, is not worth an alarm.
const REPORT_AFTER: Duration = Duration::from_secs(1);

/// One shard's refused messages. They outlive a term, which a refusal can itself bring to an end.
pub(super) struct Refusals {
    by_seq: BTreeMap<Seq, Refusal>,
    pause: Duration,
    retry_at: Instant,
}

pub(super) struct Refusal {
    pub(super) channel: String,
    pub(super) id: Uuid,
    pub(super) rejection: Rejection,
    since: Instant,
    tried_at: Instant,
    attempts: u32,
    /// Whether the latest attempt refused only other messages of its transaction.
    was_spared: bool,
    /// Once the sink has stored more messages than this, it has worked since the first refusal.
    stored: u64,
    /// When it was refused for the second time.
    repeated_at: Option<Instant>,
}

/// What the sink had done, on all of this relay's shards, when a call to it began.
#[derive(Clone, Copy)]
pub(super) struct CallStart {
    pub(super) at: Instant,
    /// How many messages it had stored.
    pub(super) stored: u64,
    /// When the latest call that stored any began.
    pub(super) last_worked_at: Option<Instant>,
}

/// What else the sink did around the call in which it refused some messages.
#[derive(Clone, Copy)]
pub(super) struct Evidence {
    pub(super) start: CallStart,
    /// How many messages it had stored after the call.
    pub(super) stored_after: u64,
    /// The last message that the call itself stored.
    pub(super) last_stored: Option<Seq>,
    /// Whether only a call that began after the second refusal counts. An earlier one may be the last
    /// success before an outage, however late its reply comes.
    pub(super) is_strict: bool,
}

/// Who the relay blames for `rejection`, which is not always who the sink blames.
pub(super) fn blame_for(rejection: &Rejection, on_reject: OnReject, is_unproven: bool) -> Blame {
    match (rejection.blame, on_reject) {
        // Stopping parks nothing, so it needs no evidence.
        (Blame::Unknown | Blame::Message, OnReject::Stop) => Blame::Message,
        // Say that a second relay has a user who may log in but not write. It would park every message
        // of its shards as denied. So it must deliver one first, or else it stands by, and the other
        // relay tries them.
        (Blame::Message, _) if is_unproven && rejection.is_transient() => Blame::Unknown,
        (blame, _) => blame,
    }
}

impl Default for Refusals {
    fn default() -> Self {
        Self { by_seq: BTreeMap::new(), pause: MIN_PAUSE, retry_at: Instant::now() }
    }
}

impl Refusals {
    pub(super) fn is_empty(&self) -> bool {
        self.by_seq.is_empty()
    }

    pub(super) fn contains(&self, seq: Seq) -> bool {
        self.by_seq.get(&seq).is_some_and(|refusal| !refusal.was_spared)
    }

    /// When the message at `seq` was last refused, if it has been.
    pub(super) fn tried_at(&self, seq: Seq) -> Option<Instant> {
        self.by_seq.get(&seq).map(|refusal| refusal.tried_at)
    }

    pub(super) fn retry_at(&self) -> Instant {
        self.retry_at
    }

    /// The refusal to show in the status, if there is one.
    pub(super) fn to_report(&self) -> Option<&Refusal> {
        self.by_seq.values().find(|refusal| refusal.since.elapsed() >= REPORT_AFTER)
    }

    /// Forgets the messages that are no longer pending. What let those through may let the others
    /// through too, so they are then tried again soon.
    pub(super) fn forget(&mut self, is_done: impl Fn(Seq) -> bool) {
        let before = self.by_seq.len();
        self.by_seq.retain(|seq, _| !is_done(*seq));
        if self.by_seq.len() < before {
            self.pause = MIN_PAUSE;
            self.retry_at = self.retry_at.min(Instant::now() + MIN_PAUSE);
        }
    }

    /// Call with the messages of a transaction that failed because of others.
    ///
    /// Say that 5 and 7 were refused and only 5 would now succeed, and that a refusal leaves the sink's
    /// claim unusable. Every retry would have both, and end the term before 5 could be sent alone. So
    /// 5 stops counting as refused, and the next term sends it with the other channels.
    pub(super) fn spare(&mut self, messages: &[Message]) {
        for message in messages {
            self.by_seq.entry(message.seq).and_modify(|refusal| refusal.was_spared = true);
        }
    }

    /// Call before trying the messages again. Unless that helps, the next pause will be longer.
    pub(super) fn retrying(&mut self) {
        self.pause = MAX_PAUSE.min(2 * self.pause);
    }

    pub(super) fn pause(&mut self) {
        self.retry_at = Instant::now() + self.pause;
    }

    /// Takes out of `rejected`, and returns, the messages that are to be deferred rather than parked.
    pub(super) fn sort_out(
        &mut self,
        rejected: &mut Vec<(Message, Rejection)>,
        evidence: Evidence,
    ) -> Vec<Message> {
        let mut refused_channels = HashSet::new();
        let waits = |(message, rejection): &mut (Message, Rejection)| {
            refused_channels.contains(&message.channel)
                || (!self.is_to_blame(message, rejection, evidence)
                    && refused_channels.insert(message.channel.clone()))
        };
        rejected.extract_if(.., waits).map(|(message, _)| message).collect()
    }

    fn is_to_blame(
        &mut self,
        message: &Message,
        rejection: &Rejection,
        evidence: Evidence,
    ) -> bool {
        if rejection.blame == Blame::Message {
            self.by_seq.remove(&message.seq);
            return true;
        }
        if self.is_empty() {
            self.pause = MIN_PAUSE;
            self.pause();
        }
        let was_passed = evidence.last_stored.is_some_and(|stored| stored > message.seq);
        let first = Refusal {
            channel: message.channel.clone(),
            id: message.id,
            rejection: rejection.clone(),
            since: Instant::now(),
            tried_at: Instant::now(),
            attempts: 1,
            was_spared: false,
            stored: evidence.stored_after.saturating_sub(was_passed.into()),
            repeated_at: None,
        };
        let refusal = match self.by_seq.remove(&message.seq) {
            Some(earlier) if earlier.rejection.blame == rejection.blame => Refusal {
                attempts: earlier.attempts + 1,
                stored: earlier.stored,
                since: earlier.since,
                repeated_at: earlier.repeated_at.or(Some(Instant::now())),
                ..first
            },
            Some(earlier) => Refusal { since: earlier.since, ..first },
            None => first,
        };
        let has_worked = match evidence.is_strict {
            true => evidence.start.last_worked_at >= refusal.repeated_at,
            false => evidence.start.stored > refusal.stored,
        };
        let is_to_blame =
            rejection.blame == Blame::Unknown && refusal.attempts >= ATTEMPTS && has_worked;
        self.by_seq.insert(message.seq, refusal);
        is_to_blame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parks_now(refusals: &mut Refusals, rejection: &Rejection, evidence: Evidence) -> bool {
        refusals.sort_out(&mut vec![(Message::default(), rejection.clone())], evidence).is_empty()
    }

    fn evidence(stored: u64, last_worked_at: Option<Instant>, is_strict: bool) -> Evidence {
        let start = CallStart { at: Instant::now(), stored, last_worked_at };
        Evidence { start, stored_after: stored, last_stored: None, is_strict }
    }

    /// Which of these refusals of one message would park it, given the sink's count before each.
    fn parks(rejection: Rejection, stored: &[u64]) -> Vec<bool> {
        let mut refusals = Refusals::default();
        let refuse =
            |stored: &u64| parks_now(&mut refusals, &rejection, evidence(*stored, None, false));
        stored.iter().map(refuse).collect()
    }

    #[test]
    fn a_message_is_blamed_only_if_it_keeps_failing_after_another_has_succeeded() {
        assert_eq!(parks(Rejection::unexplained(""), &[5, 6, 6]), [false, false, true]);
        assert_eq!(parks(Rejection::unexplained(""), &[5, 5, 5, 5]), [false; 4]);
        assert_eq!(parks(Rejection::unavailable(""), &[5, 6, 7, 8]), [false; 4]);
        assert_eq!(parks(Rejection::transient(""), &[5]), [true]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_reply_to_an_earlier_call_is_no_strict_evidence() {
        let (mut refusals, rejection) = (Refusals::default(), Rejection::unexplained(""));
        let before = Some(Instant::now());
        for stored in [5, 5, 6, 7] {
            tokio::time::advance(MIN_PAUSE).await;
            assert!(!parks_now(&mut refusals, &rejection, evidence(stored, before, true)));
        }
        assert!(parks_now(&mut refusals, &rejection, evidence(8, Some(Instant::now()), true)));
    }
}
