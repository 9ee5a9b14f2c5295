//! Checking that delivery makes progress.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::lingering::Lingering;
use super::sinks::SINKS;
use super::world::World;
use crate::process::sleep;

/// After its faults are healed, a round's commits must have arrived within this.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(90);

/// Waits until all that has committed by now is in every sink, but for what a lingering fault concerns.
/// Returns the sink that it last had to wait for.
pub async fn wait_for_delivery(
    world: &World,
    lingering: Option<&Lingering>,
) -> Result<Option<&'static str>> {
    let (start, mut last_handled, mut last) = (Instant::now(), None::<Instant>, None);
    world.ledger.confirm_commits(world.database()).await?;
    loop {
        world.ensure_relays_run().await?;
        if last_handled.is_none_or(|at| at.elapsed() > Duration::from_millis(700)) {
            world.handle_dead_letters(lingering.is_some_and(Lingering::holds_poison)).await?;
            last_handled = Some(Instant::now());
        }
        let exempt =
            |sink, channel: &str| lingering.is_some_and(|fault| fault.affects(sink, channel));
        let Some((sink, channel, number)) = world.ledger.lock().first_overdue(exempt) else {
            return Ok(last);
        };
        last = Some(SINKS[sink].name);
        if start.elapsed() > DELIVERY_TIMEOUT {
            let beside =
                lingering.map(|fault| format!(", beside {}", fault.name())).unwrap_or_default();
            let status = world.command("status").await.unwrap_or_default();
            eprintln!("{status}");
            bail!(
                "{}, channel {channel}: publication {number} is lost, or {DELIVERY_TIMEOUT:?} late{beside}",
                SINKS[sink].name
            );
        }
        sleep(50).await;
    }
}
