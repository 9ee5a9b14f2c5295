//! Redis when it is full, far away, partly down, or refusing one message.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::redis::Redis;
use crate::support::{
    Broker, Db, Fault, Kind, Process, assert_in_order, eventually, first_deliveries, on_sinks,
    setting,
};

on_sinks!(an_unknown_error_parks_only_its_message: redis_pubsub, redis_streams);

/// A proxy that passes each command through `edit`, and hangs up if that returns false.
async fn editing_proxy(server: u16, edit: fn(&mut Vec<String>) -> bool) -> u16 {
    async fn length(from: &mut (impl AsyncBufReadExt + Unpin)) -> Option<usize> {
        let mut line = String::new();
        from.read_line(&mut line).await.ok()?;
        line.get(1..)?.trim_end().parse().ok()
    }
    let serve = move |client: TcpStream| async move {
        let server = TcpStream::connect(("127.0.0.1", server)).await.ok()?;
        let ((from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.into_split(), server.into_split());
        tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        let mut from_client = BufReader::new(from_client);
        loop {
            let mut words = Vec::new();
            for _ in 0..length(&mut from_client).await? {
                let mut word = vec![0; length(&mut from_client).await? + 2];
                from_client.read_exact(&mut word).await.ok()?;
                word.truncate(word.len() - 2);
                words.push(word);
            }
            let original =
                Vec::<String>::from_iter(words.iter().map(|it| String::from_utf8_lossy(it).into()));
            let mut edited = original.clone();
            if !edit(&mut edited) {
                return Some(());
            }
            if edited != original {
                words = edited.into_iter().map(String::into_bytes).collect();
            }
            let command = redis::Cmd::new().arg(words).get_packed_command();
            to_server.write_all(&command).await.ok()?;
        }
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client));
        }
    });
    port
}

#[tokio::test]
async fn pubsub_delivers_in_order_at_maxmemory() {
    for program in setting("REDIS_SERVERS").split(':') {
        let (db, redis) = (Db::with_one_shard().await, Redis::run(program, &[], "").await);
        let broker = Broker::on(Kind::RedisPubSub, &db, redis.port);
        broker.listen().await;
        redis.call(&format!("ACL SETUSER relay on >pw &{}.c:* +@all", broker.prefix)).await;
        redis.call("CONFIG SET maxmemory 1").await;
        db.publish("denied", 1).await;
        db.publish_many(600, 3).await;
        let _relay = db.relay(&broker.sink("s").replace("redis://", "redis://relay:pw@"));
        broker.sees(600).await;
        db.until("SELECT array_agg(channel) = '{denied}' FROM courier.dead_letters").await;
        let seen = broker.seen().await;
        assert_eq!(seen.len(), 600, "{program}");
        assert_in_order(&seen);
    }
}

#[tokio::test]
async fn pubsub_works_behind_a_proxy_that_refuses_multi_and_hangs_up_on_role() {
    let db = Db::new().await;
    let mut broker = Broker::new(Kind::RedisPubSub, &db).await;
    broker.port = editing_proxy(broker.port, |words| {
        if words[0] == "MULTI" {
            words[0] = "UNHEARD-OF".into();
        }
        !["ROLE", "HELLO", "INFO"].contains(&&*words[0])
    })
    .await;
    db.publish_many(200, 5).await;
    let _relay = db.relay(&broker.sink("s"));
    db.drained().await;
    let seen = broker.sees(200).await;
    assert_eq!(seen.len(), 200);
    assert_in_order(&seen);
}

/// The refused message is not the first of its channel, and a later one must wait for it.
async fn an_unknown_error_parks_only_its_message(kind: Kind) {
    let db = Db::with_one_shard().await;
    let mut broker = Broker::new(kind, &db).await;
    broker.port = editing_proxy(broker.port, |words| {
        if words.iter().any(|word| word.contains("poison")) {
            *words = vec!["GET".into()];
        }
        true
    })
    .await;
    db.publish("bad", 1).await;
    db.exec(r#"SELECT courier.publish('bad', '"poison"')"#).await;
    db.publish("bad", 3).await;
    db.publish_many(50, 5).await;
    let relay = db.relay(&broker.sink("s"));
    broker.sees(51).await;
    let count = 51 + publish_until_one_is_parked(&db).await;
    relay.logs("wrong number of arguments").await;
    let seen = broker.sees(count).await;
    assert_eq!(seen.iter().filter(|message| message.channel == "bad").count(), 1);
    assert_eq!(seen.len(), count);
    assert_in_order(&seen);
}

/// A message is blamed only while others succeed. Returns how many were published.
async fn publish_until_one_is_parked(db: &Db) -> usize {
    let mut count = 0;
    eventually("a message is parked", async || {
        db.publish("other", 1).await;
        count += 1;
        db.value("SELECT EXISTS (SELECT FROM courier.dead_letters)").await
    })
    .await;
    count
}

/// XADD fails on a stream that has used the highest ID, after the script has added other entries.
#[tokio::test]
async fn streams_store_once_when_a_script_fails_halfway() {
    for program in setting("REDIS_SERVERS").split(':') {
        let (db, redis) = (Db::with_one_shard().await, Redis::run(program, &[], "").await);
        let broker = Broker::on(Kind::RedisStreams, &db, redis.port);
        let key = format!("{}.bad", broker.prefix);
        redis.call(&format!("XADD {key} MAXLEN 0 {0}-{0} f v", u64::MAX)).await;
        db.publish_many(10, 5).await;
        db.publish("bad", 1).await;
        db.publish_many(10, 5).await;
        // The first relay stops at the refusal, so the second must learn from Redis what was added.
        let first = db.relay(&(broker.sink("s") + "on_reject = 'stop'"));
        first.logs("exhausted the last possible ID").await;
        drop(first);
        assert_eq!(broker.seen().await.len(), 10, "{program}");
        let _second = db.relay(&broker.sink("s"));
        let count = 20 + publish_until_one_is_parked(&db).await;
        redis.call(&format!("DEL {key}")).await;
        db.until("NOT EXISTS (SELECT FROM courier.dead_letters)").await;
        let seen = broker.sees(count + 1).await;
        assert_eq!(seen.len(), count + 1, "{program}");
        assert_in_order(&seen);
    }
}

async fn publish_large(db: &Db, bytes: usize) {
    db.exec(&format!("SELECT courier.publish('large', to_jsonb(repeat('x', {bytes})))")).await;
}

/// Sends a message that takes over ten seconds, as a user who may run `commands`.
async fn send_slowly(kind: Kind, commands: &str, bytes: usize, rate: u64) {
    let (db, redis) = (Db::new().await, Redis::start("").await);
    redis.call(&format!("ACL SETUSER relay on >pw ~* &* {commands}")).await;
    let mut broker = Broker::on(kind, &db, redis.port);
    broker.listen().await;
    let (proxy, _guard) = broker.behind_proxy().await;
    proxy.set(Fault::Throttle(rate));
    let _relay = db.relay(&broker.sink("s").replace("redis://", "redis://relay:pw@"));
    publish_large(&db, bytes).await;
    eventually("it is on its way", async || proxy.request_bytes() > 200_000).await;
    db.exec(
        "SELECT courier.publish(channel, '1') FROM (
             SELECT 'c:' || n AS channel FROM generate_series(1, 100) AS n) AS channels
         WHERE courier.shard_of(channel) <> courier.shard_of('large') LIMIT 20",
    )
    .await;
    let seen = broker.sees(20).await;
    assert!(seen.iter().all(|message| message.channel != "large"), "{kind:?}: the others waited");
    db.drained().await;
    assert_eq!(broker.sees(21).await.len(), 21, "{kind:?}");
    assert!(proxy.request_bytes() < bytes + 200_000, "{kind:?}: it was sent again");
}

async fn lose_the_connection_while_sending() {
    let (db, redis) = (Db::new().await, Redis::start("").await);
    let mut broker = Broker::on(Kind::RedisStreams, &db, redis.port);
    let (proxy, _guard) = broker.behind_proxy().await;
    proxy.set(Fault::Throttle(1_000_000));
    let _relay = db.relay(&broker.sink("s"));
    publish_large(&db, 12 << 20).await;
    eventually("it is on its way", async || proxy.request_bytes() > 200_000).await;
    proxy.set(Fault::BlackHole);
    let lost = Instant::now();
    db.until(
        "SELECT last_error LIKE '%timed out%' FROM courier.cursors
         WHERE shard = courier.shard_of('large')",
    )
    .await;
    assert!(lost.elapsed() < Duration::from_secs(25), "it took {:?}", lost.elapsed());
    proxy.set(Fault::None);
    db.drained().await;
    assert_eq!(broker.seen().await.len(), 1);
}

/// The cases mostly wait, so they run side by side.
#[tokio::test(flavor = "multi_thread")]
async fn a_large_message_times_out_only_without_progress_and_blocks_no_other_shard() {
    tokio::join!(
        send_slowly(Kind::RedisPubSub, "+publish +multi +exec", 12 << 20, 1_000_000),
        send_slowly(Kind::RedisStreams, "+@all", 12 << 20, 1_000_000),
        // This link is slower than the relay assumes, so only Redis's word keeps the request going.
        send_slowly(Kind::RedisPubSub, "+@all", 1_500_000, 100_000),
        lose_the_connection_while_sending(),
    );
}

/// `a` is in slot 15495, `b` in 3300 and `c` in 7365.
#[tokio::test]
async fn a_cluster_node_that_hangs_or_a_slot_without_a_node_delays_only_its_channels() {
    let db = Db::with_one_shard().await;
    let settings = "cluster-require-full-coverage no\ncluster-node-timeout 120000";
    let nodes = Redis::cluster(&["0 7000", "8000 16383"], settings).await;
    let (healthy, frozen) = (&nodes[0], &nodes[1]);
    let (on_a, on_b) =
        (frozen.subscribe_sharded(&["a"]).await, healthy.subscribe_sharded(&["b"]).await);
    let urls = format!("{:?}", [frozen.url(), healthy.url()]);
    let relay =
        db.relay(&format!("[sinks.s]\ntype = 'redis-pubsub'\nurl = {urls}\ncluster = true"));
    db.publish("a", 0).await;
    db.drained().await;

    frozen.process.signal(Signal::SIGSTOP);
    let began = Instant::now();
    for n in 1..=5 {
        for channel in ["a", "c", "b"] {
            db.publish(channel, n).await;
        }
        eventually("b has it", async || on_b().len() == n as usize).await;
    }
    assert!(began.elapsed() < Duration::from_secs(9), "b took {:?}", began.elapsed());
    db.status_says("no reply yet").await;
    frozen.process.signal(Signal::SIGCONT);
    eventually("a has them", async || first_deliveries(&on_a()).len() == 6).await;
    assert_in_order(&on_a());

    db.status_says("has the hash slot").await;
    healthy.call("CLUSTER ADDSLOTSRANGE 7001 7999").await;
    db.drained().await;
    assert!(!relay.log().contains("parked"), "{}", relay.log());
}

/// An open transaction keeps every later gap in the cursor. Here each message leaves one, as if a
/// rollback had come before it, and numbers as large as after a reshard make the gaps long to write.
#[tokio::test]
async fn a_cursor_over_the_bulk_limit_stops_nothing_and_the_release_can_take_turns() {
    let db = Db::with_one_shard().await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    let run_release = async || {
        let mut command = Command::new(format!("{}/pgcourier", setting("RELEASE")));
        command.env_clear().env("DATABASE_URL", &db.url);
        let release = Process::spawn(command.args(["run", "--config", &db.file(broker.sink("s"))]));
        db.publish_many(10, 5).await;
        db.drained().await;
        assert!(!release.stop().await.log().contains("does not fit"));
    };
    run_release().await;
    db.exec(
        "DO $$ BEGIN EXECUTE format('ALTER SEQUENCE %s INCREMENT 2 RESTART 100000000000000',
                                    courier.sequence_of(0)); END $$",
    )
    .await;
    let open = db.begin("SELECT courier.publish('slow', '1')").await;
    db.publish_many(33_000, 5).await;
    let relay = db.relay(&broker.sink("s"));
    db.drained().await;
    relay.stop().await;
    let relay = db.relay(&broker.sink("s"));
    db.publish_many(10, 5).await;
    db.drained().await;
    open.batch_execute("COMMIT").await.unwrap();
    db.until("SELECT isempty(holes) FROM courier.cursors").await;
    db.publish_many(10, 5).await;
    db.drained().await;
    assert!(!relay.stop().await.log().contains("does not fit"));
    run_release().await;
    let seen = broker.seen().await;
    assert_eq!(seen.len(), 33_041);
    assert_in_order(&seen);
}
