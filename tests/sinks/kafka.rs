//! Tests that are specific to Kafka.

use crate::support::{Broker, Db, Kind, assert_in_order, on_sinks, port_of, tls_file};

on_sinks!(tls_scram_and_compression_work_and_a_wrong_password_parks_nothing: kafka, kafka_once);

async fn tls_scram_and_compression_work_and_a_wrong_password_parks_nothing(kind: Kind) {
    let db = Db::new().await;
    let mut broker = Broker::new(kind, &db).await;
    broker.port = port_of("KAFKA_SECURE");
    let config = |password: &str, compression: &str| {
        format!(
            "{}[sinks.s.properties]\nsecurity.protocol = 'SASL_SSL'\nssl.ca.location = '{}'\nsasl.mechanism = 'SCRAM-SHA-256'\n\
             sasl.username = 'relay'\nsasl.password = '{password}'\ncompression.type = '{compression}'",
            broker.sink("s"),
            tls_file("ca.crt")
        )
    };
    db.publish_many(20, 1).await;
    let relay = db.relay(&config("SECRET", "none"));
    db.until("SELECT bool_or(last_error LIKE '%uthentication%') FROM courier.cursors").await;
    let log = relay.stop().await.log();
    assert!(
        log.contains("uthentication") && !log.contains("SECRET") && !log.contains("parked"),
        "{log}"
    );
    for compression in ["gzip", "snappy", "lz4", "zstd"] {
        let relay = db.relay(&config("kafka-secret", compression));
        db.publish_many(20, 1).await;
        db.drained().await;
        relay.stop().await;
    }
    assert_in_order(&broker.sees(100).await);
}

#[tokio::test]
async fn channels_stay_in_order_as_they_move_between_the_producers_for_small_and_large_batches() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::Kafka, &db).await;
    let _relay = db.relay(&broker.sink("s"));
    for _ in 0..3 {
        db.publish_many(40, 40).await;
        db.drained().await;
        db.publish_many(2000, 40).await;
        db.publish_many(40, 40).await;
    }
    let seen = broker.sees(3 * 2080).await;
    assert_eq!(seen.len(), 3 * 2080);
    assert_in_order(&seen);
}

/// The expected partitions come from a small Java program that calls Kafka's own partitioner.
#[tokio::test]
async fn keys_are_partitioned_as_java_does() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::Kafka, &db).await;
    db.exec("SELECT courier.publish('orders:' || repeat('é', n % 5) || n, '1') FROM generate_series(1, 60) n").await;
    let _relay = db.relay(&broker.sink("s"));
    let (keys, partitions): (Vec<_>, Vec<_>) =
        broker.sees(60).await.into_iter().map(|message| message.record.unwrap()).unzip();
    let source = db.directory.path().join("Partition.java");
    let partition = format!(
        "org.apache.kafka.clients.producer.internals.BuiltInPartitioner.partitionForKey(key.getBytes(\"UTF-8\"), {})",
        Broker::PARTITIONS
    );
    let program = format!(
        "class P {{ public static void main(String[] keys) throws Exception {{ for (String key : keys) System.out.println({partition}); }} }}"
    );
    std::fs::write(&source, program).unwrap();
    let mut java = std::process::Command::new("java");
    java.env("LC_ALL", "C.UTF-8")
        .args(["-cp", &format!("{}/*", crate::support::setting("KAFKA_JARS"))])
        .arg(source)
        .args(keys);
    let expected = crate::support::Process::spawn(&mut java).ends_with(0).await.output();
    assert_eq!(
        expected.lines().map(|line| line.parse().unwrap()).collect::<Vec<i32>>(),
        partitions
    );
}

#[tokio::test]
async fn a_removal_is_a_tombstone_only_when_the_record_key_has_the_key() {
    let db = Db::new().await;
    db.exec("SELECT courier.put('a', 'k', '1'); SELECT courier.remove('a', 'k')").await;
    for (name, record_key, body) in
        [("keyed", "{channel}/{key}", None), ("plain", "{channel}", Some(b"null".to_vec()))]
    {
        let broker = Broker::new(Kind::Kafka, &db).await;
        let _relay = db.relay(&format!("{}record_key = '{record_key}'", broker.sink(name)));
        let seen = broker.sees(2).await.remove(1);
        assert_eq!((seen.body, &*seen.headers["courier-removed"]), (body, "true"));
    }
}

#[tokio::test]
async fn a_name_that_kafka_cannot_take_is_parked_with_the_reason() {
    let db = Db::new().await;
    for channel in ["a b:1", "__consumer_offsets:1", "pgcourier-cursors:1", ":1"] {
        db.publish(channel, 1).await;
    }
    let _relay = db.command(&["run", "--sink", &format!("kafka://127.0.0.1:{}", port_of("KAFKA"))]);
    db.drained().await;
    assert_eq!(
        db.value::<i64>("SELECT count(error) FROM courier.dead_letters WHERE retry_at IS NULL")
            .await,
        4
    );
}

on_sinks!(the_brokers_cursor_is_used_only_when_it_can_be_trusted: redis_streams, kafka_once);

async fn the_brokers_cursor_is_used_only_when_it_can_be_trusted(kind: Kind) {
    let db = Db::new().await;
    let broker = Broker::new(kind, &db).await;
    // Create far more gaps than would fit in the metadata of a Kafka offset.
    db.exec("SELECT courier.publish('a', '1'), nextval(courier.sequence_of(courier.shard_of('a'))) FROM generate_series(1, 1000)").await;
    let _keeps_gaps_open =
        db.begin("SELECT nextval(courier.sequence_of(courier.shard_of('a')))").await;
    let forget = "UPDATE courier.cursors SET highest = 0, highest_id = NULL, holes = '{}'";
    // Each case is a change to the database while no relay runs, and the number of records expected
    // after publishing one more message.
    let cases = [("", 1001), (forget, 1002), (&format!("{forget}, generation = 1"), 2005)];
    for (change, records) in cases {
        db.exec(change).await;
        db.publish("a", 2).await;
        let relay = db.relay(&broker.sink("s"));
        db.drained().await;
        relay.stop().await;
        let last: String =
            db.value("SELECT id::text FROM courier.stream ORDER BY seq DESC LIMIT 1").await;
        crate::support::eventually("the last has come", async || {
            broker.seen().await.iter().any(|message| message.id == last)
        })
        .await;
        assert_eq!(broker.seen().await.len(), records);
    }
}

on_sinks!(records_behind_a_refused_one_do_not_wait_for_their_timeout: kafka, kafka_once);

/// The broker refuses the later records because of their sequence numbers. librdkafka then queues
/// them again, but never sends them.
async fn records_behind_a_refused_one_do_not_wait_for_their_timeout(kind: Kind) {
    let db = Db::with_one_shard().await;
    let broker = Broker::on(kind, &db, port_of("KAFKA"));
    broker.create_topic(Some(5000)).await;
    broker.listen().await;
    for round in 0..5 {
        db.publish_many(60, 9).await;
        db.exec(&format!("SELECT courier.publish('p:{round}', to_jsonb(repeat('x', 6000)))")).await;
    }
    db.publish_many(60, 9).await;
    let long_timeouts = "source.batch_size = 50\n".to_owned()
        + &broker.sink("s")
        + "properties = { 'batch.size' = '4000', 'message.timeout.ms' = '600000', \
           'transaction.timeout.ms' = '600000' }";
    let _relay = db.relay(&long_timeouts);
    db.drained().await;
    assert_in_order(&broker.sees(360).await);
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 5);
}
