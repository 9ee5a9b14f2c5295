//! The two promises, end to end: what the release stored opens in the current version, and the
//! release keeps working on the current schema.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::release;
use crate::support::{Broker, Db, Kind, Mode, Process, eventually, in_both_modes};

in_both_modes!(
    the_current_binary_delivers_all_that_the_release_left_once,
    both_binaries_share_sinks_and_the_release_takes_over_again,
);

/// A database that the release installed, and three sinks. Redis and Kafka keep a copy of their
/// cursors, and reject a message of 2 MB. The cursors of `out` are only in the database.
struct Installation {
    db: Db,
    brokers: [Broker; 3],
    config: String,
    /// How many times [`release::writes`] has run.
    writes: Cell<u32>,
}

impl Installation {
    async fn new(mode: Mode) -> Self {
        let db = release::install_with_captures("database.shards = 2").await;
        let brokers = [
            Broker::new(Kind::RedisStreams, &db).await,
            Broker::new(Kind::KafkaOnce, &db).await,
            Broker::new(Kind::Stdout, &db).await,
        ];
        let config = mode.to_stdout() + &brokers[0].sink("redis") + &brokers[1].sink("kafka");
        Self { db, brokers, config, writes: Cell::new(0) }
    }

    async fn write(&self, count: u32) {
        for _ in 0..count {
            self.db.exec(&release::writes(self.writes.replace(self.writes.get() + 1))).await;
        }
    }

    /// Writes steadily from before `work` until after it. A write that fails, fails the test.
    async fn under_load<T>(&self, work: impl Future<Output = T>) -> T {
        let (writer, done) = (self.db.connect().await, Cell::new(false));
        let load = async {
            while !done.get() {
                let writes = release::writes(self.writes.replace(self.writes.get() + 1));
                writer.batch_execute(&format!("SELECT pg_sleep(0.02); {writes}")).await.unwrap();
            }
        };
        let ten_more_writes = async || {
            let target = self.writes.get() + 10;
            eventually("the load runs", async || self.writes.get() >= target).await;
        };
        let work = async {
            ten_more_writes().await;
            let result = work.await;
            ten_more_writes().await;
            done.set(true);
            result
        };
        tokio::join!(load, work).1
    }

    /// Has Redis and Kafka each park a message that is too large, and another behind it.
    async fn hold_a_channel(&self) {
        self.db
            .exec("SELECT courier.publish('held', to_jsonb(repeat('x', 2000000))), courier.publish('held', '1')")
            .await;
        self.db.until("SELECT count(*) = 4 FROM courier.dead_letters").await;
    }

    /// Waits until each of the relays leads some shards of every sink, and no other relay any.
    async fn is_led_by(&self, relays: &[&Process]) {
        let pids = Vec::from_iter(relays.iter().map(|relay| relay.id()));
        self.db
            .until(&format!(
                "SELECT count(*) = 3 AND bool_and(pids @> ARRAY{pids:?} AND pids <@ ARRAY{pids:?}) FROM (
                     SELECT array_agg(substring(leader FROM '\\d+$')::integer) AS pids
                     FROM courier.cursors GROUP BY sink) AS sinks"
            ))
            .await;
    }

    /// Waits until timers, captures and sinks have nothing left to do.
    async fn settle(&self) {
        self.db.until("NOT EXISTS (SELECT FROM courier.scheduled WHERE deliver_at < now())").await;
        self.db.slot_is_read().await;
        self.db.drained().await;
    }

    /// Every write is in the stream once, and every sink has the stream once and in order, apart
    /// from the large messages that were discarded.
    async fn assert_all_delivered_once(&self) {
        self.db.until("NOT EXISTS (SELECT FROM courier.dead_letters)").await;
        self.settle().await;
        for channel in ["load:%", "state", "batch", "timer", "%.by_trigger:%", "%.by_wal:%"] {
            let count =
                format!("SELECT count(*) FROM courier.stream WHERE channel LIKE '{channel}'");
            assert_eq!(
                self.db.value::<i64>(&count).await,
                i64::from(self.writes.get()),
                "{channel}"
            );
        }
        let stream = "SELECT channel, array_agg(id::text ORDER BY seq) FROM courier.stream
                      WHERE size < 1000000 OR $1 GROUP BY channel";
        for broker in &self.brokers {
            let rows = self.db.client.query(stream, &[&(broker.kind == Kind::Stdout)]).await;
            let expected: BTreeMap<String, Vec<String>> =
                rows.unwrap().iter().map(|row| (row.get(0), row.get(1))).collect();
            let mut found = BTreeMap::<_, Vec<_>>::new();
            for message in broker.sees(expected.values().map(Vec::len).sum()).await {
                found.entry(message.channel).or_default().push(message.id);
            }
            for (channel, ids) in &expected {
                assert_eq!(found.get(channel), Some(ids), "{channel} in {:?}", broker.kind);
            }
            assert_eq!(found.len(), expected.len(), "channels in {:?}", broker.kind);
        }
    }
}

async fn stop_without_errors(relay: Process) {
    let log = relay.stop().await.log();
    // After a rejection the release reconnects to Kafka, and logs that as an error. If a reshard
    // restarts its session at that moment, it logs the rejection as one too, and parks it afterwards.
    let expected = ["refused an earlier record", "too large: "];
    let mut errors = log.lines().filter(|line| line.contains("ERROR"));
    assert!(errors.all(|line| expected.iter().any(|cause| line.contains(cause))), "{log}");
}

async fn the_current_binary_delivers_all_that_the_release_left_once(mode: Mode) {
    let site = Installation::new(mode).await;
    let db = &site.db;
    let old = release::relay(db, &site.config);
    db.led_in(mode, &old).await;
    site.write(10).await;
    site.hold_a_channel().await;
    site.settle().await;
    release::run(db, "reshard 3").await;
    db.exec("SELECT courier.put('kept', 'k', '42'), courier.schedule('later', '1', now() + '1 day', key => 'k')").await;

    // Two gaps: one transaction commits after the upgrade, and the other rolls back.
    let late = db.begin("SELECT courier.publish('late', '1')").await;
    let abandoned = db.begin("SELECT courier.publish('abandoned', '1')").await;
    db.publish_many(40, 20).await;
    site.settle().await;
    db.until("SELECT count(DISTINCT sink) = 3 FROM courier.cursors WHERE NOT isempty(holes)").await;

    // Set the database's cursors back, as if the relay had died before saving them. Only the copies
    // that it wrote to Redis and Kafka then say that the last messages were delivered.
    db.exec("CREATE TEMPORARY TABLE earlier AS SELECT * FROM courier.cursors WHERE sink <> 'out'")
        .await;
    site.write(10).await;
    site.settle().await;
    old.stop().await;
    db.exec(
        "UPDATE courier.cursors c SET highest = e.highest, highest_id = e.highest_id, holes = e.holes
         FROM earlier e WHERE (c.sink, c.shard) = (e.sink, e.shard)",
    )
    .await;

    // With no relay running: a backlog, due timers, unread WAL and an expired key.
    db.publish_many(2000, 20).await;
    site.write(10).await;
    db.exec("SELECT courier.put('expiring', 'k', '1', ttl => '1 ms')").await;

    let _new = site
        .under_load(async {
            let new = db.relay(&site.config);
            site.is_led_by(&[&new]).await;
            late.batch_execute("COMMIT").await.unwrap();
            abandoned.batch_execute("ROLLBACK").await.unwrap();
            db.run("dead-letters discard --all").await;
            new
        })
        .await;
    db.until("EXISTS (SELECT FROM courier.stream WHERE channel = 'expiring' AND removed)").await;
    site.assert_all_delivered_once().await;
    db.until("SELECT bool_and(isempty(holes)) FROM courier.cursors WHERE sink = 'out'").await;
    assert_eq!(db.value::<String>("SELECT payload::text FROM courier.state('kept')").await, "42");
    assert!(db.value::<bool>("SELECT courier.cancel('later', 'k')").await);
    assert!(db.value::<bool>("SELECT bool_and(state = 'ok') FROM courier.capture_states").await);
}

async fn both_binaries_share_sinks_and_the_release_takes_over_again(mode: Mode) {
    let site = Installation::new(mode).await;
    let db = &site.db;
    let old = release::relay(db, &site.config);
    db.led_in(mode, &old).await;
    let new = site
        .under_load(async {
            release::upgrade(db).await;
            let new = db.relay(&site.config);
            site.is_led_by(&[&old, &new]).await;
            new
        })
        .await;
    for sink in db.status().await["sinks"].as_array().unwrap() {
        assert_eq!(sink["differing_settings"], serde_json::json!([]), "{sink}");
    }
    site.under_load(async {
        stop_without_errors(old).await;
        site.is_led_by(&[&new]).await;
        site.hold_a_channel().await;
    })
    .await;
    site.settle().await;
    db.run("reshard 3").await;

    // The rollback: the release goes on from the cursors and dead letters of the current binary.
    let old = site
        .under_load(async {
            new.stop().await;
            let old = release::relay(db, &site.config);
            site.is_led_by(&[&old]).await;
            release::run(db, "dead-letters discard --all").await;
            old
        })
        .await;
    site.assert_all_delivered_once().await;
    for command in ["migrate --check", "status", "capture list", "reshard 4"] {
        release::run(db, command).await;
    }
    site.write(10).await;
    site.hold_a_channel().await;
    release::run(db, "dead-letters discard --all").await;
    site.assert_all_delivered_once().await;
    stop_without_errors(old).await;
}
