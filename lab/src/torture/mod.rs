//! The fault campaign.
//!
//! Writers publish throughout, and record what they did in a ledger. Each *round* has three steps:
//!
//! 1. It injects a few dozen overlapping faults, chosen by the seed, and each is undone again.
//! 2. It may leave one more fault in place. Every message that this fault does not affect must
//!    arrive.
//! 3. With no fault left, every committed message must reach every sink within a time limit.
//!
//! At the end, the checker compares what the brokers have with the ledger.

mod checker;
mod consumers;
mod faults;
mod ledger;
mod lingering;
mod progress;
mod sinks;
mod soak;
mod world;
mod writers;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use faults::Plan;
use futures_util::future::try_join_all;
use ledger::SharedLedger;
use lingering::Lingering;
use progress::wait_for_delivery;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use world::World;

use crate::process::{scratch, sleep};

#[derive(clap::Args)]
pub struct Options {
    /// Chooses the faults and the writes; timing still varies
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long to keep starting new rounds
    #[arg(long, default_value_t = 1.0)]
    minutes: f64,
    /// About how many messages a second the writers publish
    #[arg(long, default_value_t = 800)]
    rate: u64,
    /// No faults; check instead that memory, descriptors and connections stay flat
    #[arg(long)]
    soak: bool,
    /// The binary under test
    #[arg(long, env = "PGCOURIER_BINARY")]
    relay: PathBuf,
}

#[derive(Default)]
struct Statistics {
    faults: BTreeMap<&'static str, usize>,
    recoveries: Vec<Duration>,
}

pub async fn run(options: Options) -> Result<()> {
    let (mut directory, ledger) = (scratch()?, Arc::new(SharedLedger::default()));
    let world = World::start(directory.path(), &options.relay, ledger.clone()).await?;
    let _consumers = consumers::start(&world, &ledger).await?;
    let (stop, mut writers, mut statistics) =
        (CancellationToken::new(), JoinSet::new(), Statistics::default());
    for number in 0..writers::WRITERS {
        let random = fastrand::Rng::with_seed(options.seed << 8 | number);
        writers.spawn(writers::write(
            world.writers.port,
            ledger.clone(),
            number,
            random,
            options.rate,
            stop.clone(),
        ));
    }
    let outcome = async {
        let (end, mut random) = (
            Instant::now() + Duration::from_secs_f64(60.0 * options.minutes),
            fastrand::Rng::with_seed(options.seed),
        );
        if options.soak {
            soak::run(&world, end).await?;
        }
        while Instant::now() < end {
            round(&world, &mut random, &mut statistics).await?;
        }
        stop.cancel();
        writers.join_all().await;
        world.end_transactions().await?;
        wait_for_delivery(&world, None).await?;
        // Give duplicates, and messages that should not exist, time to arrive.
        sleep(2000).await;
        anyhow::Ok(())
    }
    .await;
    ledger.confirm_commits(world.database()).await?;
    let violations = checker::check(&ledger.lock(), outcome.is_ok());
    report(&ledger, &mut statistics);
    if let Some(first) = violations
        .first()
        .cloned()
        .or_else(|| outcome.as_ref().err().map(|error| format!("{error:#}")))
    {
        directory.disable_cleanup(true);
        violations.iter().take(10).for_each(|violation| eprintln!("  {violation}"));
        outcome.err().inspect(|error| eprintln!("  {error:#}"));
        bail!("seed {}: {first}\nthe logs are in {}", options.seed, directory.path().display());
    }
    println!("seed {}: no violation", options.seed);
    Ok(())
}

async fn round(
    world: &World,
    random: &mut fastrand::Rng,
    statistics: &mut Statistics,
) -> Result<()> {
    let number = world.ledger.next_round();
    let plans: Vec<_> = (0..random.usize(10..50)).map(|_| Plan::random(random)).collect();
    let mut injected: Vec<_> = try_join_all(plans.iter().map(|plan| plan.inject(world)))
        .await?
        .into_iter()
        .flatten()
        .collect();
    let (healed, mut last) = (Instant::now(), None);
    if let Some(lingering) = Lingering::begin(world, random).await? {
        injected.push(lingering.name());
        last = wait_for_delivery(world, Some(&lingering)).await?;
        lingering.end(world).await?;
    }
    let last = wait_for_delivery(world, None).await?.or(last).unwrap_or("none");
    eprintln!(
        "round {number}: delivered in {:.1?}, slowest sink: {last}, faults: {}",
        healed.elapsed(),
        injected.join(", ")
    );
    injected.into_iter().for_each(|name| *statistics.faults.entry(name).or_default() += 1);
    statistics.recoveries.push(healed.elapsed());
    Ok(())
}

fn report(ledger: &SharedLedger, statistics: &mut Statistics) {
    println!("{}", ledger.lock().summary());
    let kinds: Vec<_> =
        statistics.faults.iter().map(|(name, count)| format!("{count} {name}")).collect();
    println!(
        "{} faults in {} rounds: {}",
        statistics.faults.values().sum::<usize>(),
        statistics.recoveries.len(),
        kinds.join(", ")
    );
    statistics.recoveries.sort();
    if let Some(longest) = statistics.recoveries.last() {
        println!(
            "time from the end of a round's faults until everything was delivered: median {:.1?}, longest {longest:.1?}",
            statistics.recoveries[statistics.recoveries.len() / 2]
        );
    }
}
