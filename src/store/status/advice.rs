//! What in a status needs attention, and what to type about it.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::report::{Capture, OpenTransaction, Problem, Sink, Status};

/// A backlog this old is worth a word.
const LATE_SECONDS: f64 = 30.0;

impl Status {
    pub(super) fn find_problems(&self) -> Vec<Problem> {
        let sinks = self.sinks.iter().flat_map(|sink| sink.problems(self.time));
        let captures = self.captures.iter().filter_map(Capture::problem);
        let transactions = self.open_transactions.iter().map(OpenTransaction::problem);
        sinks.chain(captures).chain(transactions).collect()
    }
}

/// An age in its two largest units.
pub(crate) fn age(seconds: f64) -> String {
    if seconds < 10.0 {
        return format!("{seconds:.1}s");
    }
    let text = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// `text` as one word of a shell command.
fn word(text: &str) -> String {
    match text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/=".contains(&byte)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

impl Sink {
    fn problems(&self, now: Timestamp) -> Vec<Problem> {
        let (name, mut found) = (word(&self.name), Vec::new());
        let mut note = |problem: String, fix: String| {
            found.push(Problem::new(format!("sink {name} {problem}"), fix))
        };
        let waiting = format!("{} wait, the oldest for {}", self.backlog, age(self.oldest_seconds));
        let errors: BTreeSet<_> =
            self.shards.iter().filter_map(|shard| shard.last_error.as_ref()).collect();
        if self.paused {
            note(format!("is paused; {waiting}"), format!("pgcourier sinks resume {name}"));
        } else if self.relays.is_empty() {
            note(
                format!("has no relay; {waiting}"),
                format!("start one, or if the sink is retired: pgcourier sinks remove {name}"),
            );
        } else if let Some(error) = errors.first() {
            note(
                format!("is failing: {error}"),
                "mend that, and delivery resumes by itself; pgcourier doctor tests it".into(),
            );
        } else if self.oldest_seconds > LATE_SECONDS && self.replay_left == 0 {
            note(
                format!("is behind; {waiting}"),
                "if that keeps growing, see \"Lag\" in the runbook".into(),
            );
        }
        if self.held_channels > 0 {
            note(
                format!(
                    "holds {} channel(s) behind rejected messages, such as {:?}",
                    self.held_channels, self.first_held
                ),
                format!("pgcourier dead-letters list --sink {name}, then retry or discard"),
            );
        }
        if self.held_channels == 0 && self.dead_letters > 0 {
            note(
                format!("has skipped {} rejected message(s)", self.dead_letters),
                format!("pgcourier dead-letters list --sink {name}, then retry or discard"),
            );
        }
        if self.replay_left > 0 {
            note(
                format!("is replaying, with about {} rows to go", self.replay_left),
                format!("wait, or: pgcourier replay {name} --cancel"),
            );
        }
        if self.pins_retention {
            note(
                "pins retention: rows past retention.keep are kept for it".into(),
                format!("let it catch up, or: pgcourier sinks remove {name}"),
            );
        }
        if let Some(at) =
            self.overtaken_at.filter(|at| now.duration_since(*at) < SignedDuration::from_hours(24))
        {
            note(
                format!("was overtaken by Centrifugo's retention at {at:.0}; rows may be lost"),
                "unless a channel's history was removed then, raise its partition_retention_days and have consumers reload".into(),
            );
        }
        if !self.differing_settings.is_empty() {
            note(
                format!(
                    "is set up differently on its relays ({}): {}",
                    self.relays.join(", "),
                    self.differing_settings.join(", ")
                ),
                "give them all the same configuration".into(),
            );
        }
        found
    }
}

impl Capture {
    pub(crate) fn problem(&self) -> Option<Problem> {
        let table = word(&self.relation);
        let outbox = if self.kind == "outbox" { " --outbox" } else { "" };
        let backfill =
            format!("pgcourier capture add {table}{outbox} --via {} --backfill", self.via);
        let remove = format!("pgcourier capture remove {}", word(&self.name));
        let excluded = self.exclude.iter().map(|name| format!(" --exclude {}", word(name)));
        let named = self.columns.iter().map(|role| format!(" --column {}", word(role)));
        let add_again =
            format!("{remove}, then {backfill}{}", String::from_iter(excluded.chain(named)));
        let (problem, fix) = match (self.state.as_str(), &self.last_error) {
            ("lost", _) => {
                ("has lost its replication slot, and is missing changes".into(), backfill)
            }
            ("gap", _) => ("missed changes while its slot was lost".into(), backfill),
            ("dropped", _) => ("is of a table that was dropped".into(), remove),
            ("detached", _) => (
                "has had its trigger or publication removed or disabled, and misses changes".into(),
                add_again,
            ),
            ("rekeyed", _) => ("has another primary key than its channels go by".into(), add_again),
            ("unidentified", _) => (
                "has no usable replica identity, so the table's updates can fail".into(),
                format!("ALTER TABLE {} REPLICA IDENTITY DEFAULT, or: {remove}", self.relation),
            ),
            (_, Some(error)) => {
                (format!("is failing: {error}"), "mend that, and it resumes by itself".into())
            }
            ("backfilling", _) => (
                format!("has backfilled {} rows so far", self.backfilled),
                format!("if that has stopped: {backfill}"),
            ),
            ("unread", _) => (
                format!(
                    "is read by no relay, and its slot retains {} MB of WAL",
                    self.retained_bytes.unwrap_or(0) >> 20
                ),
                format!("start a relay, or: {remove}"),
            ),
            _ => return None,
        };
        Some(Problem::new(format!("capture {} {problem}", self.name), fix))
    }
}

impl OpenTransaction {
    fn problem(&self) -> Problem {
        let since =
            self.seconds.map(|seconds| format!(" for {}", age(seconds))).unwrap_or_default();
        let who = [&self.role, &self.application]
            .map(|name| name.as_deref().unwrap_or_default())
            .join(" ");
        let (which, end) = match (self.pid, &self.prepared_as) {
            (Some(pid), _) => (
                format!("the transaction of backend {pid}"),
                format!("SELECT pg_terminate_backend({pid})"),
            ),
            (None, name) => {
                let name = name.as_deref().unwrap_or_default().replace('\'', "''");
                (
                    format!("prepared transaction '{name}'"),
                    format!("COMMIT PREPARED '{name}', or roll it back"),
                )
            }
        };
        Problem::new(
            format!(
                "{which} ({}) has published and stays open{since}, holding a hole open in shard(s) {:?}",
                who.trim(),
                self.shards
            ),
            format!("only its own channels wait for it; to end it: {end}"),
        )
    }
}
