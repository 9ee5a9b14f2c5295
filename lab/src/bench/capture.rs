//! Captured tables, beside Debezium: changes and an outbox from the WAL, backfills, the delay from commit to
//! Kafka, and what a trigger costs the application.

use std::time::Instant;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use rdkafka::consumer::StreamConsumer;

use super::connect::{Connect, JSON_EVENTS};
use super::debezium::OUTBOX;
use super::latency::{self, LOADS, WARM_UP};
use super::meter::Meter;
use super::shape::Shape;
use super::testbed::{PARTITIONS, Testbed, unique};
use super::{counts, publishing};
use crate::process::{Process, output, sleep};
use crate::{brokers, peers};

const ORDERS: &str = "(
    id bigserial PRIMARY KEY, customer integer NOT NULL, reference uuid NOT NULL DEFAULT gen_random_uuid(),
    status text NOT NULL DEFAULT 'placed', total numeric(12, 2) NOT NULL, paid boolean NOT NULL DEFAULT false,
    weight float8 DEFAULT 1.25, note text, details jsonb DEFAULT '{\"gift\": false, \"items\": 3}',
    created_at timestamptz NOT NULL DEFAULT now())";
const INSERT_ORDERS: &str = "INSERT INTO orders (customer, total, note) SELECT c, n % 99991 / 100.0, md5(n::text) FROM @rows";
const UPDATE_ORDERS: &str =
    "UPDATE orders SET status = 'paid', paid = true WHERE id BETWEEN begun AND begun + 999";
/// How many rows warm up Debezium's and Kafka's JVMs for each kind of work.
const WARM_UP_ROWS: [u64; 2] = [400_000, 400_000];
/// The values of `--store`.
const STORES: [&str; 2] = ["jsonb", "text"];

struct Bench<'a> {
    testbed: &'a Testbed,
    debezium: Option<Connect<'a>>,
    /// The prefix of the names in the report.
    prefix: &'a str,
}

/// A new topic, and a consumer that counts its records.
struct Topic {
    name: String,
    watcher: StreamConsumer,
}

impl Topic {
    async fn create(testbed: &Testbed, name: String) -> Result<Self> {
        brokers::create_topic(testbed.kafka.port, &name, PARTITIONS).await?;
        Ok(Self { watcher: brokers::consumer(testbed.kafka.port, &name, 0)?, name })
    }

    /// Waits until it has at least `count` records, and returns how many it has.
    async fn reaches(&self, count: u64) -> Result<u64> {
        let start = Instant::now();
        loop {
            let stored = counts::stored(&self.watcher, &self.name)?;
            if stored >= count {
                return Ok(stored);
            }
            ensure!(start.elapsed().as_secs() < 900, "only {stored} of {count} records arrived");
            sleep(50).await;
        }
    }

    async fn delete(self, testbed: &Testbed, expected: u64) -> Result<()> {
        ensure!(self.reaches(expected).await? == expected, "records arrived twice");
        counts::clear(testbed, "kafka", &self.name).await
    }
}

pub async fn run(
    testbed: &Testbed,
    prefix: &str,
    rows: u64,
    runs: usize,
    only: &[&str],
) -> Result<()> {
    let wants = |name| only.is_empty() || only.contains(&name);
    let debezium = if wants("debezium") { Some(Connect::start(testbed).await?) } else { None };
    let bench = Bench { testbed, debezium, prefix };
    let rounds = |count| {
        WARM_UP_ROWS.map(|rows| (rows, false)).into_iter().chain((0..count).map(|_| (rows, true)))
    };
    for work in ["changes", "format", "outbox"].into_iter().filter(|work| wants(work)) {
        for ((rows, is_timed), store) in rounds(STORES.len() * runs).zip(STORES.into_iter().cycle())
        {
            bench.drain_wal(work, store, rows, is_timed).await?;
        }
    }
    for (rows, is_timed) in rounds(runs).filter(|_| wants("backfill")) {
        bench.backfill(rows, is_timed).await?;
    }
    if wants("delay") {
        bench.delay().await?;
    }
    if wants("insert") {
        bench.trigger_cost().await?;
    }
    bench.reset().await?;
    testbed.sql("DROP TABLE orders, outbox").await
}

impl Bench<'_> {
    /// Leaves an empty stream, no capture, and empty tables.
    async fn reset(&self) -> Result<()> {
        for table in ["orders", "outbox"] {
            // It fails if the table is not captured.
            let _ = output(self.testbed.command(&format!("capture remove {table}"))).await;
        }
        self.testbed.reset(8).await?;
        let create = format!(
            "DROP TABLE IF EXISTS orders, outbox; CREATE TABLE orders {ORDERS}; CREATE TABLE outbox {OUTBOX}"
        );
        self.testbed.sql(&create).await
    }

    async fn capture(&self, options: &str) -> Result<()> {
        output(self.testbed.command(&format!("capture add {options}"))).await.map(drop)
    }

    fn report(
        &self,
        name: &str,
        meter: Meter<'_>,
        process: &Process,
        earlier: f64,
        rows: Option<u64>,
    ) -> Result<()> {
        let cost = meter.stop(process, earlier)?;
        rows.inspect(|rows| {
            cost.report(&self.testbed.report, &format!("{}{name}", self.prefix), *rows)
        });
        Ok(())
    }

    /// Both products drain the same backlog of WAL. Our time includes starting the relay. The work `format` is
    /// `changes` with our sink in Debezium's format.
    async fn drain_wal(&self, work: &str, store: &str, rows: u64, is_timed: bool) -> Result<()> {
        let (testbed, name, timed) = (self.testbed, unique(), is_timed.then_some(rows));
        let (table, options, properties) = match work {
            "outbox" => {
                let route =
                    format!("transforms.outbox.route.topic.replacement={name}.public.outbox");
                ("outbox", " --outbox", format!("{}\n{route}", peers::OUTBOX_ROUTER))
            }
            _ => ("orders", "", JSON_EVENTS.into()),
        };
        self.reset().await?;
        self.capture(&format!("{table} --via logical --store {store}{options}")).await?;
        let ours = Topic::create(testbed, unique()).await?;
        let theirs = Topic::create(testbed, format!("{name}.public.{table}")).await?;
        if let Some(debezium) = &self.debezium {
            debezium.add(&name, table, &properties).await?;
            debezium.pause_when_idle().await?;
        }
        if work == "outbox" {
            Shape::usual(rows)
                .load(
                    testbed,
                    "INSERT INTO outbox (aggregateid, payload) SELECT c, payload FROM @rows",
                )
                .await?;
        } else {
            Shape::usual(rows / 2)
                .load(testbed, &format!("{INSERT_ORDERS}; COMMIT; {UPDATE_ORDERS}"))
                .await?;
        }
        testbed.sql("CHECKPOINT").await?;
        if let Some(debezium) = &self.debezium {
            let (earlier, meter) =
                (debezium.process.cpu_seconds()?, Meter::start(Some(&testbed.kafka.process))?);
            debezium.signal(Signal::SIGCONT).await?;
            theirs.reaches(rows).await?;
            self.report(&format!("{work}, Debezium"), meter, &debezium.process, earlier, timed)?;
            debezium.remove(&name).await?;
        }
        let meter = Meter::start(Some(&testbed.kafka.process))?;
        let format = if work == "format" { "format = 'debezium'" } else { "" };
        let mut relay = testbed.relay(&(testbed.sink("kafka", &ours.name) + format))?;
        ours.reaches(rows).await?;
        self.report(&format!("{work} as {store}"), meter, &relay, 0.0, timed)?;
        relay.end(Signal::SIGTERM).await?;
        theirs.delete(testbed, if self.debezium.is_some() { rows } else { 0 }).await?;
        ours.delete(testbed, rows).await
    }

    /// Our time is from starting the command. Debezium's is from its first record, which leaves out the
    /// start of its connector.
    async fn backfill(&self, rows: u64, is_timed: bool) -> Result<()> {
        let testbed = self.testbed;
        self.reset().await?;
        Shape::usual(rows).load(testbed, INSERT_ORDERS).await?;
        testbed.sql("VACUUM ANALYZE orders").await?;
        if let Some(debezium) = &self.debezium {
            let name = unique();
            let topic = Topic::create(testbed, format!("{name}.public.orders")).await?;
            debezium.add(&name, "orders", &format!("{JSON_EVENTS}\nsnapshot.mode=initial")).await?;
            let first = topic.reaches(1).await?;
            let (earlier, meter) =
                (debezium.process.cpu_seconds()?, Meter::start(Some(&testbed.kafka.process))?);
            topic.reaches(rows).await?;
            self.report(
                "backfill, Debezium",
                meter,
                &debezium.process,
                earlier,
                is_timed.then_some(rows - first),
            )?;
            debezium.remove(&name).await?;
            topic.delete(testbed, rows).await?;
        }
        for (via, store) in
            ["logical", "trigger"].into_iter().flat_map(|via| STORES.map(|store| (via, store)))
        {
            testbed.reset(8).await?;
            self.capture(&format!("orders --via {via} --store {store}")).await?;
            let topic = Topic::create(testbed, unique()).await?;
            let mut relay =
                testbed.start_leader("polling", &testbed.sink("kafka", &topic.name)).await?;
            let (earlier, meter) =
                (relay.cpu_seconds()?, Meter::start(Some(&testbed.kafka.process))?);
            let log = testbed.directory.path().join("backfill.log");
            let mut command =
                Process::spawn(&mut testbed.command("capture add orders --backfill"), &log)?;
            let mut memory = 0.0;
            while command.is_running() {
                memory = command.memory("VmHWM").unwrap_or(memory);
                sleep(20).await;
            }
            ensure!(command.exit_code()? == Some(0), "{}", std::fs::read_to_string(log)?);
            topic.reaches(rows).await?;
            let name = format!("backfill via {via} as {store}");
            self.report(&name, meter, &relay, earlier, is_timed.then_some(rows))?;
            if is_timed {
                testbed.report.add(
                    format!("{}{name}: the command's memory", self.prefix),
                    memory,
                    "MB",
                );
            }
            relay.end(Signal::SIGTERM).await?;
            output(testbed.command("capture remove orders")).await?;
            topic.delete(testbed, rows).await?;
        }
        Ok(())
    }

    async fn delay(&self) -> Result<()> {
        let testbed = self.testbed;
        let insert =
            "INSERT INTO orders (customer, total, note) VALUES ($n, 9.99, '#' || $n || '#')";
        for loads in [&WARM_UP[..]].into_iter().chain((0..testbed.runs).map(|_| &LOADS[..])) {
            let measure = async |route: &str, topic: &Topic| {
                let consumer = brokers::consumer(testbed.kafka.port, &topic.name, PARTITIONS)?;
                latency::measure(
                    testbed,
                    route,
                    insert,
                    loads,
                    &mut latency::numbers_from(&consumer),
                )
                .await
            };
            for via in ["logical", "trigger"] {
                self.reset().await?;
                self.capture(&format!("orders --via {via}")).await?;
                let topic = Topic::create(testbed, unique()).await?;
                let mut relay =
                    testbed.start_leader("polling", &testbed.sink("kafka", &topic.name)).await?;
                measure(&format!("a change via {via} to Kafka"), &topic).await?;
                relay.end(Signal::SIGTERM).await?;
            }
            if let Some(debezium) = &self.debezium {
                let name = unique();
                self.reset().await?;
                let topic = Topic::create(testbed, format!("{name}.public.orders")).await?;
                debezium.add(&name, "orders", JSON_EVENTS).await?;
                debezium.pause_when_idle().await?;
                debezium.signal(Signal::SIGCONT).await?;
                measure("a change via Debezium to Kafka", &topic).await?;
                debezium.remove(&name).await?;
            }
        }
        Ok(())
    }

    /// A relay is delivering the captured rows meanwhile.
    async fn trigger_cost(&self) -> Result<()> {
        let testbed = self.testbed;
        self.reset().await?;
        testbed.sql(&format!("CREATE TABLE uncaptured_orders {ORDERS}")).await?;
        self.capture("orders").await?;
        let _relay = testbed.start_leader("polling", &testbed.sink("stdout", "out")).await?;
        for run in 0..=testbed.runs {
            for (name, table) in
                [("not captured", "uncaptured_orders"), ("captured by trigger", "orders")]
            {
                let insert = format!(
                    "INSERT INTO {table} (customer, total, note) VALUES (:c, :c / 100.0, repeat('x', 32))"
                );
                let (rate, _) =
                    publishing::pgbench(testbed, &insert, if run == 0 { 3 } else { 8 }).await?;
                testbed.until("SELECT sum(delivered) >= (SELECT last_value FROM orders_id_seq) - 1 FROM courier.cursors").await?;
                if run > 0 {
                    testbed.report.add(format!("INSERT, {name}"), rate, "transactions a second");
                }
            }
        }
        testbed.sql("DROP TABLE uncaptured_orders").await
    }
}
