//! What an idle relay costs, how quickly one starts, and how quickly a failed one is replaced.

use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::testbed::Testbed;
use crate::process::sleep;

const IDLE_SECONDS: f64 = 10.0;

pub async fn run(testbed: &Testbed) -> Result<()> {
    let three =
        String::from_iter(["stdout", "redis-pubsub", "nats"].map(|kind| testbed.sink(kind, kind)));
    testbed.reset(64).await?;
    for mode in ["polling", "logical"] {
        let mut relay = testbed.start_leader(mode, &three).await?;
        // A backend that falls idle reports its counts up to ten seconds later.
        sleep(12_000).await;
        // Each of the relay's statements is a transaction.
        let sample = async || {
            anyhow::Ok((
                relay.cpu_seconds()?,
                testbed
                    .number("SELECT xact_commit FROM pg_stat_database WHERE datname = 'postgres'")
                    .await?,
            ))
        };
        for _ in 0..testbed.runs {
            let before = sample().await?;
            sleep(1000 * IDLE_SECONDS as u64).await;
            let after = sample().await?;
            testbed.report.add(
                format!("idle, {mode}, 64 shards, 3 sinks"),
                100.0 * (after.0 - before.0) / IDLE_SECONDS,
                "% of a core",
            );
            testbed.report.add(
                format!("idle, {mode}: statements"),
                (after.1 - before.1) / IDLE_SECONDS,
                "a second",
            );
        }
        relay.end(Signal::SIGTERM).await?;
    }
    for _ in 0..testbed.runs {
        testbed.reset(8).await?;
        shared_reads(testbed, &three).await?;
        let config = format!("{}start = 'latest'", testbed.sink("stdout", "out"));
        for (signal, name) in [
            (Signal::SIGKILL, "a killed leader is replaced"),
            (Signal::SIGSTOP, "a frozen leader is replaced"),
        ] {
            let start = Instant::now();
            let first = testbed.start_leader("polling", &config).await?;
            testbed.report.add("start until leading", start.elapsed().as_secs_f64(), "s");
            let second = testbed.relay(&config)?;
            let led_by_second = |count| {
                format!(
                    "SELECT count(*) = {count} FROM courier.cursors WHERE leader LIKE '%:{}'",
                    second.id()
                )
            };
            testbed.until(&led_by_second(4)).await?;
            let start = Instant::now();
            first.signal(signal)?;
            testbed.until(&led_by_second(8)).await?;
            testbed.report.add(name, start.elapsed().as_secs_f64(), "s");
        }
    }
    timers(testbed).await
}

async fn timers(testbed: &Testbed) -> Result<()> {
    let _relay = testbed.start_leader("polling", &testbed.sink("stdout", "out")).await?;
    let schedule = "
        SELECT courier.schedule('timer:' || n, to_jsonb(due), due)
        FROM generate_series(1, 1000) AS n, LATERAL (SELECT now() + interval '1s' + n * interval '2ms') AS d (due)";
    let lateness = "
        SELECT max(extract(epoch FROM created_at - (payload #>> '{}')::timestamptz))
        FROM courier.stream WHERE channel LIKE 'timer:%'";
    testbed.sql(schedule).await?;
    testbed.until("NOT EXISTS (TABLE courier.scheduled)").await?;
    testbed.report.add("the latest of 1,000 timers", testbed.number(lateness).await?, "s");
    Ok(())
}

/// Measures how many rows are read for each message when three sinks are caught up. If they share
/// one read the result is 1, plus a little for the relay's check of each shard's newest row.
async fn shared_reads(testbed: &Testbed, three: &str) -> Result<()> {
    const FETCHED: &str = "SELECT coalesce(sum(idx_tup_fetch), 0) FROM pg_stat_user_tables WHERE relname LIKE 'stream\\_2%'";
    let mut relay = testbed.start_leader("polling", three).await?;
    let publish = "SELECT courier.publish('orders:' || (random() * 9999)::integer, '1', sequenced => false) FROM generate_series(1, 50)";
    for _ in 0..200 {
        testbed.sql(publish).await?;
        sleep(10).await;
    }
    testbed.until("SELECT sum(delivered) = 30000 FROM courier.cursors").await?;
    relay.end(Signal::SIGTERM).await?;
    sleep(300).await;
    testbed.report.add(
        "3 sinks that are caught up",
        testbed.number(FETCHED).await? / 10_000.0,
        "rows read for each message",
    );
    Ok(())
}
