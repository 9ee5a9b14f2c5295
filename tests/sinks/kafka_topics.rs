//! Kafka topics that are new, missing, deleted, or given more partitions.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use pgcourier_lab::brokers;

use crate::support::{Broker, Db, Kind, TIMEOUT, assert_in_order, free_port, on_sinks, scratch};

/// Far more than a healthy topic's message needs on a busy machine, and far less than the timeouts
/// that it must not wait for.
const PROMPTLY: Duration = Duration::from_secs(10);

/// Waits until `broker` has `count` messages, and fails unless that is prompt.
pub(super) async fn sees_promptly(broker: &Broker, count: usize) {
    let since = Instant::now();
    broker.sees(count).await;
    println!("{:?} waited {:?}", broker.kind, since.elapsed());
    assert!(since.elapsed() < PROMPTLY, "it took {:?}", since.elapsed());
}

#[tokio::test]
async fn no_first_message_of_a_topic_that_the_broker_is_creating_is_skipped() {
    const TOPICS: usize = 300;
    let (db, directory) = (Db::new().await, scratch());
    let creating = "auto.create.topics.enable=true";
    let (server, _) =
        brokers::Broker::small_kafka(directory.path(), free_port(), creating).await.unwrap();
    let sinks = [(Kind::Kafka, "plain"), (Kind::KafkaOnce, "once")].map(|(kind, name)| {
        Broker::on(kind, &db, server.port).sink_by_namespace(name) + "on_reject = 'skip'\n"
    });
    let relay = db.relay(&sinks.concat());
    db.until(
        "SELECT count(DISTINCT sink) = 2 AND bool_and(leader IS NOT NULL) FROM courier.cursors",
    )
    .await;
    db.exec(&format!(
        "SELECT courier.publish('new' || n || ':1', '1') FROM generate_series(1, {TOPICS}) AS n"
    ))
    .await;
    db.drained().await;
    let log = relay.stop().await.log();
    assert!(!log.contains("parked"), "{log}");
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 0);

    let mut partitions = rdkafka::TopicPartitionList::new();
    for n in 1..=TOPICS {
        partitions.add_partition_offset(&format!("new{n}"), 0, rdkafka::Offset::Offset(0)).unwrap();
    }
    let consumer = brokers::consumer(server.port, "new", 0).unwrap();
    rdkafka::consumer::Consumer::assign(&consumer, &partitions).unwrap();
    let mut records = HashMap::<String, usize>::new();
    while records.values().filter(|count| **count >= sinks.len()).count() < TOPICS {
        let record = tokio::time::timeout(TIMEOUT, consumer.recv()).await.unwrap().unwrap();
        *records.entry(rdkafka::Message::topic(&record).into()).or_default() += 1;
    }
}

on_sinks!(a_channel_moves_to_a_new_partition_at_most_once: kafka, kafka_once);

async fn a_channel_moves_to_a_new_partition_at_most_once(kind: Kind) {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(kind, &db).await;
    let _relay = db.relay(&broker.sink("s"));
    let mut published = 0;
    let mut publish = async |count| {
        db.publish_many(count, 16).await;
        published += count;
        broker.sees(published).await
    };
    publish(16).await;
    broker.add_partitions(3).await;
    // Without `exactly_once`, large and small batches go through different producers.
    let (since, mut rounds_since_a_move) = (Instant::now(), 0);
    while rounds_since_a_move < 3 {
        assert!(since.elapsed() < TIMEOUT, "the new partitions are never used");
        publish(160).await;
        let seen = publish(16).await;
        let has_moved = seen.iter().any(|it| it.record.as_ref().unwrap().1 >= Broker::PARTITIONS);
        rounds_since_a_move += usize::from(has_moved);
    }
    let mut seen = broker.seen().await;
    seen.sort_by_key(|message| message.offset);
    let mut paths = HashMap::<_, Vec<_>>::new();
    for message in seen {
        paths.entry(message.channel).or_default().push(message.record.unwrap().1);
    }
    paths.values_mut().for_each(Vec::dedup);
    assert!(paths.values().all(|partitions| partitions.len() <= 2), "{paths:?}");
}

on_sinks!(missing_topics_do_not_delay_one_that_exists: kafka, kafka_once);

async fn missing_topics_do_not_delay_one_that_exists(kind: Kind) {
    let db = Db::with_one_shard().await;
    let (broker, other) = (Broker::new(kind, &db).await, Broker::new(kind, &db).await);
    let _relay = db.relay(&broker.sink_by_namespace("s"));
    db.publish(&other.prefix, 1).await;
    other.sees(1).await;
    // The topic that exists is new to the relay too, and comes last by any order.
    db.exec(&format!(
        "SELECT courier.publish('missing-{0}-' || n, '1') FROM generate_series(1, 2000) AS n;
         SELECT courier.publish('{0}', '1')",
        broker.prefix
    ))
    .await;
    sees_promptly(&broker, 1).await;
    db.publish(&other.prefix, 2).await;
    sees_promptly(&other, 2).await;
    db.until(
        "SELECT count(*) = 2000 FROM courier.dead_letters WHERE error LIKE '%does not exist%'",
    )
    .await;
}

on_sinks!(a_deleted_topic_delays_no_other_and_is_used_again_when_it_is_back: kafka, kafka_once);

async fn a_deleted_topic_delays_no_other_and_is_used_again_when_it_is_back(kind: Kind) {
    let db = Db::with_one_shard().await;
    let (kept, deleted) = (Broker::new(kind, &db).await, Broker::new(kind, &db).await);
    let _relay = db.relay(&kept.sink_by_namespace("s"));
    db.publish(&deleted.prefix, 1).await;
    db.publish(&kept.prefix, 1).await;
    deleted.sees(1).await;
    kept.sees(1).await;
    deleted.delete_topic().await;
    for n in 2..=4 {
        db.publish(&deleted.prefix, n).await;
        db.publish(&kept.prefix, n).await;
        sees_promptly(&kept, n as usize).await;
    }
    db.until("SELECT bool_or(error LIKE '%does not exist%') FROM courier.dead_letters").await;

    let mut recreated = Broker::on(kind, &db, deleted.port);
    recreated.prefix = deleted.prefix.clone();
    recreated.create_topic(None).await;
    recreated.listen().await;
    let seen = recreated.sees(3).await;
    assert_eq!(Vec::from_iter(seen.iter().map(|message| message.n())), [2, 3, 4]);
    assert_in_order(&kept.seen().await);
}
