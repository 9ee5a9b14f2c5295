//! Waiting out a fault, and logging it when it starts and ends rather than at every try.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::{Mutex, MutexGuard};

const MIN_BACKOFF: Duration = Duration::from_millis(50);
/// Jitter can double it.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A fault whose cause changes is logged again, at most this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// One thing that can fail. All tasks that depend on it share the alarm, and so one log line.
#[derive(Clone)]
pub struct Alarm(Arc<(String, Mutex<AlarmState>)>);

#[derive(Default)]
struct AlarmState {
    failing: usize,
    logged: Option<(Instant, String)>,
}

/// One task's attempts.
pub struct Retry {
    alarm: Alarm,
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
    /// Records a failure, and returns how long to wait before the next try.
    pub fn failed(&mut self, cause: &str) -> Duration {
        let mut state = self.alarm.state();
        state.failing += usize::from(self.delays.is_none());
        // Numbers in a cause are often times and ports, which differ at every try.
        let kind: String = cause.chars().filter(|c| !c.is_ascii_digit()).collect();
        if state
            .logged
            .as_ref()
            .is_none_or(|(at, last)| *last != kind && at.elapsed() > LOG_INTERVAL)
        {
            tracing::error!(what = self.alarm.0.0, cause, "failing; will keep trying");
            state.logged = Some((Instant::now(), kind));
        }
        let delays = self.delays.get_or_insert_with(|| {
            let builder =
                ExponentialBuilder::new().with_min_delay(MIN_BACKOFF).with_max_delay(MAX_BACKOFF);
            builder.with_jitter().without_max_times().build()
        });
        delays.next().unwrap_or(MAX_BACKOFF)
    }

    /// Records a success.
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
    fn delays_grow_to_a_bound_and_begin_again_after_a_success() {
        let mut retry = Alarm::new("a broker").retry();
        let delays = Vec::from_iter((0..100).map(|_| retry.failed("refused")));
        assert!(delays[10..].iter().all(|delay| (MAX_BACKOFF..=2 * MAX_BACKOFF).contains(delay)));
        retry.worked();
        assert!(retry.failed("refused") <= 2 * MIN_BACKOFF);
    }
}
