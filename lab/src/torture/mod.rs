//! The fault campaign.
//!
//! A run has several [*stages*](stages), each with other brokers. During a stage, writers publish
//! and record what they did in a ledger. Each *round* of a stage has three steps:
//!
//! 1. It injects a few dozen brief, overlapping faults, chosen by the seed.
//! 2. It leaves one lasting fault in place. Every message that this fault does not affect must
//!    arrive.
//! 3. With no fault left, every committed message must reach every sink within a time limit.
//!
//! Whenever it waits for delivery, it also checks that `status` reports whatever is overdue.
//!
//! At the end of a stage, the checker compares what the brokers have with the ledger.

mod checker;
mod consumers;
mod destinations;
mod faults;
mod kinds;
mod ledger;
mod lingering;
mod links;
mod progress;
mod restores;
mod sinks;
mod soak;
mod stages;
mod truthfulness;
mod world;
mod writers;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use faults::Plan;
use futures_util::future::try_join_all;
use kinds::{Counts, name};
use ledger::SharedLedger;
use lingering::Lingering;
use progress::{RECOVERY_TIMEOUT, wait_for_delivery};
use stages::{Stage, Topology};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use world::World;

use crate::postgres;
use crate::process::{scratch, sleep};

#[derive(clap::Args)]
pub struct Options {
    /// Chooses the faults and the writes; timing still varies
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long to keep starting new rounds; the stages share this time, and each has at least one
    #[arg(long, default_value_t = 1.0)]
    minutes: f64,
    /// About how many messages a second the writers publish; half of that with a cluster
    #[arg(long, default_value_t = 500)]
    rate: u64,
    /// How many seconds a lasting fault may delay a message that it does not affect
    #[arg(long, value_name = "SECONDS", default_value_t = 15)]
    max_delay: u64,
    #[command(flatten)]
    kinds: kinds::Selection,
    #[command(flatten)]
    stages: stages::Selection,
    /// No faults; check instead that memory, descriptors and connections stay flat
    #[arg(long)]
    soak: bool,
    /// The binary under test
    #[arg(long, env = "PGCOURIER_BINARY")]
    relay: PathBuf,
}

struct Campaign {
    options: Options,
    random: fastrand::Rng,
    faults: Counts,
    /// For each round, the time from the end of its brief faults until delivery had caught up.
    recoveries: Vec<Duration>,
}

/// Runs every stage, even after one has failed.
pub async fn run(options: Options) -> Result<()> {
    let mut stages = options.stages.stages().await?;
    stages.retain(|stage| options.kinds.has_any_for(stage.topology));
    ensure!(!stages.is_empty(), "none of these faults is possible in these topologies");
    if options.soak {
        stages.truncate(1);
    }
    let (seed, end) =
        (options.seed, Instant::now() + Duration::from_secs_f64(60.0 * options.minutes));
    let random = fastrand::Rng::with_seed(seed);
    let mut campaign = Campaign { options, random, faults: Counts::new(), recoveries: Vec::new() };
    let mut failures = Vec::new();
    for (index, stage) in stages.iter().enumerate() {
        eprintln!("stage {} of {}: {stage}", index + 1, stages.len());
        let share = end.saturating_duration_since(Instant::now()) / (stages.len() - index) as u32;
        let mut directory = scratch()?;
        if let Err(error) = campaign.stage(stage, directory.path(), Instant::now() + share).await {
            directory.disable_cleanup(true);
            let logs = directory.path().display();
            failures.push(format!("seed {seed}, {stage}: {error:#}\nthe logs are in {logs}"));
            eprintln!("  the stage failed; its logs are in {logs}");
        }
    }
    campaign.report();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    println!("seed {seed}: no violation");
    Ok(())
}

impl Campaign {
    async fn stage(&mut self, stage: &Stage, directory: &Path, end: Instant) -> Result<()> {
        let ledger = Arc::new(SharedLedger::default());
        let world = World::start(directory, &self.options.relay, stage, ledger.clone())
            .await
            .context("cannot start the servers")?;
        let _consumers = consumers::start(&world, &ledger).await?;
        let (stop, mut writers) = (CancellationToken::new(), JoinSet::new());
        for number in 0..writers::WRITERS {
            writers.spawn(writers::write(
                world.writers.ports()[0],
                ledger.clone(),
                world.writing.clone(),
                number,
                self.random.fork(),
                stage.rate(self.options.rate),
                stop.clone(),
            ));
        }
        let outcome = async {
            match self.options.soak {
                true => soak::run(&world, end).await?,
                false => self.round(&world, stage.topology).await?,
            }
            while Instant::now() < end {
                self.round(&world, stage.topology).await?;
            }
            stop.cancel();
            writers.join_all().await;
            world.end_transactions().await?;
            wait_for_delivery(&world, None, RECOVERY_TIMEOUT).await?;
            // Give duplicates, and messages that should not exist, time to arrive.
            sleep(2000).await;
            anyhow::Ok(())
        }
        .await;
        outcome.as_ref().err().inspect(|error| eprintln!("  {error:#}"));
        let confirmed = ledger.confirm_commits(&postgres::url(world.database())).await;
        let outcome = outcome.and(confirmed);
        let violations = checker::check(&ledger.lock(), outcome.is_ok());
        println!("{stage}: {}", ledger.lock().summary());
        violations.iter().take(10).for_each(|violation| eprintln!("  {violation}"));
        violations.into_iter().next().map_or(outcome, |first| Err(anyhow!(first)))
    }

    async fn round(&mut self, world: &World, topology: Topology) -> Result<()> {
        let Self { options, random, faults, recoveries } = self;
        let number = world.ledger.next_round();
        let brief = options.kinds.brief(topology, faults, random);
        let lasting = options.kinds.lasting((number == 1).then_some(topology), faults, random);
        let plans = Vec::from_iter(brief.into_iter().map(|kind| Plan::random(kind, random)));
        let injected = try_join_all(plans.iter().map(|plan| plan.inject(world))).await?;
        let mut names = Vec::from_iter(injected.iter().flatten().map(name));
        names.extend(lasting.as_ref().map(name));
        eprintln!("round {number}: {}", names.join(", "));
        names.into_iter().for_each(|name| *faults.entry(name).or_default() += 1);

        let (healed, max_delay) = (Instant::now(), Duration::from_secs(options.max_delay));
        let mut linger = async |kind| {
            let mut lingering = Lingering::begin(kind, world, random).await?;
            lingering.check(world, max_delay).await?;
            lingering.end(world).await
        };
        if let Some(kind) = lasting.filter(|kind| kind.overlaps_recovery()) {
            linger(kind).await?;
        }
        let last = wait_for_delivery(world, None, RECOVERY_TIMEOUT).await?.unwrap_or("none");
        recoveries.push(healed.elapsed());
        eprintln!("  caught up in {:.1?}, slowest sink: {last}", healed.elapsed());
        if let Some(kind) = lasting.filter(|kind| !kind.overlaps_recovery()) {
            let began = Instant::now();
            linger(kind).await?;
            wait_for_delivery(world, None, RECOVERY_TIMEOUT).await?;
            eprintln!("  {} was over in {:.1?}", name(&kind), began.elapsed());
        }
        Ok(())
    }

    fn report(&mut self) {
        self.recoveries.sort();
        let Some(longest) = self.recoveries.last() else { return };
        let kinds = self.faults.iter().map(|(name, count)| format!("{count} {name}"));
        println!(
            "{} faults in {} rounds: {}",
            self.faults.values().sum::<usize>(),
            self.recoveries.len(),
            Vec::from_iter(kinds).join(", ")
        );
        match &self.options.kinds.unused(&self.faults)[..] {
            [] => println!("every selected kind of fault took effect"),
            unused => println!("never took effect: {}", unused.join(", ")),
        }
        println!(
            "time from the end of a round's brief faults until everything was delivered: median {:.1?}, longest {longest:.1?}",
            self.recoveries[self.recoveries.len() / 2]
        );
    }
}
