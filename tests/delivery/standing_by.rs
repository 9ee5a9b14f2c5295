//! A relay leads a sink only while it can deliver to it, or while no other relay can.

use std::process::Command;

use tempfile::TempDir;

use crate::support::{
    Broker, Db, Fault, Hook, Kind, Process, Proxy, assert_in_order, eventually, free_port, scratch,
    setting,
};

/// A Redis with a user for each of two relays, `a` and `b`, whose password is `right`.
struct Redis {
    broker: Broker,
    _process: Process,
    _directory: TempDir,
}

impl Redis {
    async fn start(kind: Kind, db: &Db) -> Self {
        let (port, directory) = (free_port(), scratch());
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
        let process = Process::serve(command.current_dir(&directory), port).await;
        let redis =
            Self { broker: Broker::on(kind, db, port), _process: process, _directory: directory };
        for user in ["a", "b"] {
            redis.call(&format!("ACL SETUSER {user} on >right ~* &* +@all"));
        }
        redis.broker.listen().await;
        redis
    }

    fn call(&self, command: &str) {
        let words = Vec::from_iter(command.split(' '));
        let mut connection = self.broker.redis().get_connection().unwrap();
        redis::cmd(words[0]).arg(&words[1..]).exec(&mut connection).unwrap();
    }

    /// The sink `s`, which logs in with `user:password`.
    fn sink(&self, login: &str) -> String {
        self.broker.sink("s").replace("redis://", &format!("redis://{login}@"))
    }

    /// Starts relays for `a` and `b`, and waits until they share the shards.
    async fn two_relays(&self, db: &Db) -> [Process; 2] {
        let relays = ["a:right", "b:right"].map(|login| db.relay(&self.sink(login)));
        for relay in &relays {
            leads(db, relay, "s", 4).await;
        }
        relays
    }
}

async fn leads(db: &Db, relay: &Process, sink: &str, shards: usize) {
    let pid = relay.id();
    db.until(&format!(
        "SELECT count(*) = {shards} FROM courier.cursors WHERE sink = '{sink}' AND leader LIKE '%:{pid}'"
    ))
    .await;
}

async fn stands_by(db: &Db, relay: &Process) -> String {
    db.status_says(&format!(":{} is standing by", relay.id())).await
}

async fn terms(db: &Db) -> i64 {
    db.value("SELECT sum(term)::bigint FROM courier.cursors WHERE sink = 's'").await
}

#[tokio::test]
async fn a_relay_with_a_wrong_password_takes_no_shard_of_that_sink_until_it_works() {
    let db = Db::new().await;
    let redis = Redis::start(Kind::RedisStreams, &db).await;
    let config = |login| format!("{}[sinks.out]\ntype = 'stdout'", redis.sink(login));
    let healthy = db.relay(&config("a:right"));
    leads(&db, &healthy, "s", 8).await;
    let before = terms(&db).await;
    let broken = db.relay(&config("b:wrong"));
    leads(&db, &broken, "out", 4).await;
    db.publish_many(100, 50).await;
    redis.broker.sees(100).await;
    let status = stands_by(&db, &broken).await;
    assert!(status.contains("cannot deliver to sink \"s\": Redis at"), "{status}");
    assert_eq!(terms(&db).await, before);
    assert_eq!(db.status().await["sinks"][1]["relays"].as_array().unwrap().len(), 2);
    assert!(db.refusal("sinks remove s").await.contains("relay"));

    redis.call("ACL SETUSER b >wrong");
    leads(&db, &broken, "s", 4).await;
    db.status_says("nothing needs attention").await;
    assert_eq!(broken.log().matches("cannot deliver; standing by").count(), 1);
}

#[tokio::test]
async fn a_relay_that_cannot_deliver_leads_only_until_one_that_can_arrives() {
    let db = Db::new().await;
    let redis = Redis::start(Kind::RedisPubSub, &db).await;
    let broken = db.relay(&redis.sink("b:wrong"));
    db.publish_many(100, 50).await;
    leads(&db, &broken, "s", 8).await;
    db.status_says("sink \"s\" is failing").await;
    let healthy = db.relay(&redis.sink("a:right"));
    assert_in_order(&redis.broker.sees(100).await);
    leads(&db, &healthy, "s", 8).await;
    healthy.stop().await;
    leads(&db, &broken, "s", 8).await;
}

#[tokio::test]
async fn a_relay_that_is_cut_off_from_the_broker_does_not_wait_for_its_batch() {
    let db = Db::new().await;
    let mut redis = Redis::start(Kind::RedisStreams, &db).await;
    let healthy = db.relay(&redis.sink("a:right"));
    let proxy = Proxy::to(redis.broker.port).await;
    redis.broker.port = proxy.port;
    let cut_off = db.relay(&format!("relay.drain_timeout = '1h'\n{}", redis.sink("b:right")));
    leads(&db, &healthy, "s", 4).await;
    leads(&db, &cut_off, "s", 4).await;
    proxy.set(Fault::BlackHole);
    db.publish_many(100, 50).await;
    redis.broker.sees(100).await;
    stands_by(&db, &cut_off).await;
    // It did not wait for the sink's own timeout to tell it.
    let log = cut_off.log();
    assert!(log.contains("standing by") && log.contains("no answer within"), "{log}");
    proxy.set(Fault::None);
    leads(&db, &cut_off, "s", 4).await;
    db.publish_many(100, 50).await;
    let seen = redis.broker.sees(200).await;
    assert_eq!(seen.len(), 200);
    assert_in_order(&seen);
}

#[tokio::test]
async fn a_relay_whose_check_passes_but_whose_writes_are_refused_hands_over_and_returns() {
    let db = Db::new().await;
    let redis = Redis::start(Kind::RedisPubSub, &db).await;
    let [_healthy, refused] = redis.two_relays(&db).await;
    redis.call("ACL SETUSER b -publish");
    db.publish_many(100, 50).await;
    redis.broker.sees(100).await;
    refused.logs("cannot deliver; standing by").await;
    redis.call("ACL SETUSER b +publish");
    leads(&db, &refused, "s", 4).await;
    db.publish_many(100, 50).await;
    assert_in_order(&redis.broker.sees(200).await);
}

#[tokio::test]
async fn a_relay_that_may_log_in_but_not_write_skips_nothing_that_another_can_send() {
    for kind in [Kind::RedisPubSub, Kind::RedisStreams] {
        let db = Db::new().await;
        let redis = Redis::start(kind, &db).await;
        redis.call("ACL SETUSER b resetkeys resetchannels ~pgcourier.*");
        let config = |login| redis.sink(login) + "on_reject = 'skip'";
        let (healthy, denied) = (db.relay(&config("a:right")), db.relay(&config("b:right")));
        leads(&db, &healthy, "s", 4).await;
        leads(&db, &denied, "s", 4).await;
        db.publish_many(80, 40).await;
        assert!(stands_by(&db, &denied).await.contains("may not"));
        assert_in_order(&redis.broker.sees(80).await);
        assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 0);
    }
}

#[tokio::test]
async fn a_message_that_no_relay_may_send_is_parked_in_the_end() {
    let db = Db::new().await;
    let redis = Redis::start(Kind::RedisPubSub, &db).await;
    for user in ["a", "b"] {
        redis.call(&format!("ACL SETUSER {user} resetchannels"));
    }
    let relays = redis.two_relays(&db).await;
    db.publish("denied", 1).await;
    db.until("SELECT count(*) = 1 FROM courier.dead_letters").await;
    for relay in &relays {
        leads(&db, relay, "s", 4).await;
    }
}

#[tokio::test]
async fn when_every_relay_is_failing_the_shards_are_still_led() {
    let db = Db::new().await;
    let redis = Redis::start(Kind::RedisStreams, &db).await;
    let relays = redis.two_relays(&db).await;
    for command in ["ACL SETUSER a off", "ACL SETUSER b off", "CLIENT KILL TYPE normal"] {
        redis.call(command);
    }
    db.publish_many(100, 50).await;
    db.until("SELECT count(failure) = 2 FROM courier.relays").await;
    db.until("SELECT count(leader) = 8 AND count(last_error) = 8 FROM courier.cursors").await;
    assert!(!db.status_says("sink \"s\" is failing").await.contains("no relay"));
    redis.call("ACL SETUSER a on");
    redis.call("ACL SETUSER b on");
    assert_eq!(redis.broker.sees(100).await.len(), 100);
    for relay in &relays {
        leads(&db, relay, "s", 4).await;
    }
}

#[tokio::test]
async fn a_shard_that_a_message_has_stopped_is_no_reason_to_step_down() {
    let db = Db::new().await;
    let redis = Redis::start(Kind::RedisPubSub, &db).await;
    let config = redis.sink("a:right").replace("{channel}", "{key}") + "on_reject = 'stop'";
    let relays = [db.relay(&config), db.relay(&config)];
    for relay in &relays {
        leads(&db, relay, "s", 4).await;
    }
    let before = terms(&db).await;
    db.publish("keyless", 1).await;
    eventually("it has been tried for over a second", async || terms(&db).await > before + 5).await;
    assert!(db.value::<bool>("SELECT count(failure) = 0 FROM courier.relays").await);
}

#[tokio::test]
async fn a_relay_whose_webhook_takes_connections_but_never_answers_hands_over() {
    let (db, hook) = (Db::new().await, Hook::start().await);
    let proxy = Proxy::to(hook.endpoint.port).await;
    let relays = [hook.endpoint.port, proxy.port].map(|port| {
        db.relay(&format!(
            "sinks.s = {{ type = 'webhook', url = 'http://127.0.0.1:{port}', timeout = '1s' }}"
        ))
    });
    leads(&db, &relays[1], "s", 4).await;
    db.publish_many(50, 50).await;
    db.drained().await;
    proxy.set(Fault::BlackHole);
    db.publish_many(50, 50).await;
    assert_in_order(&hook.sees(100).await);
    relays[1].logs("standing by").await;
}

#[tokio::test]
async fn a_relay_of_the_release_leads_everything_beside_one_that_stands_by() {
    let db = Db::new().await;
    let redis = Redis::start(Kind::RedisStreams, &db).await;
    let broken = db.relay(&redis.sink("b:wrong"));
    leads(&db, &broken, "s", 8).await;
    let release = || {
        let mut command = Command::new(format!("{}/pgcourier", setting("RELEASE")));
        command.env_clear().env("DATABASE_URL", &db.url);
        Process::spawn(command.args(["run", "--config", &db.file(redis.sink("a:right"))]))
    };
    let first = release();
    leads(&db, &first, "s", 8).await;
    // As it starts, this one deletes the row of the relay that stands by.
    let second = release();
    leads(&db, &second, "s", 4).await;
    stands_by(&db, &broken).await;
    db.publish_many(100, 50).await;
    redis.broker.sees(100).await;
}
