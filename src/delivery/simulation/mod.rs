//! A deterministic simulation of delivery.
//!
//! The real leader and pipeline run against a model [`database`] and a scripted [`broker`], on one
//! thread and on tokio's paused clock. A seed chooses the sink's kind and settings, what the
//! application publishes, and every delay and fault, so a seed always replays exactly.
//!
//! A run has three phases:
//!
//! 1. The [`script`] publishes, and sets off faults and operators' commands.
//! 2. The faults stop, but rejected messages stay rejected and open transactions stay open.
//!    Everything that they do not hold up must be delivered.
//! 3. Those causes are removed too, and the rest must be delivered.
//!
//! Then the [`checker`] compares what the broker has with what was committed.
//!
//! `PGCOURIER_TEST_SEEDS=17..18` runs other seeds than the usual ones.

mod broker;
mod checker;
mod database;
mod relays;
mod script;
mod sinks;
mod store;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use relays::Relays;
use world::{Event, World};

const SEEDS: Range<u64> = 0..3000;

/// Returns everything that happened, and whether the promises were kept.
fn simulate(seed: u64) -> (Vec<Event>, Result<()>) {
    // The backoff's jitter comes from this thread's generator.
    fastrand::seed(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let world = World::new(seed);
        let mut relays = Relays::start(&world);
        let result = async {
            script::run(&world, &mut relays).await;
            world.state().has_faults = false;
            checker::expect_progress_beside_failures(&world).await?;
            script::remove_failures(&world);
            checker::expect_everything_delivered(&world).await?;
            checker::check_broker(&world)
        };
        let result = result.await.map_err(|error| error.context(format!("{:?}", world.setup)));
        (std::mem::take(&mut world.state().trace), result)
    })
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("PGCOURIER_TEST_SEEDS") else { return SEEDS };
    let (first, past) = text.split_once("..").expect("write the seeds as FIRST..PAST");
    first.parse().unwrap()..past.parse().unwrap()
}

/// Runs every seed whose remainder is `part`. Returns those that failed, and how often each kind of
/// event happened.
fn simulate_part(part: u64, parts: u64) -> (Vec<u64>, BTreeMap<&'static str, usize>) {
    let (mut failed, mut counts) = (Vec::new(), BTreeMap::new());
    for seed in seeds().filter(|seed| seed % parts == part) {
        let (trace, result) = simulate(seed);
        trace.iter().for_each(|event| *counts.entry(event.what).or_default() += 1);
        if let Err(error) = result {
            if seeds().count() == 1 {
                trace.iter().for_each(|event| println!("{event}"));
            }
            println!("seed {seed}: {error:#}");
            failed.push(seed);
        }
    }
    (failed, counts)
}

#[test]
fn every_promise_is_kept_under_seeded_faults() {
    let parts = std::thread::available_parallelism().unwrap().get() as u64;
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..parts).map(|part| scope.spawn(move || simulate_part(part, parts))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let failed = Vec::from_iter(results.iter().flat_map(|(failed, _)| failed));
    assert!(
        failed.is_empty(),
        "{} seeds failed; to see what happened in one, set PGCOURIER_TEST_SEEDS={}..{}",
        failed.len(),
        failed[0],
        failed[0] + 1
    );
    // A fault that is never set off would make this test pass for the wrong reason.
    for what in world::FAULTS.iter().filter(|_| seeds() == SEEDS) {
        let count: usize = results.iter().filter_map(|(_, counts)| counts.get(what)).sum();
        assert!(count >= 50, "{what:?} happened only {count} times");
    }
}

/// Faults that are too rare for the usual seeds. A change to the script or to the models makes these seeds
/// ordinary ones.
#[test]
fn rare_coincidences() {
    let seeds = [
        (62_116, "a term is superseded while it begins"),
        (68_732, "the lease runs out while a large message is pending"),
        (169_000, "the last success before an outage is acknowledged late"),
        (223_427, "a parked message is still refused, and another refusal ends each term"),
    ];
    for (seed, what) in seeds {
        simulate(seed).1.expect(what);
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..50 {
        let (first, second) = (simulate(seed).0, simulate(seed).0);
        assert!(first == second, "seed {seed} ran differently the second time");
        assert!(first != simulate(seed + 1).0);
    }
}
