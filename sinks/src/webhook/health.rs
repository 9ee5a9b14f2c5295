//! What the endpoint's failures mean, and how soon the next request may go.
//!
//! A 500 does not say whether the endpoint is broken or only chokes on this message. The relay parks a message
//! that keeps failing after another has succeeded. That alone would be wrong at the start of an outage:
//!
//! | time | what happens | what it shows |
//! |---|---|---|
//! | 0 ms | Message 7 gets a 500. | nothing yet |
//! | 1 ms | Message 6, which was in flight, gets a 200. | the endpoint seems to work |
//! | 3 ms | Message 8 is sent, and gets a 500. | it no longer does |
//! | 150 ms | Message 7 gets its third 500. | an outage, so nothing is parked |
//!
//! So a 500 counts against a message only if no other message has begun to fail since the last success.
//!
//! While requests fail, they go out as single probes, with growing pauses. But a thousand bad messages look like
//! an outage too, and must not keep a good one waiting. So messages that have never been tried have shorter pauses
//! of their own, and so do those that were published since the failures began.
//!
//! A status such as 400 or 422 shows that the endpoint is up, and is about the request. It slows down only that
//! message's own retries.
//!
//! A dead letter has a backoff of its own, or an operator has asked for it. As one probe among a hundred dead letters
//! it would wait for minutes. So it becomes a probe only if other messages are failing too.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use jiff::Timestamp;
use uuid::Uuid;

use super::client::Reply;
use crate::{Failure, Message, Rejection};

/// After this many failures with no success between them, requests become probes.
const FREE_FAILURES: u32 = 3;
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE_FOR_NEW: Duration = Duration::from_millis(500);
/// How often a message is tried without a pause if its status is about the request. The relay needs three.
const FREE_ATTEMPTS: u32 = 3;
const MAX_PAUSE_FOR_RETRIES: Duration = Duration::from_secs(5);
/// For a 429 without `Retry-After`.
const USUAL_RETRY_AFTER: Duration = Duration::from_secs(1);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// After a 410, nothing is sent for this long, in which the relay pauses the sink.
const TIME_TO_PAUSE: Duration = Duration::from_secs(2);
/// For how long requests that got no answer make the check fail. A relay that stands by sends no request
/// that could show otherwise.
const SILENCE_LASTS: Duration = Duration::from_secs(10);
/// With more failed messages than this, all are forgotten.
const MAX_FAILED: usize = 100_000;

#[derive(Default)]
pub(super) struct Health {
    successes: u64,
    /// How many requests have begun since the last success, and failed with a message that had not failed before.
    new_failures: u64,
    failed: HashMap<Uuid, Failed>,
    /// When the first failure since the last success came.
    failing_since: Option<Timestamp>,
    recent_probes: Probes,
    new_probes: Probes,
    retry_probes: Probes,
    /// Until when nothing may be sent, and why.
    pause: Option<(Instant, Failure)>,
    /// Why the last attempt to connect failed, until there is a reply.
    unreachable: Option<Failure>,
    silence: Option<Silence>,
    has_warned_of_size: bool,
}

/// The first attempts that have gone unanswered since the endpoint last replied.
struct Silence {
    requests: u32,
    latest: Instant,
    reason: String,
}

struct Failed {
    /// The count of successes when it first failed.
    successes: u64,
    /// Whether that failure was counted in `new_failures`.
    was_counted: bool,
    not_before: Instant,
    /// How many more times it may be tried without being a probe.
    free_attempts: u32,
    /// The count of successes when it last failed, if that status was about the request.
    refused_after: Option<u64>,
}

#[derive(Default)]
struct Probes {
    failures: u32,
    pause: Duration,
    next_at: Option<Instant>,
}

impl Probes {
    fn failed(&mut self) {
        self.failures = self.failures.saturating_add(1);
    }

    fn admits(&mut self, max_pause: Duration) -> bool {
        if self.failures < FREE_FAILURES {
            return true;
        }
        let is_due = self.next_at.is_none_or(|at| at <= Instant::now());
        if is_due {
            self.pause = (2 * self.pause).clamp(MIN_PAUSE, max_pause);
            self.next_at = Some(Instant::now() + self.pause.mul_f32(1.0 - fastrand::f32() / 4.0));
        }
        is_due
    }
}

impl Health {
    /// Pass it to [`record`](Self::record) for a request that begins now.
    pub(super) fn successes(&self) -> u64 {
        self.successes
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failing_since.is_some()
    }

    pub(super) fn has_failed(&self, id: Uuid) -> bool {
        self.failed.contains_key(&id)
    }

    pub(super) fn is_unreachable(&self) -> bool {
        self.unreachable.is_some()
    }

    /// Fails if the endpoint takes connections but answers no request, as behind a proxy that has lost its
    /// route. Delivery does not treat that as an outage, since a few slow messages look the same.
    pub(super) fn require_answers(&self) -> Result<(), Failure> {
        match &self.silence {
            Some(Silence { requests: FREE_FAILURES.., latest, reason })
                if latest.elapsed() < SILENCE_LASTS =>
            {
                Err(Failure::unavailable(reason))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.pause.as_ref().is_some_and(|(until, _)| Instant::now() < *until)
    }

    /// Whether `message` may be sent now. If this is true, the caller should send it.
    pub(super) fn admits(&mut self, message: &Message) -> bool {
        let is_recent = self.failing_since.is_some_and(|since| message.time > since);
        match self.failed.get(&message.id) {
            _ if self.is_paused() => false,
            Some(failed) if Instant::now() < failed.not_before => false,
            _ if message.is_dead_letter && self.new_probes.failures < FREE_FAILURES => true,
            // After a success, one more failure is what the relay needs to park it.
            Some(failed)
                if failed.free_attempts > 0
                    || failed.refused_after.is_some_and(|then| then < self.successes) =>
            {
                true
            }
            Some(_) => self.retry_probes.admits(MAX_PAUSE_FOR_RETRIES),
            None if is_recent => self.recent_probes.admits(MIN_PAUSE),
            None => self.new_probes.admits(MAX_PAUSE_FOR_NEW),
        }
    }

    /// Why the sink as a whole cannot deliver, if that is known.
    pub(super) fn outage(&mut self) -> Option<Failure> {
        match self.pause.as_mut().filter(|(until, _)| Instant::now() < *until) {
            // It is given only once. Otherwise a sink that was resumed at once would be paused again.
            Some((_, failure)) => {
                let plain = Failure::unavailable(&failure);
                Some(std::mem::replace(failure, plain))
            }
            None => self.unreachable.clone(),
        }
    }

    /// Takes the reply to a request with the messages `ids`, which began after `successes` successes. Returns
    /// their outcome, or `None` if the reply says nothing about them. `name` is the endpoint's.
    pub(super) fn record(
        &mut self,
        name: &str,
        ids: &[Uuid],
        successes: u64,
        reply: Reply,
    ) -> Option<Result<(), Rejection>> {
        self.unreachable = None;
        if matches!(reply, Reply::Accepted | Reply::Refused { .. }) {
            self.silence = None;
        }
        let (status, retry_after, excerpt) = match reply {
            Reply::Accepted => {
                self.succeeded(ids);
                return Some(Ok(()));
            }
            Reply::Unreachable(cause) => {
                let cause = format!("cannot connect to {name}: {cause}");
                self.unreachable = Some(Failure::Unavailable(cause));
                return None;
            }
            Reply::Unanswered(cause) => {
                let reason = format!("{name} did not answer: {cause}");
                if !self.has_failed(ids[0]) {
                    let requests =
                        self.silence.take().map_or(1, |it| it.requests.saturating_add(1));
                    self.silence =
                        Some(Silence { requests, latest: Instant::now(), reason: reason.clone() });
                }
                return Some(Err(self.failed(ids, successes, None, reason)));
            }
            Reply::Refused { status, retry_after, excerpt } => (status, retry_after, excerpt),
        };
        let mut reason = format!("{name} answers {status}");
        if status == StatusCode::GONE {
            if !self.is_paused() {
                self.pause = Some((Instant::now() + TIME_TO_PAUSE, Failure::Gone(reason)));
            }
            return None;
        }
        if status.is_redirection() {
            reason += ", and redirects are not followed";
        }
        if status == StatusCode::PAYLOAD_TOO_LARGE
            && ids.len() > 1
            && !std::mem::replace(&mut self.has_warned_of_size, true)
        {
            tracing::warn!(
                endpoint = name,
                messages = ids.len(),
                "a batch was too large, so its messages are sent singly; if that is common, lower the sink's batch"
            );
        }
        let is_throttled = status == StatusCode::TOO_MANY_REQUESTS;
        let rejection = self.failed(ids, successes, Some(status), reason.clone());
        if let Some(delay) = retry_after.or(is_throttled.then_some(USUAL_RETRY_AFTER)) {
            self.wait(ids[0], delay.min(MAX_RETRY_AFTER), &reason);
        }
        let rejection = match status {
            _ if is_throttled => Rejection::unavailable(reason),
            StatusCode::PAYLOAD_TOO_LARGE if ids.len() == 1 => Rejection::transient(reason),
            _ => rejection,
        };
        Some(Err(rejection.with_detail(excerpt)))
    }

    fn succeeded(&mut self, ids: &[Uuid]) {
        (self.successes, self.new_failures) = (self.successes + 1, 0);
        (self.failing_since, self.recent_probes, self.new_probes, self.retry_probes) =
            Default::default();
        if !self.failed.is_empty() {
            ids.iter().for_each(|id| _ = self.failed.remove(id));
        }
    }

    fn failed(
        &mut self,
        ids: &[Uuid],
        successes: u64,
        status: Option<StatusCode>,
        reason: String,
    ) -> Rejection {
        if self.failed.len() > MAX_FAILED {
            self.failed.clear();
        }
        let is_about_request = status.is_some_and(|status| {
            status.is_client_error() && !matches!(status.as_u16(), 401 | 403 | 407 | 408 | 429)
        });
        let is_new = !self.has_failed(ids[0]);
        self.failing_since.get_or_insert_with(Timestamp::now);
        match (is_new, is_about_request) {
            (true, true) => {}
            (true, false) => {
                self.new_probes.failed();
                self.recent_probes.failed();
            }
            (false, _) => self.retry_probes.failed(),
        }
        let was_counted = is_new && !is_about_request && successes == self.successes;
        self.new_failures += u64::from(was_counted);
        let (successes, not_before) = (self.successes, Instant::now());
        for id in ids {
            let failed = self.failed.entry(*id).or_insert(Failed {
                successes,
                was_counted,
                not_before,
                free_attempts: FREE_ATTEMPTS,
                refused_after: None,
            });
            failed.free_attempts =
                if is_about_request { failed.free_attempts.saturating_sub(1) } else { 0 };
            failed.refused_after = is_about_request.then_some(successes);
        }
        let first = &self.failed[&ids[0]];
        let own_failures = u64::from(first.was_counted && first.successes == successes);
        // Before any success there is no evidence against the message either way. "Unexplained" then lets a
        // relay with a wrong token stand by for one that has the right one.
        match self.new_failures > own_failures && successes > 0 {
            true => Rejection::unavailable(reason),
            false => Rejection::unexplained(reason),
        }
    }

    /// Heeds a `Retry-After`. It is for the whole sink, unless others have succeeded while `id` was failing.
    fn wait(&mut self, id: Uuid, delay: Duration, reason: &str) {
        let until = Instant::now() + delay;
        match self.failed.get_mut(&id).filter(|failed| failed.successes < self.successes) {
            Some(failed) => failed.not_before = until,
            None if self.pause.as_ref().is_some_and(|(earlier, _)| *earlier >= until) => {}
            None => {
                let cause = format!("{reason}, so nothing is sent for {} s", delay.as_secs());
                self.pause = Some((until, Failure::Unavailable(cause)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Blame;

    /// Each step is a message, the count of successes when it was sent, and its status.
    fn last_blame(steps: &[(u128, u64, u16)]) -> Blame {
        let mut health = Health::default();
        let outcomes = steps.iter().map(|&(id, successes, status)| {
            let status = StatusCode::from_u16(status).unwrap();
            let refused = Reply::Refused { status, retry_after: None, excerpt: String::new() };
            let reply = if status.is_success() { Reply::Accepted } else { refused };
            health.record("", &[Uuid::from_u128(id)], successes, reply)
        });
        Vec::from_iter(outcomes).pop().unwrap().unwrap().unwrap_err().blame
    }

    #[test]
    fn a_message_is_suspected_only_while_no_other_has_begun_to_fail() {
        let start = [(7, 0, 500), (6, 0, 200)];
        let after = |more: &[_]| last_blame(&[&start, more].concat());
        assert_eq!(after(&[(7, 1, 500)]), Blame::Unknown);
        assert_eq!(after(&[(8, 1, 500), (7, 1, 500)]), Blame::Destination);
        assert_eq!(after(&[(8, 1, 500), (9, 1, 200), (8, 2, 500), (7, 2, 500)]), Blame::Unknown);
        assert_eq!(after(&[(7, 1, 429)]), Blame::Destination);
    }
}
