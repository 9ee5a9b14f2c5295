//! Finds the problems in a status report, and says how to fix each one.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::broker_losses::BrokerLoss;
use super::quantities::{age, counted};
use super::report::{Capture, OpenTransaction, Problem, Sink, Standby, Status};

/// A sink is reported as behind once its oldest undelivered message is older than this.
const LATE_SECONDS: f64 = 30.0;

impl Status {
    pub(super) fn find_problems(&self) -> Vec<Problem> {
        let identity = self.installation.problem();
        // Relays that wait for an answer join no sink, so every sink would seem to have none.
        let sinks = self.sinks.iter().filter(|_| identity.is_none());
        let sinks = Vec::from_iter(sinks.flat_map(|sink| sink.problems(self.time)));
        let captures = self.captures.iter().filter_map(Capture::problem);
        let transactions = self.open_transactions.iter().map(OpenTransaction::problem);
        let losses = self.broker_losses.iter().map(BrokerLoss::problem);
        identity
            .into_iter()
            .chain(sinks)
            .chain(losses)
            .chain(captures)
            .chain(transactions)
            .collect()
    }
}

/// Quotes `text`, if necessary, so that a shell reads it as one argument.
pub(super) fn shell_quote(text: &str) -> String {
    match text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/=".contains(&byte)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

impl Sink {
    fn problems(&self, now: Timestamp) -> impl Iterator<Item = Problem> {
        let problems = [
            self.delivery_problem(),
            self.dead_letter_problem(),
            self.replay_in_progress(),
            self.retention_problem(),
            self.centrifugo_retention_problem(now),
            self.settings_problem(),
        ];
        let standing_by = self.standing_by.iter().map(|standby| self.standby_problem(standby));
        problems.into_iter().flatten().chain(standing_by)
    }

    fn standby_problem(&self, Standby { relay, reason }: &Standby) -> Problem {
        Problem::new(
            format!(
                "relay {relay} is standing by, because it cannot deliver to sink {:?}: {reason}",
                self.name
            ),
            "fix the cause, and it takes its share of the shards again within a minute; to test \
             the sink, run this on that relay's host: pgcourier doctor",
        )
    }

    /// The main reason why the sink is not keeping up, if there is one.
    fn delivery_problem(&self) -> Option<Problem> {
        let (name, argument) = (&self.name, shell_quote(&self.name));
        let mut backlog = format!("backlog: {}", counted(self.backlog, "message"));
        if self.backlog > 0 {
            backlog += &format!("; the oldest has waited {}", age(self.oldest_seconds));
        }
        let errors: BTreeSet<_> =
            self.shards.iter().filter_map(|shard| shard.last_error.as_ref()).collect();
        if self.paused {
            Some(Problem::new(
                format!("sink {name:?} is paused ({backlog})"),
                format!("to resume it, run: pgcourier sinks resume {argument}"),
            ))
        } else if self.relays.is_empty() {
            Some(Problem::new(
                format!("no relay is running sink {name:?} ({backlog})"),
                format!(
                    "start a relay that has this sink; if the sink is no longer needed, run: \
                     pgcourier sinks remove {argument}"
                ),
            ))
        } else if let Some(error) = errors.first() {
            Some(Problem::new(
                format!("sink {name:?} is failing: {error}"),
                "fix the cause, and delivery resumes automatically; to test the sink, run: \
                 pgcourier doctor",
            ))
        } else if self.oldest_seconds > LATE_SECONDS && self.replay_left == 0 {
            Some(Problem::new(
                format!("sink {name:?} is behind ({backlog})"),
                "if the backlog keeps growing, see \"Lag\" in the runbook",
            ))
        } else {
            None
        }
    }

    fn dead_letter_problem(&self) -> Option<Problem> {
        let name = &self.name;
        let problem = if self.held_channels > 0 {
            format!(
                "sink {name:?} is blocked by rejected messages on {}, such as {:?}",
                counted(self.held_channels, "channel"),
                self.first_held
            )
        } else if self.dead_letters > 0 {
            format!("sink {name:?} has skipped {}", counted(self.dead_letters, "rejected message"))
        } else {
            return None;
        };
        let fix = format!(
            "retry or discard the rejected messages; to see them, run: \
             pgcourier dead-letters list --sink {}",
            shell_quote(name)
        );
        Some(Problem::new(problem, fix))
    }

    fn replay_in_progress(&self) -> Option<Problem> {
        (self.replay_left > 0).then(|| {
            Problem::new(
                format!(
                    "sink {:?} is replaying, with about {} left to read",
                    self.name,
                    counted(self.replay_left, "message")
                ),
                format!(
                    "wait for it to finish; to stop it, run: pgcourier replay {} --cancel",
                    shell_quote(&self.name)
                ),
            )
        })
    }

    fn retention_problem(&self) -> Option<Problem> {
        self.pins_retention.then(|| {
            Problem::new(
                format!(
                    "sink {:?} is holding back retention: messages older than retention.keep are \
                     being kept because it has not received them",
                    self.name
                ),
                format!(
                    "let it catch up; if it is no longer needed, run: pgcourier sinks remove {}",
                    shell_quote(&self.name)
                ),
            )
        })
    }

    /// Centrifugo deletes old rows from its table whether or not a sink has received them. That is
    /// reported for a day after the relay noticed it.
    fn centrifugo_retention_problem(&self, now: Timestamp) -> Option<Problem> {
        let noticed = self.overtaken_at?;
        (now.duration_since(noticed) < SignedDuration::from_hours(24)).then(|| {
            Problem::new(
                format!(
                    "sink {:?} may have lost messages: Centrifugo's retention deleted rows that \
                     the sink had not reached (noticed at {noticed:.0})",
                    self.name
                ),
                "raise Centrifugo's partition_retention_days and have consumers reload their \
                 state; ignore this if a channel's history was removed on purpose at that time",
            )
        })
    }

    fn settings_problem(&self) -> Option<Problem> {
        (!self.differing_settings.is_empty()).then(|| {
            Problem::new(
                format!(
                    "sink {:?} is configured differently on its relays ({}); these settings \
                     differ: {}",
                    self.name,
                    self.relays.join(", "),
                    self.differing_settings.join(", ")
                ),
                "give every relay the same configuration for this sink",
            )
        })
    }
}

impl Capture {
    /// The text starts with `capture `, which is how `doctor` tells it from other problems.
    pub(crate) fn problem(&self) -> Option<Problem> {
        let table = shell_quote(&self.relation);
        let outbox = if self.kind == "outbox" { " --outbox" } else { "" };
        let backfill =
            format!("pgcourier capture add {table}{outbox} --via {} --backfill", self.via);
        let remove = format!("pgcourier capture remove {}", shell_quote(&self.name));
        let excluded = self.exclude.iter().map(|name| format!(" --exclude {}", shell_quote(name)));
        let named = self.columns.iter().map(|role| format!(" --column {}", shell_quote(role)));
        let add_again = format!(
            "to set it up again, run: {remove} and then: {backfill}{}",
            String::from_iter(excluded.chain(named))
        );
        let publish_again = format!("to publish the table's current rows, run: {backfill}");
        let (problem, fix) = match (self.state.as_str(), &self.last_error) {
            ("lost", _) => {
                ("is missing changes, because its replication slot is lost".into(), publish_again)
            }
            ("gap", _) => {
                ("missed changes while its replication slot was lost".into(), publish_again)
            }
            ("dropped", _) => (
                "belongs to a table that has been dropped".into(),
                format!("to remove the capture, run: {remove}"),
            ),
            ("detached", _) => (
                "is missing changes, because its trigger or PostgreSQL publication was removed or \
                 disabled"
                    .into(),
                add_again,
            ),
            ("rekeyed", _) => (
                "names its channels after the old primary key, but the table now has another \
                 primary key"
                    .into(),
                add_again,
            ),
            ("unidentified", _) => (
                "is on a table with no usable replica identity, so updates to the table can fail"
                    .into(),
                format!(
                    "run ALTER TABLE {} REPLICA IDENTITY DEFAULT; or, to stop capturing it, run: \
                     {remove}",
                    self.relation
                ),
            ),
            (_, Some(error)) => (
                format!("is failing: {error}"),
                "fix the cause, and the capture resumes automatically".into(),
            ),
            ("backfilling", _) => (
                format!("has an unfinished backfill ({} so far)", counted(self.backfilled, "row")),
                format!("if the backfill was interrupted, resume it with: {backfill}"),
            ),
            ("unread", _) => (
                format!(
                    "is not being read by any relay, and its replication slot retains {} MB of WAL",
                    self.retained_bytes.unwrap_or(0) >> 20
                ),
                format!("start a relay; if the capture is no longer needed, run: {remove}"),
            ),
            _ => return None,
        };
        Some(Problem::new(format!("capture {} {problem}", self.name), fix))
    }
}

impl OpenTransaction {
    fn problem(&self) -> Problem {
        let open = match self.seconds {
            Some(seconds) => format!("has been open for {}", age(seconds)),
            None => "is still open".into(),
        };
        let who = [&self.role, &self.application]
            .map(|name| name.as_deref().unwrap_or_default())
            .join(" ");
        let (which, how_to_end) = match (self.pid, &self.prepared_as) {
            (Some(pid), _) => (
                format!("the transaction of backend {pid}"),
                format!("to end it, run: SELECT pg_terminate_backend({pid})"),
            ),
            (None, name) => {
                let name = name.as_deref().unwrap_or_default().replace('\'', "''");
                (
                    format!("prepared transaction '{name}'"),
                    format!(
                        "to end it, run COMMIT PREPARED '{name}' or ROLLBACK PREPARED '{name}'"
                    ),
                )
            }
        };
        Problem::new(
            format!(
                "{which} ({}) published messages and {open}, which leaves a gap in shard(s) {:?}",
                who.trim(),
                self.shards
            ),
            format!("only the channels that it published to are delayed; {how_to_end}"),
        )
    }
}
