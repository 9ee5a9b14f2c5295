//! Checking that delivery makes progress.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::kinds::name;
use super::lingering::Lingering;
use super::sinks::SINKS;
use super::truthfulness::Watchdog;
use super::world::World;
use crate::postgres;
use crate::process::sleep;

/// Once a round's faults have ended, its committed messages must arrive within this time.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(90);

/// Waits until every message committed so far is in every sink, except those that the `lingering`
/// fault affects. Returns the last sink that it had to wait for.
pub async fn wait_for_delivery(
    world: &World,
    lingering: Option<&Lingering>,
    limit: Duration,
) -> Result<Option<&'static str>> {
    world.ledger.confirm_commits(&postgres::url(world.database())).await?;
    let (start, mut last_handled, mut last) = (Instant::now(), None::<Instant>, None);
    let mut watchdog = Watchdog::new();
    loop {
        world.ensure_relays_run().await?;
        if last_handled.is_none_or(|at| at.elapsed() > Duration::from_millis(700)) {
            world.handle_dead_letters(lingering.map(|fault| fault.kind)).await?;
            last_handled = Some(Instant::now());
        }
        let exempt =
            |sink, channel: &str| lingering.is_some_and(|fault| fault.affects(sink, channel));
        watchdog.check(world, || world.ledger.lock().first_overdue(exempt).is_some()).await?;
        let Some((sink, channel, number)) = world.ledger.lock().first_overdue(exempt) else {
            return Ok(last);
        };
        last = Some(SINKS[sink].name);
        if start.elapsed() > limit {
            let during = lingering
                .map(|fault| format!(", during {}", name(&fault.kind)))
                .unwrap_or_default();
            let status = world.command("status").await.unwrap_or_default();
            eprintln!("{status}");
            bail!(
                "{}, channel {channel}: message {number} has not arrived after {limit:?}{during}",
                SINKS[sink].name
            );
        }
        sleep(50).await;
    }
}
