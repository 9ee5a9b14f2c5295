//! Draining backlogs. Each run is checked against what its destination counted.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::debezium::Debezium;
use super::floors;
use super::meter::{Cost, Meter};
use super::rig::{PARTITIONS, Rig, unique};
use crate::process::{Process, output};
use crate::{brokers, postgres};

const RATE: &str = "a second";

pub const PUBLISH_BATCH: &str = "PERFORM courier.publish_batch((
    SELECT jsonb_agg(jsonb_build_object('channel', 'orders:' || c, 'payload', payload)) FROM @rows))";

#[derive(Clone, Copy)]
pub struct Shape {
    /// Comes before the names of its figures.
    pub name: &'static str,
    pub rows: u64,
    pub channels: u64,
    pub bytes: usize,
}

impl Shape {
    pub fn usual(rows: u64) -> Self {
        Self { name: "", rows, channels: 10_000, bytes: 250 }
    }

    /// Runs `statement` for each thousand rows, in a transaction each. In it, `@rows` is a table of
    /// `n`, the channel's number `c` and `payload`.
    pub async fn load(&self, rig: &Rig, statement: &str) -> Result<()> {
        let Self { rows, channels, bytes, .. } = *self;
        // Large payloads get text that does not compress.
        let note = match bytes {
            ..1000 => format!("repeat(md5(n::text), {})", bytes / 40),
            _ => format!(
                "(SELECT string_agg(md5((n + part)::text), '') FROM generate_series(1, {}) part)",
                bytes / 32
            ),
        };
        let table = format!(
            "(SELECT n, n % {channels} AS c, jsonb_build_object('order', n, 'status', 'paid', 'total', n % 997, 'note', {note}) AS payload
              FROM generate_series(begun, least(begun + 999, {rows})) n) AS rows"
        );
        let statement = statement.replace("@rows", &table);
        rig.sql(&format!("DO $$ BEGIN FOR begun IN 1 .. {rows} BY 1000 LOOP {statement}; COMMIT; END LOOP; END $$")).await
    }

    async fn publish(&self, rig: &Rig) -> Result<()> {
        self.load(rig, PUBLISH_BATCH).await
    }

    async fn prepare(&self, rig: &Rig) -> Result<()> {
        rig.reset(8).await?;
        self.publish(rig).await?;
        rig.sql("VACUUM courier.stream").await?;
        rig.sql("CHECKPOINT").await
    }
}

/// Counts lines, as a reader of standard output.
fn line_counter() -> Result<(std::process::Child, Stdio)> {
    let mut counter =
        Command::new("wc").arg("-l").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let input = counter.stdin.take().context("wc has no input")?;
    Ok((counter, input.into()))
}

fn lines(counter: std::process::Child) -> Result<u64> {
    Ok(String::from_utf8(counter.wait_with_output()?.stdout)?.trim().parse()?)
}

/// From starting `count` relays until their checkpoints cover `deliveries`. Only the first is metered.
async fn time_relays(
    rig: &Rig,
    config: &str,
    count: usize,
    deliveries: u64,
    output: Stdio,
    broker: Option<&Process>,
) -> Result<Cost> {
    rig.sql("DELETE FROM courier.sinks").await?;
    let meter = Meter::start(broker)?;
    let mut relays = vec![rig.relay_into(config, output)?];
    relays.extend((1..count).map(|_| rig.relay(config)).collect::<Result<Vec<Process>>>()?);
    rig.until(&format!("SELECT sum(highest) >= {deliveries} FROM courier.cursors")).await?;
    let measured = meter.stop(&relays[0], 0.0)?;
    for relay in &mut relays {
        relay.end(Signal::SIGTERM).await?;
    }
    ensure!(
        rig.number("SELECT sum(delivered) FROM courier.cursors").await? == deliveries as f64,
        "not everything was delivered"
    );
    Ok(measured)
}

pub async fn drain(rig: &Rig, shape: Shape, kinds: &[&str]) -> Result<()> {
    shape.prepare(rig).await?;
    let debezium = match kinds.contains(&"debezium") {
        true => Some(Debezium::warm(rig).await?),
        false => None,
    };
    // The broker's JVM still spends a tenth of the machine on compiling in its fourth drain.
    for kind in (0..6).flat_map(|_| kinds).filter(|kind| kind.starts_with("kafka")) {
        drain_to(rig, kind, shape.rows).await?;
    }
    for kind in (0..rig.runs).flat_map(|_| kinds) {
        let name = format!("{}{kind}", shape.name);
        match (*kind, &debezium) {
            ("debezium", Some(debezium)) => {
                debezium.drain(rig, shape).await?.report(&rig.report, &name, shape.rows)
            }
            ("copy", _) => {
                rig.report.add(name, shape.rows as f64 / copy(rig, shape.rows).await?, RATE)
            }
            _ => drain_to(rig, kind, shape.rows).await?.report(&rig.report, &name, shape.rows),
        }
        if let Some(rate) = floors::broker_alone(rig, kind, shape).await? {
            rig.report.add(format!("{}{kind} alone", shape.name), rate, RATE);
        }
    }
    match debezium {
        Some(debezium) => debezium.stop(rig).await,
        None => Ok(()),
    }
}

async fn copy(rig: &Rig, rows: u64) -> Result<f64> {
    let ((counter, input), start) = (line_counter()?, Instant::now());
    let mut psql = postgres::program("psql")?;
    psql.args([
        "-X",
        &postgres::url(rig.database.port),
        "-c",
        "COPY (TABLE courier.stream) TO STDOUT",
    ])
    .stdout(input)
    .status()?;
    drop(psql);
    ensure!(lines(counter)? == rows, "COPY missed rows");
    Ok(start.elapsed().as_secs_f64())
}

async fn drain_to(rig: &Rig, kind: &str, rows: u64) -> Result<Cost> {
    let (name, (counter, input)) = (unique(), line_counter()?);
    if kind.starts_with("kafka") {
        brokers::create_topic(rig.kafka.port, &name, PARTITIONS).await?;
    }
    let before = floors::received(rig, kind, None).await?;
    let measured =
        time_relays(rig, &rig.sink(kind, &name), 1, rows, input, rig.broker_of(kind)).await?;
    let arrived = lines(counter)? + floors::received(rig, kind, Some(&name)).await? - before;
    // Core NATS counts the relay's round trips too.
    ensure!(
        arrived == rows || (kind == "nats" && arrived > rows),
        "{arrived} of {rows} arrived in {kind}"
    );
    floors::clear(rig, kind, &name).await?;
    Ok(measured)
}

pub async fn grow(rig: &Rig, shape: Shape) -> Result<()> {
    shape.prepare(rig).await?;
    for (relays, sinks) in (0..rig.runs).flat_map(|_| [(1, 1), (2, 1), (4, 1), (1, 3)]) {
        let config = String::from_iter((0..sinks).map(|_| rig.sink("redis-pubsub", &unique())));
        let Cost { elapsed: seconds, .. } =
            time_relays(rig, &config, relays, sinks * shape.rows, Stdio::null(), None).await?;
        rig.report.add(
            format!("{relays} relay(s), {sinks} sink(s)"),
            (sinks * shape.rows) as f64 / seconds,
            "deliveries a second",
        );
    }
    Ok(())
}

/// The relay and its walsender are frozen while the rows are published. It never looks at the table, or it would find
/// that it is behind and go back to polling, which is faster.
pub async fn from_wal(rig: &Rig, shape: Shape) -> Result<()> {
    let config = format!(
        "source.poll_interval = '1h'\nsource.notify = false\nrelay.lease = '10m'\n{}",
        rig.sink("stdout", "out")
    );
    for _ in 0..rig.runs {
        rig.reset(8).await?;
        let relay = rig.leading("logical", &config).await?;
        rig.sql("SELECT pg_create_logical_replication_slot('floor', 'pgoutput')").await?;
        let walsender =
            Pid::from_raw(rig.number("SELECT pid FROM pg_stat_replication").await? as i32);
        relay.signal(Signal::SIGSTOP)?;
        kill(walsender, Signal::SIGSTOP)?;
        let published = shape.publish(rig).await;
        kill(walsender, Signal::SIGCONT)?;
        published?;
        let end: String =
            rig.client.query_one("SELECT pg_current_wal_flush_lsn()::text", &[]).await?.get(0);
        let start = Instant::now();
        relay.signal(Signal::SIGCONT)?;
        rig.until(&format!("SELECT sum(delivered) = {} FROM courier.cursors", shape.rows)).await?;
        let rate = shape.rows as f64 / start.elapsed().as_secs_f64();
        let on_wal =
            rig.number("SELECT count(*) FROM courier.cursors WHERE feed = 'logical'").await?;
        let name = if on_wal == 8.0 { "WAL feed" } else { "WAL feed that fell back to polling" };
        rig.report.add(name, rate, RATE);
        drop(relay);
        let mut receive = postgres::program("pg_recvlogical")?;
        let options = "--start -S floor -F 0 -f /dev/null -o proto_version=1 -o binary=true -o publication_names=pgcourier_courier";
        receive.args(options.split(' ')).args([
            "-d",
            &postgres::url(rig.database.port),
            "-E",
            &end,
        ]);
        let start = Instant::now();
        output(receive).await?;
        rig.report.add("pg_recvlogical", shape.rows as f64 / start.elapsed().as_secs_f64(), RATE);
        rig.until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 'floor'").await?;
        rig.sql("SELECT pg_drop_replication_slot('floor')").await?;
    }
    Ok(())
}

/// The rows are put straight into the table, which is quicker than publishing ten million.
pub async fn scale(rig: &Rig, rows: u64) -> Result<()> {
    for (times, shards) in [(1, 8), (10, 64)] {
        let shape = Shape { channels: times * rows / 10, ..Shape::usual(times * rows) };
        rig.reset(shards).await?;
        let insert = format!(
            "INSERT INTO courier.stream (shard, seq, id, channel, channel_offset, epoch, payload, created_at, size, async_commit)
             SELECT c % {shards}, (n - 1) / {shards} + 1, gen_random_uuid(), 'orders:' || c, (n - 1) / {} + 1, '5c1e9a02', payload, now(), 270, false FROM @rows",
            shape.channels
        );
        shape.load(rig, &insert).await?;
        rig.sql("SELECT setval(courier.sequence_of(shard), max(seq)) FROM courier.stream GROUP BY shard").await?;
        let config = String::from_iter((0..times).map(|_| rig.sink("stdout", &unique())));
        let Cost { elapsed: seconds, memory, .. } =
            time_relays(rig, &config, 1, times * shape.rows, Stdio::null(), None).await?;
        let name = format!(
            "{} rows, {} channels, {shards} shards, {times} sink(s)",
            shape.rows, shape.channels
        );
        rig.report.add(&name, (times * shape.rows) as f64 / seconds, "deliveries a second");
        rig.report.add(format!("{name}: memory"), memory, "MB");
    }
    Ok(())
}
