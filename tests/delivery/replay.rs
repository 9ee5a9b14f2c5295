//! Sending rows again, while relays run.

use crate::support::{Broker, Db, Kind, Mode, Seen, eventually, on_sinks};

on_sinks!(no_deduplication_swallows_a_replay: stdout, redis_streams, jetstream, kafka_once);

async fn payloads(broker: &Broker, channel: &str, count: usize) -> Vec<i64> {
    let mut found = Vec::new();
    eventually(&format!("{count} on {channel}"), async || {
        found = broker
            .seen()
            .await
            .iter()
            .filter(|seen| seen.channel == channel)
            .map(Seen::n)
            .collect();
        found.len() >= count
    })
    .await;
    found
}

async fn no_deduplication_swallows_a_replay(kind: Kind) {
    let db = Db::new().await;
    let broker = Broker::new(kind, &db).await;
    let _relays = [db.relay(&broker.sink("s")), db.relay(&broker.sink("s"))];
    db.until("SELECT count(DISTINCT leader) = 2 AND count(leader) = 8 FROM courier.cursors").await;
    let mut times = Vec::new();
    for n in 1..=4 {
        times.push(db.value::<String>("SELECT to_jsonb(clock_timestamp()) #>> '{}'").await);
        db.exec(&format!(
            "SELECT courier.publish(name, '{n}') FROM unnest('{{a:1,b:1}}'::text[]) name"
        ))
        .await;
    }
    broker.sees(8).await;
    db.run(&format!("replay s --from {} --to {} --channel a:*", times[1], times[3])).await;
    db.publish("a:1", 5).await;
    assert_eq!(payloads(&broker, "a:1", 7).await, [1, 2, 3, 4, 2, 3, 5]);
    db.run("replay s --from earliest").await;
    assert_eq!(payloads(&broker, "a:1", 12).await[7..], [1, 2, 3, 4, 5]);
    assert_eq!(payloads(&broker, "b:1", 8).await, [1, 2, 3, 4, 1, 2, 3, 4]);
}

#[tokio::test]
async fn a_replay_waits_for_a_relay_and_passes_over_nothing_that_is_pending() {
    let db = Db::new().await;
    db.exec("SELECT courier.publish('a', '1'), courier.publish('b', '2')").await;
    let relay = db.relay(&Mode::Polling.to_stdout());
    db.drained().await;
    relay.stop().await;
    db.publish("b", 3).await;
    assert!(db.run("replay out --from 1h").await.contains("when a relay runs"));
    assert!(db.refusal("replay out --from 1h").await.contains("--cancel"));
    db.run("replay out --cancel").await;
    db.run("replay out --from earliest --channel a").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.status_says("nothing needs attention").await;
    db.drained().await;
    let mut seen = Vec::from_iter(db.seen().iter().map(Seen::n));
    seen.sort();
    assert_eq!(seen, [1, 1, 2, 3]);
    db.command(&["replay", "out", "--from", "2020-01-01 10:00"]).ends_with(2).await;
}

#[tokio::test]
async fn a_finished_replay_does_not_filter_a_row_that_is_pending_again() {
    let db = Db::with_one_shard().await;
    db.exec(
        "SELECT courier.publish('a', '1'), courier.publish('b', '2'), courier.publish('a', '3')",
    )
    .await;
    let relay = db.relay(&Mode::Polling.to_stdout());
    db.drained().await;
    db.run("replay out --from earliest --channel a").await;
    db.drained().await;
    relay.stop().await;
    db.exec("UPDATE courier.cursors SET holes = '{[2,3)}'").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.drained().await;
    assert_eq!(Vec::from_iter(db.seen().iter().map(Seen::n)), [1, 2, 3, 1, 3, 2]);
}

#[tokio::test]
async fn a_replay_does_not_bring_back_a_discarded_message() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    let needs_a_key = broker.sink("s").replace("{channel}", "{channel}.{key}");
    let relay = db.relay(&needs_a_key);
    db.exec("SELECT courier.publish('a', '1'), courier.publish('a', '2', key => 'k')").await;
    db.until("SELECT count(*) = 2 FROM courier.dead_letters").await;
    db.run("dead-letters discard --all").await;
    db.until("SELECT count(*) = 0 FROM courier.dead_letters").await;
    relay.stop().await;
    let relay = db.relay(&broker.sink("s"));
    db.until("SELECT leader IS NOT NULL FROM courier.cursors").await;
    db.run("replay s --from earliest").await;
    db.drained().await;
    assert_eq!(payloads(&broker, "a", 2).await, [2, 2]);
    relay.stop().await;

    assert!(!db.value::<bool>("SELECT courier.prune_discards()").await);
    db.exec("DELETE FROM courier.stream WHERE seq = 1").await;
    assert!(db.value::<bool>("SELECT courier.prune_discards()").await);
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.discards").await, 0);
}
