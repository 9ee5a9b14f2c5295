//! Retrying with backoff, and logging a failure when it starts and ends rather than at every attempt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::{Mutex, MutexGuard};

const MIN_BACKOFF: Duration = Duration::from_millis(50);
/// Jitter can double it.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A failure is logged again when its cause changes. That is done at once for this many different
/// causes. For further ones, or one that comes back, it is done at most every `LOG_INTERVAL`.
const NEW_CAUSES: usize = 8;
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Logs the failures of one thing, such as a broker. All tasks that use that thing share the alarm,
/// so an outage is logged once, however many tasks run into it.
#[derive(Clone)]
pub struct Alarm(Arc<(String, Mutex<AlarmState>)>);

#[derive(Default)]
struct AlarmState {
    /// How many tasks failed at their last attempt.
    failing: usize,
    logged: Option<Logged>,
}

/// What the log has said of the current failure. Causes are kept without their digits.
struct Logged {
    at: Instant,
    last: String,
    earlier: Vec<String>,
}

impl Logged {
    /// Returns whether to log a failure with this cause now.
    fn admits(&mut self, kind: String) -> bool {
        let is_new = self.earlier.len() < NEW_CAUSES && !self.earlier.contains(&kind);
        if kind == self.last || !(is_new || self.at.elapsed() > LOG_INTERVAL) {
            return false;
        }
        let previous = std::mem::replace(&mut self.last, kind);
        self.earlier.extend(is_new.then_some(previous));
        self.at = Instant::now();
        true
    }
}

/// The backoff of one task.
pub struct Retry {
    alarm: Alarm,
    /// `None` unless the last attempt failed.
    delays: Option<ExponentialBackoff>,
}

impl Alarm {
    /// `what` names the thing in log lines.
    pub fn new(what: impl Into<String>) -> Self {
        Self(Arc::new((what.into(), Mutex::default())))
    }

    /// Starts tracking the attempts of one task.
    pub fn retry(&self) -> Retry {
        Retry { alarm: self.clone(), delays: None }
    }

    fn state(&self) -> MutexGuard<'_, AlarmState> {
        self.0.1.lock()
    }
}

impl Retry {
    /// Records a failure, and returns how long to wait before the next attempt.
    pub fn failed(&mut self, cause: &str) -> Duration {
        let mut state = self.alarm.state();
        state.failing += usize::from(self.delays.is_none());
        // Compare causes without their digits. Those are often times or ports, which differ at every
        // attempt although the cause is the same.
        let kind: String = cause.chars().filter(|c| !c.is_ascii_digit()).collect();
        let is_news = match &mut state.logged {
            Some(logged) => logged.admits(kind),
            none => {
                *none = Some(Logged { at: Instant::now(), last: kind, earlier: Vec::new() });
                true
            }
        };
        if is_news {
            tracing::error!(what = self.alarm.0.0, cause, "failing; will keep trying");
        }
        let delays = self.delays.get_or_insert_with(|| {
            let builder =
                ExponentialBuilder::new().with_min_delay(MIN_BACKOFF).with_max_delay(MAX_BACKOFF);
            builder.with_jitter().without_max_times().build()
        });
        delays.next().unwrap_or(MAX_BACKOFF)
    }

    /// Records a success, which resets the backoff. Logs the recovery once no task is failing.
    pub fn worked(&mut self) {
        if self.delays.take().is_some() {
            let mut state = self.alarm.state();
            state.failing -= 1;
            if state.failing == 0 && state.logged.take().is_some() {
                tracing::info!(what = self.alarm.0.0, "working again");
            }
        }
    }
}

impl Drop for Retry {
    fn drop(&mut self) {
        let mut state = self.alarm.state();
        state.failing -= usize::from(self.delays.is_some());
        if state.failing == 0 {
            state.logged = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_cause_is_logged_at_once_and_two_that_alternate_are_not() {
        let mut logged = Logged { at: Instant::now(), last: "a".into(), earlier: Vec::new() };
        let admitted = ["a", "b", "b", "a", "b", "c"].map(|kind| logged.admits(kind.into()));
        assert_eq!(admitted, [false, true, false, false, false, true]);
        assert!((0..100).filter(|n| logged.admits(n.to_string())).count() < NEW_CAUSES);
    }

    #[test]
    fn delays_grow_to_a_bound_and_begin_again_after_a_success() {
        let mut retry = Alarm::new("a broker").retry();
        let delays = Vec::from_iter((0..100).map(|_| retry.failed("refused")));
        assert!(delays[10..].iter().all(|delay| (MAX_BACKOFF..=2 * MAX_BACKOFF).contains(delay)));
        retry.worked();
        assert!(retry.failed("refused") <= 2 * MIN_BACKOFF);
    }
}
