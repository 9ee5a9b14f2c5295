//! Changing the number of shards under load.

use std::cell::Cell;

use futures_util::future::join_all;

use crate::support::{Broker, Db, Kind, Mode, assert_in_order, in_both_modes};

in_both_modes!(resharding_under_load_loses_and_reorders_nothing);

async fn resharding_under_load_loses_and_reorders_nothing(mode: Mode) {
    let db = Db::alone("").await;
    let (once, late) =
        (Broker::new(Kind::RedisStreams, &db).await, Broker::new(Kind::RedisPubSub, &db).await);
    let config = mode.to_stdout() + &once.sink("once");
    let (_relays, done) = ([db.relay(&config), db.relay(&config)], Cell::new(false));
    let write = async |isolation| {
        let client = db.connect().await;
        while !done.get() {
            let channel = format!("{isolation}:{}", fastrand::u8(..20));
            let sql = format!(
                "BEGIN ISOLATION LEVEL {isolation}; SELECT pg_sleep(0.004); SELECT courier.publish('{channel}', '1'); COMMIT"
            );
            client.batch_execute(&sql).await.unwrap();
        }
    };
    let reshard = async {
        for count in [13, 3, 8] {
            db.until(&format!("SELECT count(*) = 2 * courier.shards_ever() FROM courier.cursors WHERE feed = '{}'", mode.name())).await;
            db.run(&format!("reshard {count}")).await;
            db.until("SELECT count(*) > 200 FROM courier.stream WHERE seq >> 48 = courier.era()")
                .await;
        }
        done.set(true);
    };
    tokio::join!(join_all(["READ COMMITTED", "REPEATABLE READ"].map(write)), reshard);
    let misplaced = "SELECT count(*) FROM courier.stream WHERE seq >> 48 = 3 AND shard <> courier.shard_of(channel)";
    assert_eq!(db.value::<i64>(misplaced).await, 0);
    // A sink that starts now has four shard-map versions to go through.
    let _third = db.relay(&late.sink("late"));
    let total = db.value::<i64>("SELECT count(*) FROM courier.stream").await as usize;
    for seen in [db.sees(total).await, once.sees(total).await, late.sees(total).await] {
        assert_in_order(&seen);
        assert_eq!(seen.len(), total);
    }
    db.drained().await;
    db.run("replay out --from earliest").await;
    let seen = db.seen();
    assert_eq!(seen.len(), 2 * total);
    assert_in_order(&seen[total..]);
    assert_eq!(db.status().await["sinks"][0]["shards"].as_array().unwrap().len(), 8);
}

#[tokio::test]
async fn reshard_gives_up_cleanly() {
    let db = Db::new().await;
    let slow = db.begin("SELECT courier.publish('slow', '1')").await;
    assert!(db.refusal("reshard 16 --timeout 1s").await.contains("stays open"));
    slow.batch_execute("COMMIT; SELECT courier.register_sink('away', false, NULL, NULL, NULL)")
        .await
        .unwrap();
    db.exec("UPDATE courier.stream SET created_at = created_at - interval '5 seconds'").await;
    assert!(db.refusal("reshard 16 --timeout 0s").await.contains("sink away has not drained"));
    assert!(
        db.value::<bool>(
            "SELECT (courier.shard_count(), courier.shards_ever(), courier.era()) = (8, 8, 0)"
        )
        .await
    );
    db.command(&["reshard", "257"]).ends_with(2).await;
}

#[tokio::test]
async fn a_channel_that_is_held_across_reshards_holds_only_itself() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::Nats, &db).await;
    let _relay = db.relay(&broker.sink("s").replace("{channel}", "{key}"));
    db.publish("held", 0).await;
    for (n, count) in [(1, 3), (2, 5), (3, 8)] {
        db.run(&format!("reshard {count}")).await;
        db.exec(&format!("SELECT courier.publish(name, '{n}', key => 'k') FROM unnest('{{held,free}}'::text[]) name")).await;
        db.drained().await;
        assert!(broker.sees(n).await.iter().all(|seen| seen.channel == "free"));
    }
    assert!(db.value::<bool>("SELECT count(DISTINCT shard) > 1 FROM courier.dead_letters").await);
    db.run("dead-letters discard --all").await;
    assert!(broker.sees(6).await[3..].iter().map(|seen| seen.n()).eq(1..=3));
}

/// The relay died between the broker's commit of a replay's last rows and its own checkpoint.
#[tokio::test]
async fn a_checkpoint_that_is_behind_the_brokers_does_not_hold_up_the_new_shard_map() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    db.publish_many(10, 1).await;
    let relay = db.relay(&broker.sink("s"));
    db.drained().await;
    db.run("reshard 2").await;
    drop(relay);
    db.until("SELECT count(*) = 0 FROM courier.advisory_locks").await;
    db.exec("UPDATE courier.cursors SET holes = int8multirange(int8range(highest - 3, highest)) WHERE shard = 0").await;
    db.exec("SELECT courier.publish('c:0', to_jsonb(n)) FROM generate_series(11, 20) n").await;
    let _relay = db.relay(&broker.sink("s"));
    db.drained().await;
    assert!(broker.sees(20).await.iter().map(|seen| seen.n()).eq(1..=20));
}
