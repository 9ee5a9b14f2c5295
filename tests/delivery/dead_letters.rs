//! Rejected messages: holding, skipping, stopping, and the commands.

use serde_json::{Value, json};

use crate::support::{Broker, Db, Kind, Mode, Seen, assert_in_order, on_sinks, port_of};

on_sinks!(a_rejected_message_holds_only_its_channel: redis_pubsub, redis_streams, nats, jetstream, kafka, kafka_once);
on_sinks!(a_limit_that_only_the_broker_knows_keeps_order: jetstream, kafka, kafka_once);
on_sinks!(a_missing_topic_is_retried_until_it_exists: jetstream, kafka, kafka_once);
on_sinks!(skip_parks_the_message_and_goes_on: nats, redis_streams);
on_sinks!(stop_halts_the_shard_and_skips_nothing: nats, kafka, redis_streams);

const NO_LETTERS: &str = "NOT EXISTS (SELECT FROM courier.dead_letters)";

/// On channel `a`: 1, a payload of `bytes` bytes, and 3. Then 4 on `b`.
async fn publish_with_poison(db: &Db, bytes: usize) {
    db.exec(&format!(
        "SELECT courier.publish('a', '1'), courier.publish('a', to_jsonb(repeat('x', {bytes} - 2)), key => 'k'),
                courier.publish('a', '3'), courier.publish('b', '4')"
    ))
    .await;
}

async fn dead_letters(db: &Db, arguments: &[&str]) -> String {
    db.command(&[&["dead-letters"], arguments].concat()).ends_with(0).await.output()
}

async fn list(db: &Db) -> Vec<Value> {
    serde_json::from_str(&dead_letters(db, &["list", "--json"]).await).unwrap()
}

fn on_channel(seen: &[Seen], channel: &str) -> Vec<i64> {
    seen.iter()
        .filter(|message| message.channel == channel)
        .map(|message| message.offset.unwrap())
        .collect()
}

/// The payload alone would fit; with headers or an envelope it does not.
async fn a_rejected_message_holds_only_its_channel(kind: Kind) {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(kind, &db).await;
    publish_with_poison(&db, (1 << 20) - 10).await;
    let relay = db.relay(&broker.sink("s"));
    db.drained().await;
    drop(relay);
    let _relay = db.relay(&broker.sink("s"));
    db.exec("SELECT courier.publish('a', '5'), courier.publish('b', '6')").await;
    db.drained().await;
    assert_eq!(on_channel(&broker.sees(3).await, "a"), [1]);
    let letter = list(&db).await.remove(0);
    assert_eq!(
        [&letter["state"], &letter["offset"], &letter["waiting"], &letter["attempts"]],
        [&json!("held"), &json!(2), &json!(2), &json!(1)]
    );
    assert!(letter["error"].as_str().unwrap().contains("too large"), "{letter}");
    let id = letter["id"].to_string();
    let whole: Value = serde_json::from_str(&dead_letters(&db, &["show", &id]).await).unwrap();
    assert_eq!(
        (whole["data"].as_str().unwrap().len(), &whole["key"]),
        ((1 << 20) - 12, &json!("k"))
    );
    dead_letters(&db, &["retry", &id]).await;
    db.until("SELECT max(attempts) = 2 FROM courier.dead_letters").await;
    dead_letters(&db, &["discard", letter["message_id"].as_str().unwrap()]).await;
    db.until(NO_LETTERS).await;
    db.publish("a", 7).await;
    assert_eq!(on_channel(&broker.sees(6).await, "a"), [1, 3, 4, 5]);
}

/// The limit is also far below a batch's size, so batches of valid messages are refused whole.
async fn a_limit_that_only_the_broker_knows_keeps_order(kind: Kind) {
    let db = Db::with_one_shard().await;
    let broker = Broker::on(kind, &db, port_of(if kind.is_kafka() { "KAFKA" } else { "NATS" }));
    broker.create_topic(Some(5000)).await;
    broker.listen().await;
    db.publish_many(600, 3).await;
    publish_with_poison(&db, 6000).await;
    db.publish_many(600, 3).await;
    let _relay = db.relay(&broker.sink("s"));
    db.drained().await;
    let seen = broker.sees(1202).await;
    assert_in_order(&seen);
    assert_eq!(on_channel(&seen, "a").into_iter().max(), Some(1));
    assert_eq!(list(&db).await.len(), 1);
}

async fn a_missing_topic_is_retried_until_it_exists(kind: Kind) {
    let db = Db::new().await;
    let broker = Broker::on(kind, &db, port_of(if kind.is_kafka() { "KAFKA" } else { "NATS" }));
    db.publish_many(30, 3).await;
    let _relay = db.relay(&broker.sink("s"));
    db.drained().await;
    assert_eq!(list(&db).await.len(), 3);
    broker.create_topic(None).await;
    broker.listen().await;
    db.publish_many(30, 3).await;
    db.until(NO_LETTERS).await;
    let seen = broker.sees(60).await;
    assert_eq!(seen.len(), 60);
    assert_in_order(&seen);
}

async fn skip_parks_the_message_and_goes_on(kind: Kind) {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(kind, &db).await;
    publish_with_poison(&db, 2 << 20).await;
    let _relay = db.relay(&format!("{}on_reject = 'skip'", broker.sink("s")));
    assert_eq!(on_channel(&broker.sees(3).await, "a"), [1, 3]);
    assert!(
        dead_letters(&db, &["list", "--sink", "s", "--channel", "a"]).await.contains("skipped")
    );
    assert_eq!(dead_letters(&db, &["list", "--channel", "b"]).await, "no dead letters\n");
    db.exec("UPDATE courier.dead_letters SET payload = '2'").await;
    dead_letters(&db, &["retry", "--all"]).await;
    db.until(NO_LETTERS).await;
    assert_eq!(on_channel(&broker.sees(4).await, "a"), [1, 3, 2]);
}

async fn stop_halts_the_shard_and_skips_nothing(kind: Kind) {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(kind, &db).await;
    publish_with_poison(&db, 2 << 20).await;
    let relay = db.relay(&format!("{}on_reject = 'stop'", broker.sink("s")));
    db.until("SELECT last_error LIKE 'shard 0 is stopped by message % on channel \"a\": too large%' FROM courier.cursors").await;
    assert!(relay.stop().await.log().contains("too large"));
    assert!(db.value::<bool>(&format!("SELECT {NO_LETTERS}")).await);
    db.exec("UPDATE courier.stream SET payload = '2', size = 9 WHERE key = 'k'").await;
    let _relay = db.relay(&broker.sink("s"));
    assert_eq!(on_channel(&broker.sees(4).await, "a"), [1, 2, 3]);
}

#[tokio::test]
async fn a_long_queue_behind_a_dead_letter_costs_no_memory_and_outlives_retention() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    let mut redis = broker.redis().get_connection().unwrap();
    let key = format!("{}.c:0", broker.prefix);
    redis::cmd("SET").arg(&key).arg("not a stream").exec(&mut redis).unwrap();
    let relay = db.relay(&broker.sink("s"));
    db.publish_many(100_000, 1).await;
    db.publish("b", 1).await;
    db.drained().await;
    assert_eq!(broker.seen().await.len(), 1);
    assert_eq!(list(&db).await[0]["waiting"], 99_999);
    db.exec("TRUNCATE courier.stream").await;
    redis::cmd("DEL").arg(&key).exec(&mut redis).unwrap();
    dead_letters(&db, &["retry", "--all"]).await;
    db.until(NO_LETTERS).await;
    assert!(relay.peak_memory() < 64, "{} MB", relay.peak_memory());
    let seen = broker.seen().await;
    assert_eq!(seen.len(), 100_001);
    assert_in_order(&seen);
}

#[tokio::test]
async fn old_skipped_dead_letters_are_pruned_and_held_ones_never() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::Nats, &db).await;
    publish_with_poison(&db, 2 << 20).await;
    let sinks = format!("{}{}on_reject = 'skip'", broker.sink("holding"), broker.sink("skipping"));
    let relay = db.relay(&format!("retention.dead_letters = '1s'\n{sinks}"));
    db.drained().await;
    db.until("SELECT array_agg(sink) = '{holding,holding}' FROM courier.dead_letters").await;
    assert!(relay.log().contains("parked") && !relay.log().contains("xxx"));
}

#[tokio::test]
async fn the_commands_explain_what_they_cannot_do() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::Nats, &db).await;
    db.exec(
        "SELECT courier.publish(E'a\\x1b[2J', '1'), courier.publish(E'a\\x1b[2J', '2', key => 'k')",
    )
    .await;
    let _relay = db.relay(&broker.sink("s").replace("{channel}", "{key}"));
    db.drained().await;
    let table = dead_letters(&db, &["list"]).await;
    assert!(table.contains("a\\u{1b}[2J") && table.contains("needs {key}"), "{table}");
    let waiting = db
        .value::<i64>("SELECT letter FROM courier.dead_letters WHERE error IS NULL")
        .await
        .to_string();
    let cases = [
        (["retry", &waiting], "waits behind"),
        (["show", "999"], "no dead letter"),
        (["list", "--sink=x"], "no sink named"),
    ];
    for (arguments, cause) in cases {
        assert!(
            db.command(&["dead-letters", arguments[0], arguments[1]])
                .ends_with(1)
                .await
                .log()
                .contains(cause)
        );
    }
    db.command(&["dead-letters", "discard"]).ends_with(2).await;
}

#[tokio::test]
async fn a_bad_message_among_the_waiting_holds_the_channel_again() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    publish_with_poison(&db, 2 << 20).await;
    publish_with_poison(&db, 2 << 20).await;
    let _relay = db.relay(&broker.sink("s"));
    db.drained().await;
    dead_letters(&db, &["discard", "--all"]).await;
    db.until("SELECT array_agg(channel_offset ORDER BY seq) = '{5,6}' AND count(retry_at) = 0 FROM courier.dead_letters").await;
    assert_eq!(on_channel(&broker.seen().await, "a"), [1, 3, 4]);
}

#[tokio::test]
async fn a_stopped_shard_lets_nothing_pass_and_stops_no_other() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::Nats, &db).await;
    db.exec(
        "SELECT courier.publish_bytes('a', repeat('x', 5000000)::bytea) FROM generate_series(1, 2)",
    )
    .await;
    let _relay = db.relay(&format!("{}on_reject = 'stop'", broker.sink("s")));
    db.until("SELECT count(last_error) = 1 FROM courier.cursors").await;
    db.publish_many(100, 100).await;
    let elsewhere: i64 =
        db.value("SELECT count(*) FROM courier.stream WHERE shard <> courier.shard_of('a')").await;
    let term: i64 = db.value("SELECT max(term) FROM courier.cursors").await;
    db.until(&format!("SELECT max(term) > {term} + 1 FROM courier.cursors")).await;
    assert_eq!(broker.sees(elsewhere as usize).await.len(), elsewhere as usize);
}

/// JetStream takes one message of a channel at a time, so a batch of one channel would be very slow.
#[tokio::test]
async fn held_channels_are_redelivered_side_by_side() {
    let db = Db::new().await;
    db.run("reshard 1").await;
    db.publish_many(40, 2).await;
    db.exec(
        "SELECT courier.register_sink('out', false, 'infinity', NULL, NULL);
         SELECT courier.park('out', 0::smallint, 0, array_agg(seq), array_agg(true),
                             array_agg(CASE WHEN channel_offset = 1 THEN 'refused' END), array_agg(false), NULL)
         FROM courier.stream",
    )
    .await;
    db.run("dead-letters retry --all").await;
    let _relay = db.relay(&format!("source.batch_size = 10\n{}", Mode::Polling.to_stdout()));
    let seen = db.sees(40).await;
    crate::support::assert_in_order(&seen);
    assert_eq!(seen[..10].iter().filter(|seen| seen.channel == "c:0").count(), 5);
}

/// A sink `s` that rejects every message without a key, and a sink `out` that takes all.
fn rejecting_and_healthy(broker: &Broker) -> String {
    format!("{}[sinks.out]\ntype = 'stdout'\n", broker.sink("s").replace("{channel}", "{key}"))
}

const TERMS: &str = "SELECT sum(term)::bigint FROM courier.cursors WHERE sink = 'out'";

/// The table lock stands for any reason why parking is slow: many messages, or large ones.
#[tokio::test]
async fn slow_parking_takes_one_connection_and_costs_no_other_sink_its_lease() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::Nats, &db).await;
    let relay = db.relay(&format!("relay.lease = '10m'\n{}", rejecting_and_healthy(&broker)));
    db.led_in(Mode::Polling, &relay).await;
    let terms: i64 = db.value(TERMS).await;
    let obstacle = db.begin("LOCK courier.dead_letters IN SHARE MODE").await;
    db.publish_many(100, 100).await;
    let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'courier.dead_letters'::regclass
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    db.until(&format!("({waiting}) > 0")).await;
    db.publish_many(100, 100).await;
    // Checkpoints are written, so the lock connection is free.
    db.until("SELECT sum(delivered) = 200 FROM courier.cursors WHERE sink = 'out'").await;
    assert_eq!(db.value::<i64>(waiting).await, 1);
    obstacle.batch_execute("COMMIT").await.unwrap();
    db.until("SELECT count(*) = 200 FROM courier.dead_letters").await;
    assert_eq!(db.value::<i64>(TERMS).await, terms);
}

#[tokio::test]
async fn parking_and_settling_leave_nothing_if_a_new_term_begins_meanwhile() {
    let db = Db::with_one_shard().await;
    db.publish_many(2, 2).await;
    db.exec("SELECT courier.register_sink('s', false, NULL, NULL, NULL)").await;
    let park = |term, seq| {
        format!(
            "SELECT courier.park('s', 0::smallint, {term}, '{{{seq}}}', '{{t}}', '{{no}}', '{{f}}', NULL)"
        )
    };
    db.exec(&park(0, 1)).await;
    let settle =
        "SELECT courier.settle_letters('s', 0::smallint, 1, '{1}', true, '{}', '{}', '{}', '{}')";
    for write in [&park(0, 2), settle] {
        let (obstacle, leader) =
            (db.begin("LOCK courier.dead_letters IN SHARE MODE").await, db.connect().await);
        let pid: i32 = leader.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
        let supersede = async {
            db.until(&format!("cardinality(pg_blocking_pids({pid})) > 0")).await;
            db.exec("SET lock_timeout = '5s'; UPDATE courier.cursors SET term = term + 1").await;
            obstacle.batch_execute("COMMIT").await.unwrap();
        };
        let (written, ()) = tokio::join!(leader.query_one(write, &[]), supersede);
        assert_eq!(written.unwrap().get::<_, Option<i64>>(0), None);
        assert_eq!(
            db.value::<Vec<i64>>("SELECT array_agg(seq) FROM courier.dead_letters").await,
            [1]
        );
    }
}

#[tokio::test]
async fn thousands_of_rejections_are_a_few_log_lines_and_a_single_one_has_its_own() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::Nats, &db).await;
    let config = db.file(rejecting_and_healthy(&broker));
    let relay = db.command(&["run", "--config", &config, "--log-format", "json"]);
    db.publish("alone", 1).await;
    relay.logs("parked a rejected message").await;
    let id: String = db.value("SELECT id::text FROM courier.stream").await;
    db.publish_many(10_000, 10_000).await;
    db.drained().await;
    assert_eq!(db.status().await["sinks"][1]["held_channels"], 10_001);
    dead_letters(&db, &["retry", "--all"]).await;
    db.until("SELECT min(attempts) = 2 FROM courier.dead_letters").await;
    dead_letters(&db, &["discard", "--all"]).await;
    db.until(NO_LETTERS).await;

    let log = relay.stop().await.log();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.len() < 30, "{} lines", lines.len());
    let about = |verb: &'static str| {
        lines.iter().filter(move |line| line["message"].as_str().unwrap().starts_with(verb))
    };
    let single = about("parked").next().unwrap();
    assert_eq!([&single["channel"], &single["id"]], [&json!("alone"), &json!(id)]);
    assert!(single["reason"].as_str().unwrap().contains("needs {key}"), "{single}");
    for verb in ["parked", "discarded"] {
        let total: u64 = about(verb).map(|line| line["count"].as_u64().unwrap_or(1)).sum();
        assert_eq!(total, 10_001, "{log}");
    }
}
