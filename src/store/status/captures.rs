//! What is wrong with a capture, and how to fix it.

use super::advice::shell_quote;
use super::quantities::counted;
use super::report::{Capture, Kind, Problem};

impl Capture {
    pub(crate) fn problem(&self) -> Option<Problem> {
        let table = shell_quote(&self.relation);
        let outbox = if self.kind == "outbox" { " --outbox" } else { "" };
        let backfill =
            format!("pgcourier capture add {table}{outbox} --via {} --backfill", self.via);
        let remove = format!("pgcourier capture remove {}", shell_quote(&self.name));
        let options = [
            ("exclude", &self.exclude),
            ("column", &self.columns),
            ("include", &self.include),
            ("mask", &self.masks),
            ("header", &self.headers),
        ];
        let options = options.iter().flat_map(|(name, values)| {
            values.iter().map(move |it| format!(" --{name} {}", shell_quote(it)))
        });
        let key = if self.has_mask_key { " --mask-key KEY" } else { "" };
        let add_again = match &self.section {
            Some(section) => format!(
                "to set it up again, run: {remove} and, once a relay has applied [captures.{section}] again and \
                 unless that has backfill = true: {backfill}"
            ),
            None => format!(
                "to set it up again, run: {remove} and then: {backfill}{}{key}",
                String::from_iter(options)
            ),
        };
        let publish_again = format!("to publish the table's current rows, run: {backfill}");
        let (problem, fix) = match (self.state.as_str(), &self.last_error) {
            ("lost", _) => {
                ("is missing changes, because its replication slot is lost".into(), publish_again)
            }
            ("gap", _) => match &self.gap_cause {
                None => ("missed changes while its replication slot was lost".into(), publish_again),
                Some(cause) => (
                    format!("may have missed changes, because {cause}"),
                    format!(
                        "{publish_again}; if consumers do not need those changes, run: pgcourier capture accept {}",
                        shell_quote(&self.name)
                    ),
                ),
            },
            ("bypassed", _) => (
                format!("does not see the changes of rows in {}", self.bypassing.join(", ")),
                "capture each table that inherits from it with pgcourier capture add; make an unlogged \
                 partition logged; detach a foreign one"
                    .into(),
            ),
            ("dropped", _) => (
                "belongs to a table that has been dropped".into(),
                format!("to remove the capture, run: {remove}"),
            ),
            ("detached", _) if self.gap_cause.as_ref().is_some_and(|cause| cause.contains("generated column")) => (
                format!("was stopped, because {}", self.gap_cause.as_deref().unwrap_or_default()),
                add_again.replace("--via logical", "--via trigger"),
            ),
            ("detached", _) => (
                "is missing changes, because its trigger or PostgreSQL publication was removed, \
                 disabled or altered"
                    .into(),
                add_again,
            ),
            ("replaced", _) => (
                format!(
                    "follows a table that is now called {}, and does not capture the table that has \
                     taken its name",
                    self.relation
                ),
                format!(
                    "to switch to the new table, run: {remove} and then capture that table with --backfill"
                ),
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
                    "run ALTER TABLE {} REPLICA IDENTITY DEFAULT, or FULL if it had no primary key when \
                     it was captured; or, to stop capturing it, run: {remove}",
                    self.relation
                ),
            ),
            (_, Some(error)) => (
                format!("is failing: {error}"),
                "fix the cause, and the capture resumes automatically".into(),
            ),
            ("backfilling", _) if self.section.is_some() => (
                format!("has an unfinished backfill ({} so far)", counted(self.backfilled, "row")),
                format!("a relay with its section runs that; if it gets no further, see the relay's log, or run: {backfill}"),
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
            ("silent", _) => (
                "has captured nothing, although its table's statistics show new changes".into(),
                match self.via.as_str() {
                    "logical" => format!(
                        "if the relay is not working through a large transaction, restart it; if \
                         that does not help, {add_again}"
                    ),
                    _ => add_again,
                },
            ),
            _ => return None,
        };
        Some(Kind::Capture.problem(format!("capture {} {problem}", self.name), fix))
    }
}
