//! Checking that `status` is not quiet while something is overdue.
//!
//! What is overdue is judged by the ledger and by plain queries, which share nothing with `status`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::Value;

use super::world::World;
use crate::postgres;

/// `status` reports what is 30 s late. The rest allows for the campaign's own consumers.
const OVERDUE: Duration = Duration::from_secs(45);
const INTERVAL: Duration = Duration::from_secs(2);

/// The kinds of problem that explain a message which has not arrived.
const EXPLAIN_A_MESSAGE: &[&str] = &["delivery", "stuck", "loss", "capture", "timers", "identity"];

const BACKGROUND_WORK: &str = "
    SELECT EXISTS (SELECT FROM courier.scheduled WHERE deliver_at < now() - interval '45 s')
           OR EXISTS (SELECT FROM courier.keys WHERE expires_at < now() - interval '45 s'),
           to_regclass('courier.stream_' || to_char(now() AT TIME ZONE 'UTC' + '1 day', 'YYYYMMDD')) IS NULL";

/// Watches one wait for delivery.
pub struct Watchdog {
    began: Instant,
    checked: Option<Instant>,
}

impl Watchdog {
    pub fn new() -> Self {
        Self { began: Instant::now(), checked: None }
    }

    /// Fails if something is overdue both before and after a `status` that does not mention it.
    /// `is_missing` says whether a message from before this wait has yet to arrive.
    pub async fn check(&mut self, world: &World, is_missing: impl Fn() -> bool) -> Result<()> {
        if self.checked.is_some_and(|at| at.elapsed() < INTERVAL) {
            return Ok(());
        }
        self.checked = Some(Instant::now());
        let is_late = self.began.elapsed() > OVERDUE;
        let before = overdue(world, is_late && is_missing()).await?;
        if before.is_empty() {
            return Ok(());
        }
        let status: Value = serde_json::from_str(&world.command("status --json").await?)?;
        let problems = status["problems"].as_array().map_or(&[][..], Vec::as_slice);
        for found @ (what, kinds) in overdue(world, is_late && is_missing()).await? {
            let is_reported =
                problems.iter().any(|it| kinds.iter().any(|kind| it["kind"] == *kind));
            if before.contains(&found) && !is_reported {
                bail!("{what} is overdue, but status does not say so: {}", status["problems"]);
            }
        }
        Ok(())
    }
}

/// What is overdue now, each with the kinds of problem that would report it.
async fn overdue(
    world: &World,
    message: bool,
) -> Result<Vec<(&'static str, &'static [&'static str])>> {
    let client = postgres::connect(world.database()).await?;
    let row = client.query_one(BACKGROUND_WORK, &[]).await?;
    let all = [
        (message, ("a message", EXPLAIN_A_MESSAGE)),
        (row.get(0), ("a timer or an expiry", &["timers"])),
        (row.get(1), ("tomorrow's partition", &["partitions"])),
    ];
    Ok(all.into_iter().filter(|(is_overdue, _)| *is_overdue).map(|(_, what)| what).collect())
}
