//! Restoring a dump in place, mostly under a relay that keeps running.

use std::collections::HashSet;

use futures_util::future::join_all;
use nix::sys::signal::Signal;

use crate::support::{
    Broker, Db, Dump, Kind, Mode, Process, Seen, eventually, first_deliveries, in_both_modes,
    pg_command,
};

in_both_modes!(
    every_sink_gets_what_is_published_after_a_restore,
    tables_that_are_emptied_and_loaded_again_are_noticed,
    a_schema_that_is_dropped_and_installed_again_is_noticed,
);

const AT_ONCE: [&str; 2] = ["--clean", "--single-transaction"];

/// Asserts that the stream's messages arrived, and in order.
async fn assert_stream_arrived(db: &Db, seen: &[Seen]) {
    let stream: Vec<String> =
        db.value("SELECT array_agg(id::text ORDER BY seq) FROM courier.stream").await;
    let wanted: HashSet<_> = stream.iter().collect();
    let arrived = first_deliveries(seen).into_iter().map(|message| &message.id);
    assert_eq!(Vec::from_iter(arrived.filter(|id| wanted.contains(id))), Vec::from_iter(&stream));
}

/// Stops the relay at a moment when it holds no lock on a table.
async fn freeze(db: &Db, relay: &Process) {
    eventually("the relay is frozen between statements", async || {
        relay.signal(Signal::SIGCONT);
        db.exec("SELECT pg_sleep(0.01)").await;
        relay.signal(Signal::SIGSTOP);
        let locks = "SELECT count(*) FROM pg_locks, pg_sleep(0.05) WHERE locktype = 'relation' AND pid <> pg_backend_pid()";
        db.value::<i64>(locks).await == 0
    })
    .await;
}

async fn every_sink_gets_what_is_published_after_a_restore(mode: Mode) {
    use Kind::*;
    let db = Db::alone_with_one_shard().await;
    let kinds = [Stdout, RedisPubSub, RedisStreams, Nats, JetStream, Kafka, KafkaOnce];
    let brokers = join_all(kinds.map(|kind| Broker::new(kind, &db))).await;
    let sinks =
        String::from_iter(brokers.iter().map(|broker| broker.sink(&format!("{:?}", broker.kind))));
    let config = format!("source.mode = '{}'\nrelay.lease = '60s'\n{sinks}", mode.name());
    let mut relay = db.relay(&config);
    db.led_in(mode, &relay).await;
    let id: String = db.value("SELECT id::text FROM courier.installation").await;
    let mut total = 0;
    for way in ["unseen", "at once", "step by step", "in parallel", "stopped"] {
        db.led_in(mode, &relay).await;
        let dump = Dump::of(&db).await;
        db.publish_many(100, 1).await;
        db.drained().await;
        match way {
            // The relay wakes up to tables that have passed its cursors again.
            "unseen" => freeze(&db, &relay).await,
            "stopped" => relay = relay.stop().await,
            _ => {}
        }
        let options: &[&str] = match way {
            "step by step" => &["--clean"],
            "in parallel" => &["--clean", "--jobs=3"],
            _ => &AT_ONCE,
        };
        dump.restore(&db, options).await;
        db.publish_many(150, 1).await;
        match way {
            "stopped" => relay = db.relay(&config),
            _ => relay.signal(Signal::SIGCONT),
        }
        total += 250;
        for broker in &brokers {
            let seen = broker.sees(total).await;
            assert_stream_arrived(&db, &seen).await;
            assert!(seen.len() == total || !broker.kind.stores_once(), "{way}: {:?}", broker.kind);
        }
        db.drained().await;
    }
    assert_eq!(db.value::<String>("SELECT id::text FROM courier.installation").await, id);
}

async fn tables_that_are_emptied_and_loaded_again_are_noticed(mode: Mode) {
    let db = Db::alone_with_one_shard().await;
    let relay = db.relay_in(mode).await;
    let dump = Dump::of(&db).await;
    db.publish_many(100, 1).await;
    db.drained().await;
    db.exec(
        "DO $$ BEGIN EXECUTE (SELECT 'TRUNCATE ' || string_agg('courier.' || tablename, ', ')
                              FROM pg_tables WHERE schemaname = 'courier'); END $$",
    )
    .await;
    dump.restore(&db, &["--data-only", "--disable-triggers"]).await;
    db.publish_many(150, 1).await;
    assert_stream_arrived(&db, &db.sees(250).await).await;
    db.led_in(mode, &relay).await;
}

/// The sink loses its cursors, and must not start at the latest message a second time.
async fn a_schema_that_is_dropped_and_installed_again_is_noticed(mode: Mode) {
    let db = Db::alone_with_one_shard().await;
    let relay =
        db.relay(&format!("database.migrate = false\n{}start = 'latest'", mode.to_stdout()));
    db.led_in(mode, &relay).await;
    db.publish_many(100, 1).await;
    db.drained().await;
    freeze(&db, &relay).await;
    db.exec("DROP SCHEMA courier CASCADE").await;
    relay.signal(Signal::SIGCONT);
    relay.logs("failing").await;
    let install =
        db.run(&format!("migrate --print --config {}", db.file("database.shards = 1"))).await;
    db.exec(&format!(
        "{install}; SELECT courier.publish('c', to_jsonb(n)) FROM generate_series(1, 150) n"
    ))
    .await;
    assert_stream_arrived(&db, &db.sees(250).await).await;
    db.led_in(mode, &relay).await;
}

#[tokio::test]
async fn a_relay_installs_the_schema_again_if_nobody_restores_it() {
    let db = Db::alone_with_one_shard().await;
    let relay = db.relay_in(Mode::Polling).await;
    freeze(&db, &relay).await;
    db.exec("DROP SCHEMA courier CASCADE").await;
    relay.signal(Signal::SIGCONT);
    db.until("to_regclass('courier.stream') IS NOT NULL").await;
    db.publish("a", 1).await;
    db.sees(1).await;
}

/// psql cannot be told from any other client, so only the state of the schema shows the restore.
#[tokio::test]
async fn a_relay_that_starts_during_a_restore_waits_for_its_end() {
    let db = Db::with_one_shard().await;
    let relay = db.relay_in(Mode::Polling).await;
    db.publish_many(10, 1).await;
    db.drained().await;
    relay.stop().await;
    let dump = Dump::of(&db).await;
    db.exec("DROP SCHEMA courier CASCADE").await;
    for section in ["pre-data", "data", "post-data"] {
        let script = db.file("");
        let mut to_script = pg_command("pg_restore");
        Process::spawn(to_script.args(["--section", section, "-f", &script, &dump.path]))
            .ends_with(0)
            .await;
        let psql = [&db.url, "-v", "ON_ERROR_STOP=1", "-f", &script];
        let relay = (section != "pre-data").then(|| db.relay(&Mode::Polling.to_stdout()));
        if let Some(relay) = &relay {
            relay.logs("waiting for a restore").await;
        }
        Process::spawn(pg_command("psql").args(psql)).ends_with(0).await;
        if section == "post-data" {
            db.publish_many(10, 1).await;
            assert_eq!(db.sees(20).await.len(), 20);
        }
    }
}

/// As when a leader's request waits for the restore's locks, and then finds its own term again.
#[tokio::test]
async fn a_session_from_before_a_restore_cannot_change_a_cursor() {
    let db = Db::with_one_shard().await;
    db.exec(
        "SELECT courier.register_sink('out', false, NULL, NULL, NULL), courier.publish('a', '1')",
    )
    .await;
    let leader = db.connect().await;
    let begin = "SELECT set_config('pgcourier.tables_version', courier.tables_version(), false)";
    leader.batch_execute(begin).await.unwrap();
    Dump::of(&db).await.restore(&db, &AT_ONCE).await;
    for call in [
        "begin_term('out', 0::smallint, 'me', 0, false)",
        "park('out', 0::smallint, 0, '{1}', '{t}', '{refused}', '{t}', NULL)",
        "settle_letters('out', 0::smallint, 0, '{1}', true, '{}', '{}', '{}', '{}')",
    ] {
        let error = leader.batch_execute(&format!("SELECT courier.{call}")).await.unwrap_err();
        assert!(error.as_db_error().unwrap().message().contains("were replaced"), "{error:?}");
    }
}

#[tokio::test]
async fn tail_ends_at_a_restore() {
    let db = Db::alone_with_one_shard().await;
    let dump = Dump::of(&db).await;
    db.publish_many(10, 1).await;
    let tail = db.command(&["tail"]);
    tail.logs("following").await;
    freeze(&db, &tail).await;
    dump.restore(&db, &AT_ONCE).await;
    tail.signal(Signal::SIGCONT);
    assert!(tail.ends_with(1).await.log().contains("were replaced"));
}

#[tokio::test]
async fn captures_go_on_after_a_restore_or_say_how_to() {
    let db = Db::alone_with_one_shard().await;
    for (table, via) in [("by_trigger", "trigger"), ("by_wal", "logical")] {
        db.exec(&format!(
            "CREATE TABLE {table} (id integer PRIMARY KEY); INSERT INTO {table} VALUES (1)"
        ))
        .await;
        db.run(&format!("capture add {table} --via {via}")).await;
    }
    let relay = db.relay_in(Mode::Polling).await;
    let dump = Dump::of(&db).await;
    freeze(&db, &relay).await;
    dump.restore(&db, &AT_ONCE).await;
    relay.signal(Signal::SIGCONT);
    db.exec("INSERT INTO by_trigger VALUES (2); INSERT INTO by_wal VALUES (2)").await;
    assert_eq!(db.sees(1).await[0].channel, "public.by_trigger:2");
    let status = db.status_says("its replication slot is lost").await;
    db.run(status.split("run: pgcourier ").nth(1).unwrap().lines().next().unwrap()).await;
    db.sees(3).await;
    db.exec("INSERT INTO by_wal VALUES (3)").await;
    assert_eq!(db.sees(4).await.last().unwrap().channel, "public.by_wal:3");
}
