//! Debezium's PostgreSQL connector with the outbox router, in a standalone Kafka Connect.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::counts::stored;
use super::meter::{Cost, Meter};
use super::shape::Shape;
use super::testbed::{PARTITIONS, Testbed, unique};
use crate::process::{Process, sleep};
use crate::{brokers, peers};

/// With its default settings, Debezium waits up to 500 ms between polls and sends small batches.
pub const TUNING: &str = "max.batch.size=8192
    max.queue.size=32768
    max.queue.size.in.bytes=67108864
    poll.interval.ms=5
    producer.override.batch.size=524288
    producer.override.linger.ms=1
    producer.override.enable.idempotence=true";

pub const OUTBOX: &str = "(id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype text NOT NULL DEFAULT 'orders',
                           aggregateid text NOT NULL, type text NOT NULL DEFAULT 'OrderPaid', payload jsonb)";

/// The process is kept stopped between its runs, so that it takes no CPU time from the others.
pub struct Debezium {
    pub process: Process,
    pub topic: String,
}

impl Debezium {
    /// Starts Debezium, and sends it enough rows for its JVM to finish JIT compilation.
    pub async fn start_warmed_up(testbed: &Testbed) -> Result<Self> {
        let topic = unique();
        testbed.sql(&format!("CREATE TABLE outbox {OUTBOX}; CREATE PUBLICATION debezium FOR TABLE outbox WITH (publish = 'insert')")).await?;
        brokers::create_topic(testbed.kafka.port, &topic, PARTITIONS).await?;
        let connector = format!(
            "name=outbox\ntopic.prefix=bench\ntable.include.list=public.outbox
             database.port={}\ndatabase.user=app\ndatabase.dbname=postgres
             transforms.outbox.route.topic.replacement={topic}\n{TUNING}",
            testbed.database.port
        );
        let mut java = peers::debezium(
            testbed.directory.path(),
            testbed.kafka.port,
            &["-XX:+UseParallelGC"],
            &[connector],
        )?;
        let debezium = Self {
            process: Process::spawn(&mut java, &testbed.directory.path().join("debezium.log"))?,
            topic,
        };
        testbed.until("SELECT active FROM pg_replication_slots WHERE slot_name = 'debezium' AND confirmed_flush_lsn IS NOT NULL").await?;
        sleep(2000).await;
        for _ in 0..2 {
            debezium.drain(testbed, Shape::usual(400_000)).await?;
        }
        Ok(debezium)
    }

    /// Loads a backlog while Debezium is stopped, then resumes it and measures the drain.
    pub async fn drain(&self, testbed: &Testbed, shape: Shape) -> Result<Cost> {
        let watcher = brokers::consumer(testbed.kafka.port, &self.topic, 0)?;
        let goal = stored(&watcher, &self.topic)? + shape.rows;
        self.process.signal(Signal::SIGSTOP)?;
        testbed.sql("TRUNCATE outbox").await?;
        shape
            .load(testbed, "INSERT INTO outbox (aggregateid, payload) SELECT c, payload FROM @rows")
            .await?;
        testbed.sql("CHECKPOINT").await?;
        let (start, earlier) = (Instant::now(), self.process.cpu_seconds()?);
        let meter = Meter::start(Some(&testbed.kafka.process))?;
        self.process.signal(Signal::SIGCONT)?;
        while stored(&watcher, &self.topic)? < goal {
            ensure!(start.elapsed().as_secs() < 600, "Debezium does not deliver");
            self.process.memory("VmRSS").context("Debezium has ended")?;
            sleep(100).await;
        }
        let cost = meter.stop(&self.process, earlier)?;
        self.process.signal(Signal::SIGSTOP)?;
        Ok(cost)
    }

    pub async fn stop(self, testbed: &Testbed) -> Result<()> {
        drop(self);
        testbed
            .until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 'debezium'")
            .await?;
        testbed.sql("SELECT pg_drop_replication_slot('debezium'); DROP PUBLICATION debezium; DROP TABLE outbox").await
    }
}
