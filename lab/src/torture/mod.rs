//! The fault campaign.
//!
//! Writers publish all the time, and keep a ledger. Each *round* sets off some dozens of seeded faults
//! that overlap, and heals them. One more may linger, while everything that it does not concern has
//! to arrive; then all that has committed must reach every sink in time. At the end the checker
//! holds what the brokers have against the ledger.

mod checker;
mod consumers;
mod faults;
mod ledger;
mod soak;
mod world;
mod writers;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use consumers::SINKS;
use faults::{Lingering, Plan};
use futures_util::future::try_join_all;
use ledger::Book;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use world::World;

use crate::process::{scratch, sleep};

/// After its faults are healed, a round's commits must have arrived within this.
const IN_TIME: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
pub struct Options {
    /// Chooses the faults and the writes; timing still varies
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long to begin new rounds for
    #[arg(long, default_value_t = 1.0)]
    minutes: f64,
    /// About how many publications a second the writers make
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
struct Tally {
    faults: BTreeMap<&'static str, usize>,
    recoveries: Vec<Duration>,
}

pub async fn run(options: Options) -> Result<()> {
    let (mut directory, book) = (scratch()?, Arc::new(Book::default()));
    let world = World::start(directory.path(), &options.relay, book.clone()).await?;
    let _consumers = consumers::start(&world, &book).await?;
    let (stop, mut writers, mut tally) =
        (CancellationToken::new(), JoinSet::new(), Tally::default());
    for number in 0..writers::WRITERS {
        let random = fastrand::Rng::with_seed(options.seed << 8 | number);
        writers.spawn(writers::write(
            world.writers.port,
            book.clone(),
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
            round(&world, &mut random, &mut tally).await?;
        }
        stop.cancel();
        writers.join_all().await;
        world.end_transactions().await?;
        settle(&world, None).await?;
        // Repeats and inventions that are on their way.
        sleep(2000).await;
        anyhow::Ok(())
    }
    .await;
    book.consult_witness(world.database()).await?;
    let violations = checker::check(&book.open(), outcome.is_ok());
    report(&book, &mut tally);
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

async fn round(world: &World, random: &mut fastrand::Rng, tally: &mut Tally) -> Result<()> {
    let number = world.book.next_round();
    let plans: Vec<_> = (0..random.usize(10..50)).map(|_| Plan::draw(random)).collect();
    let mut struck: Vec<_> = try_join_all(plans.iter().map(|plan| plan.strike(world)))
        .await?
        .into_iter()
        .flatten()
        .collect();
    let (healed, mut last) = (Instant::now(), None);
    if let Some(lingering) = Lingering::begin(world, random).await? {
        struck.push(lingering.name());
        last = settle(world, Some(&lingering)).await?;
        lingering.end(world).await?;
    }
    let last = settle(world, None).await?.or(last).unwrap_or("any");
    eprintln!(
        "round {number}: delivered in {:.1?}, last to {last}, after {}",
        healed.elapsed(),
        struck.join(", ")
    );
    struck.into_iter().for_each(|name| *tally.faults.entry(name).or_default() += 1);
    tally.recoveries.push(healed.elapsed());
    Ok(())
}

/// Waits until all that has committed by now is in every sink, but for what a lingering fault concerns.
/// Returns the sink that it last had to wait for.
async fn settle(world: &World, lingering: Option<&Lingering>) -> Result<Option<&'static str>> {
    let (start, mut tended, mut last) = (Instant::now(), None::<Instant>, None);
    world.book.consult_witness(world.database()).await?;
    loop {
        world.require_relays().await?;
        if tended.is_none_or(|at| at.elapsed() > Duration::from_millis(700)) {
            world.tend_letters(lingering.is_some_and(Lingering::holds_poison)).await?;
            tended = Some(Instant::now());
        }
        let spared =
            |sink, channel: &str| lingering.is_some_and(|fault| fault.concerns(sink, channel));
        let Some((sink, channel, number)) = world.book.open().first_overdue(spared) else {
            return Ok(last);
        };
        last = Some(SINKS[sink].name);
        if start.elapsed() > IN_TIME {
            let beside =
                lingering.map(|fault| format!(", beside {}", fault.name())).unwrap_or_default();
            let status = world.command("status").await.unwrap_or_default();
            eprintln!("{status}");
            bail!(
                "{}, channel {channel}: publication {number} is lost, or {IN_TIME:?} late{beside}",
                SINKS[sink].name
            );
        }
        sleep(50).await;
    }
}

fn report(book: &Book, tally: &mut Tally) {
    println!("{}", book.open().summary());
    let kinds: Vec<_> =
        tally.faults.iter().map(|(name, count)| format!("{count} {name}")).collect();
    println!(
        "{} faults in {} rounds: {}",
        tally.faults.values().sum::<usize>(),
        tally.recoveries.len(),
        kinds.join(", ")
    );
    tally.recoveries.sort();
    if let Some(longest) = tally.recoveries.last() {
        println!(
            "all was delivered {:.1?} after a round's faults, and {longest:.1?} at most",
            tally.recoveries[tally.recoveries.len() / 2]
        );
    }
}
