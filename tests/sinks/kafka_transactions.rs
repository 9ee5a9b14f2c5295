//! Kafka's transactions, which in a backlog span several batches.

use crate::support::{Broker, Db, Kind, assert_in_order, eventually, port_of};

const DELIVERED: &str = "SELECT sum(delivered)::bigint FROM courier.cursors";

fn in_tens(broker: &Broker) -> String {
    format!("source.batch_size = 10\n{}", broker.sink("s"))
}

/// The last batch is full, so the relay only learns from the empty read after it that the backlog
/// has ended.
#[tokio::test]
async fn a_backlog_takes_fewer_transactions_than_batches() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::KafkaOnce, &db).await;
    db.publish_many(1000, 1).await;
    let _relay = db.relay(&in_tens(&broker));
    db.drained().await;
    let seen = broker.sees(1000).await;
    assert_in_order(&seen);
    assert_eq!((seen.len(), db.value::<i64>(DELIVERED).await), (1000, 1000));
    let transactions = broker.offsets_used() - 1000;
    assert!(transactions < 100, "{transactions} transactions");
}

/// The first poison message is too large: the broker refuses it, which aborts the transaction. The
/// second has no key for the record key's template, so the sink rejects it before sending.
#[tokio::test]
async fn a_rejection_loses_nothing_that_was_staged_before_it() {
    for poison in ["to_jsonb(repeat('x', 6000)), key => 'k'", "'0'"] {
        let db = Db::with_one_shard().await;
        let broker = Broker::on(Kind::KafkaOnce, &db, port_of("KAFKA"));
        broker.create_topic(Some(5000)).await;
        broker.listen().await;
        let usual = "SELECT courier.publish('c:' || n % 3, to_jsonb(n), key => 'k') FROM generate_series(1, 55) n";
        db.exec(&format!("{usual}; SELECT courier.publish('poisoned', {poison}); {usual}")).await;
        let keys = "record_key = '{channel}{key}'\nproperties = { 'batch.size' = '4000' }";
        let _relay = db.relay(&(in_tens(&broker) + keys));
        db.drained().await;
        let seen = broker.sees(110).await;
        assert_in_order(&seen);
        assert_eq!((seen.len(), db.value::<i64>(DELIVERED).await), (110, 110));
        let parked = "SELECT string_agg(channel, ',') FROM courier.dead_letters";
        assert_eq!(db.value::<String>(parked).await, "poisoned");
    }
}

/// The rejected record leaves a gap in the producer's sequence numbers. A retry would then fail
/// because of the gap, and never report the rejection again. Allowing only one request in flight
/// makes sure that such a retry fails before the broker sees the rejected record a second time.
#[tokio::test]
async fn a_rejection_that_ends_a_backlogs_first_batch_is_parked() {
    let db = Db::with_one_shard().await;
    let broker = Broker::on(Kind::KafkaOnce, &db, port_of("KAFKA"));
    broker.create_topic(Some(5000)).await;
    broker.listen().await;
    db.publish_many(9, 9).await;
    db.exec("SELECT courier.publish('poisoned', to_jsonb(repeat('x', 6000)))").await;
    db.publish_many(30, 9).await;
    let properties = "properties = { 'batch.size' = '4000', 'max.in.flight' = '1' }";
    let _relay = db.relay(&(in_tens(&broker) + properties));
    db.drained().await;
    let seen = broker.sees(39).await;
    assert_in_order(&seen);
    assert_eq!(seen.len(), 39);
    assert_eq!(db.value::<String>("SELECT channel FROM courier.dead_letters").await, "poisoned");
}

/// The refusal leaves the producer unusable, so the dead letters before the refused one can be stored
/// only by a later term, and only if that term does not send the refused one with them again.
#[tokio::test]
async fn dead_letters_before_one_that_is_refused_again_are_delivered() {
    let db = Db::with_one_shard().await;
    let broker = Broker::on(Kind::KafkaOnce, &db, port_of("KAFKA"));
    broker.create_topic(Some(5000)).await;
    broker.listen().await;
    let poison = "SELECT courier.publish('c:0', to_jsonb(repeat('x', 6000)))";
    db.exec(poison).await;
    let properties = "properties = { 'batch.size' = '4000', 'max.in.flight' = '1' }";
    let _relay = db.relay(&(in_tens(&broker) + properties));
    db.drained().await;
    db.publish_many(5, 1).await;
    db.exec(poison).await;
    db.drained().await;
    db.run("dead-letters discard --all").await;
    db.until("SELECT array_agg(channel_offset) = '{7}' FROM courier.dead_letters").await;
    assert_eq!(broker.sees(5).await.len(), 5);
}

#[tokio::test]
async fn a_rejection_behind_filtered_batches_is_parked() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::KafkaOnce, &db).await;
    db.exec(
        "SELECT courier.publish('other', '0') FROM generate_series(1, 10);
         SELECT courier.publish('c:poisoned', to_jsonb(repeat('x', 2000000)))",
    )
    .await;
    db.publish_many(30, 3).await;
    let _relay = db.relay(&(in_tens(&broker) + "channels = 'c:*'"));
    db.drained().await;
    assert_in_order(&broker.sees(30).await);
    assert_eq!(db.value::<String>("SELECT channel FROM courier.dead_letters").await, "c:poisoned");
}

#[tokio::test]
async fn a_relay_that_loses_its_database_leaves_no_transaction_open() {
    let db = Db::alone("").await;
    let broker = Broker::new(Kind::KafkaOnce, &db).await;
    db.publish_many(20_000, 1).await;
    let long_timeouts = "properties = { 'transaction.timeout.ms' = '600000' }";
    let relay = db.relay(&(in_tens(&broker) + long_timeouts));
    eventually("it is sending", async || broker.offsets_used() > 0).await;
    db.cluster().ctl(&["stop", "-m", "immediate"]);
    relay.logs("failing; will keep trying").await;
    eventually("consumers can read on", async || !broker.has_open_transaction()).await;
}

#[tokio::test]
async fn what_a_killed_relay_had_staged_is_stored_once() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::KafkaOnce, &db).await;
    db.publish_many(10_000, 7).await;
    for _ in 0..3 {
        let (before, _killed) = (broker.offsets_used(), db.relay(&in_tens(&broker)));
        let is_sending = async || broker.offsets_used() > before + 20 || before > 9000;
        eventually("it is sending", is_sending).await;
    }
    let _relay = db.relay(&broker.sink("s"));
    db.drained().await;
    let seen = broker.sees(10_000).await;
    assert_eq!(seen.len(), 10_000);
    assert_in_order(&seen);
}
