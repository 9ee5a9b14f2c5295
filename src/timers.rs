//! Expiring keys and publishing scheduled messages.
//!
//! Every relay does this, so timers need not wait for a failed leader to be replaced.
//! `migrations/definitions/timers.sql` explains why each timer still fires only once.
//!
//! A step skips the channels that are locked. That is enough for one that a long transaction has
//! locked, since a later step finds it free. But if writers take turns on a channel, it is never free.
//! So when we see its lock pass from one transaction to another, we queue for it like a writer.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep, sleep_until};

use crate::postgres::{Pool, explain};
use crate::retry::Alarm;
use crate::store::timers::{self as steps, LockedRow, Step};
use crate::tasks::catch_panic;

const INTERVAL: Duration = Duration::from_millis(250);
/// We queue for four times as long as the last transaction held the lock, but no longer than this.
const MAX_WAIT: Duration = Duration::from_secs(120);
/// Longer waits leave one connection to the channels whose transactions are quick.
const SHORT_WAIT: Duration = Duration::from_secs(2);

/// Runs for ever.
pub(crate) async fn run(pool: &Pool) {
    let is_late = AtomicBool::new(false);
    tokio::join!(fire_unlocked(pool, &is_late), fire_contended(pool, &is_late));
}

async fn fire_unlocked(pool: &Pool, is_late: &AtomicBool) {
    let mut retry = Alarm::new("timers").retry();
    loop {
        let pause = match catch_panic(steps::step(pool)).await {
            Ok(Step { more, has_left_any }) => {
                is_late.store(has_left_any, Ordering::Relaxed);
                retry.worked();
                if more { Duration::ZERO } else { INTERVAL }
            }
            Err(error) => retry.failed(&explain(&error)),
        };
        sleep(pause).await;
    }
}

async fn fire_contended(pool: &Pool, is_late: &AtomicBool) {
    let mut retry = Alarm::new("timers of busy channels").retry();
    let (mut contention, mut waits) = (Contention::default(), FuturesUnordered::new());
    let mut long_waits = 0;
    let mut looks = FuturesUnordered::from_iter([look(pool, is_late, Instant::now())]);
    loop {
        let result = tokio::select! {
            Some((row, is_long, result)) = waits.next() => {
                long_waits -= usize::from(is_long);
                contention.waited(&row, result)
            }
            Some((next, locked)) = looks.next() => {
                looks.push(look(pool, is_late, next));
                locked.map(|locked| contention.observe(locked))
            }
        };
        match result {
            Ok(()) => retry.worked(),
            Err(error) => _ = retry.failed(&explain(&error)),
        }
        let spare = pool.spare_connections();
        while waits.len() < spare.max(1)
            && let Some((row, timeout)) = contention.next(long_waits < spare.max(2) - 1)
        {
            // The only connection is needed for delivery too.
            let timeout = if spare == 0 { timeout.min(INTERVAL / 2) } else { timeout };
            let is_long = timeout > SHORT_WAIT;
            long_waits += usize::from(is_long);
            waits.push(async move {
                let result = catch_panic(steps::wait_and_step(pool, &row, timeout)).await;
                (row, is_long, result)
            });
        }
    }
}

/// Lists the locked rows at the time `at`, if anything is late. Also returns when to look next.
async fn look(
    pool: &Pool,
    is_late: &AtomicBool,
    at: Instant,
) -> (Instant, Result<Vec<(LockedRow, String)>>) {
    sleep_until(at).await;
    let is_late = is_late.load(Ordering::Relaxed);
    let locked = if is_late { catch_panic(steps::locked_rows(pool)).await } else { Ok(Vec::new()) };
    // Looking costs more when many are due, and must not take over a connection.
    (Instant::now() + INTERVAL.max(10 * at.elapsed()), locked)
}

/// The locked rows that keep a timer or an expiry waiting.
#[derive(Default)]
struct Contention(HashMap<LockedRow, Lock>);

struct Lock {
    holder: String,
    /// When we first saw that holder.
    since: Instant,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Watched,
    /// We should queue for it, for this long. It has been so since the given time.
    Contended(Duration, Instant),
    Queued(Duration),
}

impl Contention {
    fn observe(&mut self, locked: Vec<(LockedRow, String)>) {
        let mut earlier = std::mem::take(&mut self.0);
        for (row, holder) in locked {
            let new = Lock { holder, since: Instant::now(), state: State::Watched };
            let lock = match earlier.remove(&row) {
                Some(lock) if lock.holder == new.holder => lock,
                Some(Lock { since, state: State::Watched, .. }) => {
                    let timeout = MAX_WAIT.min(4 * since.elapsed());
                    Lock { state: State::Contended(timeout, new.since), ..new }
                }
                Some(Lock { state, .. }) => Lock { state, ..new },
                None => new,
            };
            self.0.insert(row, lock);
        }
    }

    /// Takes the row that has been contended for longest.
    fn next(&mut self, may_wait_long: bool) -> Option<(LockedRow, Duration)> {
        let contended = self.0.iter_mut().filter_map(|(row, lock)| match lock.state {
            State::Contended(timeout, since) if may_wait_long || timeout <= SHORT_WAIT => {
                Some((since, timeout, row, lock))
            }
            _ => None,
        });
        let (_, timeout, row, lock) = contended.min_by_key(|(since, ..)| *since)?;
        lock.state = State::Queued(timeout);
        Some((row.clone(), timeout))
    }

    /// `more` says whether the row's channel has more that is due.
    fn waited(&mut self, row: &LockedRow, more: Result<bool>) -> Result<()> {
        if let Some(lock) = self.0.get_mut(row) {
            lock.state = match (lock.state, &more) {
                (State::Queued(timeout), Ok(true)) => State::Contended(timeout, Instant::now()),
                _ => State::Watched,
            };
        }
        more.map(drop)
    }
}
