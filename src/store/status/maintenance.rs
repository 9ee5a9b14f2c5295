//! Whether partitions, retention and timers are up to date. `migrations/definitions/health.sql` finds out.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::advice::LATE_SECONDS;
use super::quantities::{age, counted};
use super::report::{Kind, Problem};

/// Retention waits for whatever has locked a partition, such as a nightly dump. That is no problem yet.
const RETENTION_GRACE_SECONDS: f64 = 3600.0;
/// Empty partitions take little space, but every query of the whole stream has to lock them.
const MAX_EMPTY_PARTITIONS: i64 = 100;

const WITH_A_PAUSE: &str = "pgcourier maintain --lock-timeout 2s (writers may wait that long)";

#[derive(Deserialize, Serialize)]
pub(crate) struct Maintenance {
    pub(crate) partitions: i64,
    /// When the last partition ends.
    pub(crate) partitions_until: Option<Timestamp>,
    pub(crate) has_tomorrow: bool,
    /// Partitions that are past retention and hold no data, but have not been dropped.
    pub(crate) empty_partitions: i64,
    /// For how long `overdue_table` has held rows that retention could have deleted.
    pub(crate) retention_overdue_seconds: f64,
    overdue_table: Option<String>,
    /// Backends that hold a lock which overdue work needs.
    blockers: Vec<i32>,
    pub(crate) expiry_lag_seconds: f64,
    pub(crate) schedule_lag_seconds: f64,
    /// Whether a relay holds the maintenance lock.
    is_running: bool,
    last_error: Option<String>,
}

impl Maintenance {
    pub(super) fn problems(&self) -> impl Iterator<Item = Problem> {
        let missing = (!self.has_tomorrow).then(|| {
            Kind::Partitions.problem(
                "there is no partition for tomorrow, so messages will go to the DEFAULT partition, \
                 which is slower to clean up",
                self.fix_for_locks(),
            )
        });
        let overdue = (self.retention_overdue_seconds > RETENTION_GRACE_SECONDS).then(|| {
            Kind::Retention.problem(
                format!(
                    "retention is overdue: {} has rows that should have been deleted {} ago",
                    self.overdue_table.as_deref().unwrap_or_default(),
                    age(self.retention_overdue_seconds)
                ),
                self.fix_for_locks(),
            )
        });
        let empty = (self.empty_partitions > MAX_EMPTY_PARTITIONS).then(|| {
            Kind::Partitions.problem(
                format!(
                    "{} are empty but have not been dropped",
                    counted(self.empty_partitions, "old partition")
                ),
                self.fix_for_locks(),
            )
        });
        let timers = [
            ("timers are late: the oldest was due", self.schedule_lag_seconds),
            ("keys are not expiring: the oldest expired", self.expiry_lag_seconds),
        ];
        let timers = timers.into_iter().filter(|(_, lag)| *lag > LATE_SECONDS).map(|(what, lag)| {
            let fix = match self.is_running {
                false => "start a relay",
                true => {
                    "end any transaction that has locked the channel or cancelled the timer, and \
                     read the relay's log; if many came due at once, wait for the relay to catch up"
                }
            };
            Kind::Timers.problem(format!("{what} {} ago", age(lag)), fix)
        });
        [missing, overdue, empty].into_iter().flatten().chain(timers)
    }

    fn fix_for_locks(&self) -> String {
        if !self.is_running {
            return "start a relay, which maintains the partitions and applies retention".into();
        }
        let error = self.last_error.iter().map(|error| format!("the relay reports: {error}; "));
        let blockers = match &self.blockers[..] {
            [] => "end any long transaction that has used the stream".into(),
            pids => {
                format!("end any long transaction of the backends {pids:?}, which have it locked")
            }
        };
        format!(
            "{}{blockers}; if transactions always overlap, run: {WITH_A_PAUSE}",
            String::from_iter(error)
        )
    }
}
