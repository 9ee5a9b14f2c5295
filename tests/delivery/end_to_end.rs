//! The main job, under concurrent writers and killed relays, on every broker at once.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use futures_util::future::join_all;

use crate::support::{Broker, Db, Kind, Mode, assert_in_order, eventually, in_both_modes};

in_both_modes!(every_commit_arrives_in_order_while_relays_are_killed);

/// Publishes fresh numbers until `done`, and returns those that it committed.
async fn write(db: &Db, seed: u64, numbers: &AtomicI64, done: &AtomicBool) -> Vec<i64> {
    let (client, mut random, mut committed) =
        (db.connect().await, fastrand::Rng::with_seed(seed), Vec::new());
    while !done.load(Ordering::Relaxed) {
        let first = numbers.fetch_add(3, Ordering::Relaxed);
        let channel = random.u8(..12);
        let [kept, undone, last] =
            [0, 1, 2].map(|n| format!("SELECT courier.publish('c:{channel}', '{}')", first + n));
        let (work, commits) = (random.f64() * 0.03, random.u8(..5) > 0);
        let ending = if commits { "COMMIT" } else { "ROLLBACK" };
        let sql = format!(
            "BEGIN; {kept}; SAVEPOINT s; {undone}; ROLLBACK TO s; SELECT pg_sleep({work}); {last}; {ending}"
        );
        client.batch_execute(&sql).await.unwrap();
        committed.extend([first, first + 2].into_iter().filter(|_| commits));
    }
    committed
}

async fn every_commit_arrives_in_order_while_relays_are_killed(mode: Mode) {
    let db = Db::alone("").await;
    let kinds = [
        Kind::RedisPubSub,
        Kind::RedisStreams,
        Kind::Nats,
        Kind::JetStream,
        Kind::Kafka,
        Kind::KafkaOnce,
    ];
    let brokers = join_all(kinds.map(|kind| Broker::new(kind, &db))).await;
    let sinks: String =
        brokers.iter().map(|broker| broker.sink(&format!("{:?}", broker.kind))).collect();
    let config = format!("source.mode = '{}'\n{sinks}", mode.name());
    let mut relays = vec![db.relay(&config), db.relay(&config)];
    let (numbers, done) = (AtomicI64::new(1), AtomicBool::new(false));
    let faults = async {
        let mut committed = Vec::new();
        for round in 0..4 {
            let [a, b] = [relays[0].id(), relays[1].id()];
            let settled = format!("leader ~ ':({a}|{b})$' AND feed = '{}'", mode.name());
            db.until(&format!("SELECT count(DISTINCT leader) = 2 AND count(*) FILTER (WHERE {settled}) = 48 FROM courier.cursors")).await;
            // It stays open across the kill, and until the survivor has moved past it.
            let slow = db.begin(&format!("SELECT courier.publish('slow', '{}')", -round)).await;
            let mark = numbers.load(Ordering::Relaxed);
            eventually("writers move on", async || numbers.load(Ordering::Relaxed) > mark + 200)
                .await;
            drop(relays.remove(0));
            db.until(&format!("SELECT bool_and(leader LIKE '%:{b}') FROM courier.cursors")).await;
            slow.batch_execute("COMMIT").await.unwrap();
            committed.push(-round);
            relays.push(db.relay(&config));
        }
        done.store(true, Ordering::Relaxed);
        committed
    };
    let (written, slow) =
        tokio::join!(join_all((0..4).map(|seed| write(&db, seed, &numbers, &done))), faults);
    let committed: BTreeSet<i64> = written.into_iter().flatten().chain(slow).collect();
    db.drained().await;
    for broker in &brokers {
        let seen = broker.sees(committed.len()).await;
        assert!(
            seen.iter().map(|message| message.n()).collect::<BTreeSet<_>>() == committed,
            "{:?}",
            broker.kind
        );
        assert_in_order(&seen);
        if broker.kind.stores_once() {
            assert_eq!(seen.len(), committed.len(), "{:?}", broker.kind);
        }
    }
}
