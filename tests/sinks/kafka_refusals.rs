//! Kafka topics that refuse records, and a link that is slow to carry them.

use super::kafka_topics::sees_promptly;
use crate::support::{Broker, Db, Fault, Kind, assert_in_order, on_sinks};

on_sinks!(a_topic_that_refuses_every_timestamp_delays_no_other: kafka, kafka_once);
on_sinks!(oversized_records_are_not_found_one_by_one: kafka, kafka_once);
on_sinks!(a_refused_first_batch_is_not_lost_when_the_second_is_stored: kafka, kafka_once);

/// A partition that has nothing from a producer takes any sequence number for its first.
async fn a_refused_first_batch_is_not_lost_when_the_second_is_stored(kind: Kind) {
    let db = Db::with_one_shard().await;
    let mut broker = Broker::new(kind, &db).await;
    let (proxy, _turn) = broker.behind_kafka_proxy().await;
    proxy.refuse_next(&broker.prefix);
    db.publish_many(30, 10).await;
    let settings = "record_key = 'one'\nproperties = { 'batch.num.messages' = '2' }";
    let _relay = db.relay(&(broker.sink("s") + settings));
    db.drained().await;
    let seen = broker.sees(30).await;
    assert_in_order(&seen);
    assert!(seen.len() == 30 || !kind.stores_once(), "{} are stored", seen.len());
}

async fn a_topic_that_refuses_every_timestamp_delays_no_other(kind: Kind) {
    let db = Db::with_one_shard().await;
    let healthy = Broker::new(kind, &db).await;
    let strict = Broker::on(kind, &db, healthy.port);
    strict.create_kafka_topic(&[("message.timestamp.before.max.ms", "0")]).await;
    // A record that waits for a few milliseconds is sure to be too old.
    let _relay = db.relay(&(healthy.sink_by_namespace("s") + "properties = { 'linger.ms' = '5' }"));
    db.publish(&healthy.prefix, 0).await;
    healthy.sees(1).await;
    for round in 1..=3 {
        db.exec(&format!(
            "SELECT courier.publish('{}:{round}-' || n % 10, '1'), courier.publish('{}:' || n % 10, '1')
             FROM generate_series(1, 20) AS n",
            strict.prefix, healthy.prefix
        ))
        .await;
        sees_promptly(&healthy, 1 + 20 * round).await;
    }
    db.drained().await;
    assert_in_order(&healthy.seen().await);
    db.until(
        "SELECT count(*) = 60 AND count(*) FILTER (WHERE error LIKE '%message.timestamp%') >= 30
         FROM courier.dead_letters",
    )
    .await;
}

async fn oversized_records_are_not_found_one_by_one(kind: Kind) {
    let db = Db::with_one_shard().await;
    let mut healthy = Broker::new(kind, &db).await;
    let small = Broker::on(kind, &db, healthy.port);
    small.create_topic(Some(2000)).await;
    small.listen().await;
    let (proxy, _turn) = healthy.behind_proxy().await;
    db.exec(&format!(
        "SELECT courier.publish('{}:' || n, to_jsonb(repeat('x', n % 2 * (2000 + n)))),
                courier.publish('{}:' || n % 10, '1')
         FROM generate_series(1, 800) AS n",
        small.prefix, healthy.prefix
    ))
    .await;
    let _relay = db.relay(&healthy.sink_by_namespace("s"));
    assert_in_order(&healthy.sees(800).await);
    assert_eq!(small.sees(400).await.len(), 400);
    db.until("SELECT count(*) = 400 FROM courier.dead_letters WHERE error LIKE 'too large%'").await;
    // The messages are about 1.3 MB.
    assert!(proxy.request_bytes() < 3_000_000, "{} bytes were sent", proxy.request_bytes());
}

/// The batch takes 26 seconds, and the relay gives up after 20 without progress.
#[tokio::test]
async fn a_batch_on_a_slow_link_has_time_for_as_long_as_it_makes_progress() {
    let db = Db::with_one_shard().await;
    let mut plain = Broker::new(Kind::Kafka, &db).await;
    let mut once = Broker::new(Kind::KafkaOnce, &db).await;
    let (proxy, _turn) = plain.behind_proxy().await;
    once.port = plain.port;
    let relay = db.relay(&(plain.sink("plain") + &once.sink("once")));
    db.publish("c:0", 0).await;
    plain.sees(1).await;
    once.sees(1).await;
    proxy.set(Fault::Throttle(50_000));
    db.exec(
        "SELECT courier.publish('big:' || n, to_jsonb(repeat('x', 13000))) FROM generate_series(1, 100) n",
    )
    .await;
    assert_eq!(plain.sees(101).await.len(), 101);
    assert_eq!(once.sees(101).await.len(), 101);
    let log = relay.stop().await.log();
    assert!(!log.contains("timed out"), "{log}");
}
