//! What a relay costs while little happens, and how soon it starts and is replaced.

use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::rig::Rig;
use crate::process::sleep;

const IDLE_SECONDS: f64 = 8.0;

pub async fn run(rig: &Rig) -> Result<()> {
    let three =
        String::from_iter(["stdout", "redis-pubsub", "nats"].map(|kind| rig.sink(kind, kind)));
    rig.reset(64).await?;
    for mode in (0..rig.runs).flat_map(|_| ["polling", "logical"]) {
        let mut relay = rig.leading(mode, &three).await?;
        sleep(2000).await;
        // Each of the relay's statements is a transaction.
        let sample = async || {
            anyhow::Ok((
                relay.busy()?,
                rig.number("SELECT xact_commit FROM pg_stat_database WHERE datname = 'postgres'")
                    .await?,
            ))
        };
        let before = sample().await?;
        sleep(1000 * IDLE_SECONDS as u64).await;
        let after = sample().await?;
        rig.report.add(
            format!("idle, {mode}, 64 shards, 3 sinks"),
            100.0 * (after.0 - before.0) / IDLE_SECONDS,
            "% of a core",
        );
        rig.report.add(
            format!("idle, {mode}: statements"),
            (after.1 - before.1) / IDLE_SECONDS,
            "a second",
        );
        relay.end(Signal::SIGTERM).await?;
    }
    for _ in 0..rig.runs {
        rig.reset(8).await?;
        shared_reads(rig, &three).await?;
        let config = format!("{}start = 'latest'", rig.sink("stdout", "out"));
        for (signal, name) in [
            (Signal::SIGKILL, "a killed leader is replaced"),
            (Signal::SIGSTOP, "a frozen leader is replaced"),
        ] {
            let start = Instant::now();
            let first = rig.leading("polling", &config).await?;
            rig.report.add("start until leading", start.elapsed().as_secs_f64(), "s");
            let second = rig.relay(&config)?;
            let led_by_second = |count| {
                format!(
                    "SELECT count(*) = {count} FROM courier.cursors WHERE leader LIKE '%:{}'",
                    second.id()
                )
            };
            rig.until(&led_by_second(4)).await?;
            let start = Instant::now();
            first.signal(signal)?;
            rig.until(&led_by_second(8)).await?;
            rig.report.add(name, start.elapsed().as_secs_f64(), "s");
        }
    }
    Ok(())
}

/// With one shared read this is 1, plus the watcher's look at each shard's newest row.
async fn shared_reads(rig: &Rig, three: &str) -> Result<()> {
    const FETCHED: &str = "SELECT coalesce(sum(idx_tup_fetch), 0) FROM pg_stat_user_tables WHERE relname LIKE 'stream\\_2%'";
    let mut relay = rig.leading("polling", three).await?;
    let publish = "SELECT courier.publish('orders:' || (random() * 9999)::integer, '1', sequenced => false) FROM generate_series(1, 50)";
    for _ in 0..200 {
        rig.sql(publish).await?;
        sleep(10).await;
    }
    rig.until("SELECT sum(delivered) = 30000 FROM courier.cursors").await?;
    relay.end(Signal::SIGTERM).await?;
    sleep(300).await;
    rig.report.add(
        "3 sinks that are caught up",
        rig.number(FETCHED).await? / 10_000.0,
        "rows read for each publication",
    );
    Ok(())
}
