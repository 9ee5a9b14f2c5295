//! The relay's share of the server's lock table and connections, and of its own machine's memory.

use std::process::Command;

use crate::sinks::redis::Redis;
use crate::support::{Cluster, Db, Fault, Mode, Process, Proxy, built, in_both_modes};

fn stdout_sinks(prefix: &str, count: usize) -> String {
    String::from_iter((0..count).map(|n| format!("sinks.{prefix}{n}.type = 'stdout'\n")))
}

#[tokio::test]
async fn the_relays_take_no_more_than_half_of_the_lock_table() {
    let cluster = Cluster::start("max_connections = 25");
    let db = Db::create(cluster.port, Some(cluster)).await;
    let many = format!("database.shards = 256\n{}", stdout_sinks("a", 25));
    let log = db.relay(&many).ends_with(1).await.log();
    assert!(log.contains("6450 locks") && log.contains("max_locks_per_transaction = 517"), "{log}");
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.sinks").await, 0);
    let doctor = db.command(&["doctor", "--config", &db.file(&many)]).ends_with(1).await.output();
    assert!(doctor.contains("fail  lock table"), "{doctor}");

    let first = db.relay(&stdout_sinks("a", 2));
    db.led_in(Mode::Polling, &first).await;
    let log = db.relay(&stdout_sinks("b", 2)).ends_with(1).await.log();
    assert!(log.contains("may take only 800"), "{log}");
    db.relay(&stdout_sinks("a", 2)).logs("relaying").await;
}

#[tokio::test]
async fn a_reshard_that_would_take_more_is_refused() {
    let db = Db::alone("max_connections = 25").await;
    let relay = db.relay(&stdout_sinks("a", 4));
    db.led_in(Mode::Polling, &relay).await;
    assert!(db.refusal("reshard 256").await.contains("max_locks_per_transaction"));
    db.run("reshard 16").await;
}

#[tokio::test]
async fn large_rows_are_delivered_while_the_server_takes_no_new_connection() {
    let db = Db::alone("").await;
    let _relay = db.relay_in(Mode::Polling).await;
    db.publish("first", 1).await;
    db.sees(1).await;
    let admin = db.connect_as("admin").await;
    admin.batch_execute("ALTER ROLE app CONNECTION LIMIT 1").await.unwrap();
    db.exec("SELECT courier.publish('c' || n, to_jsonb(repeat('x', 3 << 20))) FROM generate_series(1, 12) n").await;
    db.publish_many(100, 20).await;
    db.drained().await;
    assert_eq!(db.seen().len(), 113);
}

fn redis_sink(name: &str, kind: &str, port: u16) -> String {
    format!("sinks.{name} = {{ type = '{kind}', url = 'redis://127.0.0.1:{port}' }}\n")
}

fn largest_messages(count: usize) -> String {
    format!(
        "SELECT courier.publish('c' || n, payload) FROM generate_series(1, {count}) n, to_jsonb(repeat('x', (16 << 20) - 2)) payload"
    )
}

fn delivered(sinks: &str, count: usize) -> String {
    format!("SELECT sum(delivered) >= {count} FROM courier.cursors WHERE sink ~ '{sinks}'")
}

in_both_modes!(the_largest_messages_fit_in_the_shipped_memory_limit);

async fn the_largest_messages_fit_in_the_shipped_memory_limit(mode: Mode) {
    let db = Db::for_large_values().await;
    let server = Redis::start("save \"\"").await;
    let port = server.port;
    let sinks = (0..6)
        .map(|n| redis_sink(&format!("r{n}"), ["redis-pubsub", "redis-streams"][n / 5], port));
    let config = format!(
        "source.mode = '{}'\n{}{}",
        mode.name(),
        String::from_iter(sinks),
        stdout_sinks("o", 2)
    );
    // The kernel refuses any allocation past this limit, even of memory that is never touched, such as
    // the spare half of the replication connection's buffer.
    let mut command = Command::new("prlimit");
    let megabytes = if mode == Mode::Logical { 256 + 32 } else { 256 };
    command.arg(format!("--data={}", megabytes << 20)).arg(built("pgcourier"));
    command
        .args(["run", "--config", &db.file(config), "--database", &db.url])
        .env("TOKIO_WORKER_THREADS", "2");
    // Otherwise jemalloc keeps addresses mapped after it has given their memory back.
    command.env("MALLOC_CONF", "retain:false");
    let relay = Process::spawn_into(&mut command, Some("/dev/null".as_ref()));
    db.led_in(mode, &relay).await;
    db.exec(&largest_messages(6)).await;
    for step in 1..=8 {
        db.until(&delivered(".", 6 * step)).await;
    }
    eprintln!("{} MB", relay.peak_memory());
    assert!(relay.peak_memory() < 256, "{} MB", relay.peak_memory());
    relay.stop().await;
}

#[tokio::test]
async fn broken_sinks_do_not_keep_the_memory_for_large_messages() {
    let db = Db::for_large_values().await;
    let server = Redis::start("save \"\"").await;
    let port = server.port;
    let link = Proxy::to(port).await;
    let broken = ["a", "b", "c"].map(|name| redis_sink(name, "redis-pubsub", link.port)).concat();
    let broken = broken.replace(" }", ", on_reject = 'stop' }");
    let relay = db.relay(&(broken + &redis_sink("healthy", "redis-pubsub", port)));
    db.led_in(Mode::Polling, &relay).await;
    link.set(Fault::Down);
    db.exec(&largest_messages(4)).await;
    db.until(&delivered("healthy", 4)).await;
    link.set(Fault::None);
    db.drained().await;
}
