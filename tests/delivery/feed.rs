//! What the feed promises, by polling and on the WAL.

use std::io::BufRead;

use crate::support::{Db, Mode, assert_in_order, eventually, in_both_modes};

in_both_modes!(
    a_late_commit_arrives_after_a_restart,
    an_unrelated_transaction_leaves_no_gaps,
    commit_order_wins_over_transaction_ids,
    a_prepared_transaction_is_waited_for,
    a_huge_transaction_takes_little_memory,
    large_payloads_take_little_memory,
    a_new_sink_at_latest_gets_what_is_in_flight,
    a_clean_restart_repeats_nothing,
    lost_connections_lose_nothing,
    unsequenced_messages_keep_causal_order,
);

const NO_GAPS: &str = "SELECT bool_and(holes = '{}') FROM courier.cursors";

/// Two channels of one shard.
async fn neighbours(db: &Db) -> (String, String) {
    let sql = "SELECT 'b' || n FROM generate_series(1, 999) n WHERE courier.shard_of('b' || n) = courier.shard_of('a') LIMIT 1";
    ("a".into(), db.value(sql).await)
}

fn numbers(db: &Db) -> Vec<i64> {
    db.seen().iter().map(|message| message.n()).collect()
}

async fn a_late_commit_arrives_after_a_restart(mode: Mode) {
    let db = Db::alone("").await;
    let relay = db.relay_in(mode).await;
    let (slow_channel, channel) = neighbours(&db).await;
    let slow = db.begin(&format!("SELECT courier.publish('{slow_channel}', '0')")).await;
    db.publish(&channel, 1).await;
    db.drained().await;
    drop(relay);
    let _relay = db.relay(&mode.to_stdout());
    // Enough rounds for the new leader to look for in-flight transactions several times.
    for n in 2..=12 {
        db.publish(&channel, n).await;
        db.drained().await;
    }
    slow.batch_execute("COMMIT").await.unwrap();
    db.sees(13).await;
    assert_eq!(numbers(&db), (1..=12).chain([0]).collect::<Vec<_>>());
    db.until(NO_GAPS).await;
}

async fn an_unrelated_transaction_leaves_no_gaps(mode: Mode) {
    let db = Db::alone("").await;
    let _relay = db.relay_in(mode).await;
    let _unrelated = db.begin("SELECT pg_current_xact_id()").await;
    for n in 1..=300 {
        db.exec(&format!("BEGIN; SELECT courier.publish('c{}', '0'); ROLLBACK", n % 9)).await;
        db.publish(&format!("c{}", n % 9), n).await;
    }
    assert_in_order(&db.sees(300).await);
    db.drained().await;
    db.until(NO_GAPS).await;
    assert!(!numbers(&db).contains(&0));
}

async fn commit_order_wins_over_transaction_ids(mode: Mode) {
    let db = Db::alone("").await;
    let _relay = db.relay_in(mode).await;
    let older = db.begin("SELECT pg_current_xact_id()").await;
    db.publish("a", 1).await;
    older.batch_execute("SELECT courier.publish('a', '2'); COMMIT").await.unwrap();
    assert_in_order(&db.sees(2).await);
    assert_eq!(numbers(&db), [1, 2]);
}

async fn a_prepared_transaction_is_waited_for(mode: Mode) {
    let db = Db::alone("max_prepared_transactions = 2").await;
    let _relay = db.relay_in(mode).await;
    let (slow_channel, channel) = neighbours(&db).await;
    let slow = db.begin(&format!("SELECT courier.publish('{slow_channel}', '0')")).await;
    for n in 1..=30 {
        if n == 15 {
            // This fails if the publish has notified.
            slow.batch_execute("PREPARE TRANSACTION 'p'").await.unwrap();
        }
        db.publish(&channel, n).await;
        db.drained().await;
    }
    db.exec("COMMIT PREPARED 'p'").await;
    assert_eq!(db.sees(31).await[30].n(), 0);
}

async fn a_huge_transaction_takes_little_memory(mode: Mode) {
    let db = Db::alone("autovacuum = off\nmax_wal_size = 4GB").await;
    let relay = db.relay_in(mode).await;
    db.exec("SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off").await;
    // In memory, these would take 160 MB.
    db.publish_many(400_000, 100).await;
    for step in 1..4 {
        db.until(&format!("SELECT sum(highest) >= {step}00000 FROM courier.cursors")).await;
    }
    db.drained().await;
    assert!(relay.peak_memory() < 64, "{} MB", relay.peak_memory());
    relay.stop().await;
    // Payloads count up, so each channel's must rise in steps of 100.
    let mut next: Vec<usize> =
        (0..100).map(|channel| if channel == 0 { 100 } else { channel }).collect();
    for line in std::io::BufReader::new(std::fs::File::open(db.stdout_path()).unwrap()).lines() {
        let n: usize =
            line.unwrap().rsplit(':').next().unwrap().trim_end_matches('}').parse().unwrap();
        assert_eq!(std::mem::replace(&mut next[n % 100], n + 100), n);
    }
    assert!(next.iter().all(|n| *n > 400_000));
    let read = "SELECT sum(seq_tup_read)::bigint, sum(idx_tup_fetch)::bigint FROM pg_stat_user_tables WHERE relname LIKE 'stream\\_%'";
    let fetched = async || {
        db.client
            .query_one(read, &[])
            .await
            .map(|row| (row.get::<_, i64>(0), row.get::<_, i64>(1)))
            .unwrap()
    };
    eventually("the statistics are in", async || fetched().await.1 > 200_000).await;
    let (scanned, by_index) = fetched().await;
    assert!(by_index < 500_000, "{by_index} rows were fetched");
    assert_eq!(scanned, 0);
}

async fn large_payloads_take_little_memory(mode: Mode) {
    let db = Db::for_large_values().await;
    let config = db.file(format!("{}format = 'raw'", mode.to_stdout()));
    let mut command = crate::support::pgcourier();
    command.args(["run", "--config", &config, "--database", &db.url]);
    let relay = crate::support::Process::spawn_into(&mut command, Some("/dev/null".as_ref()));
    db.led_in(mode, &relay).await;
    db.exec("SELECT courier.publish_bytes('c' || n % 50, payload) FROM generate_series(1, 100) n, convert_to(repeat('x', 10000000), 'UTF8') payload").await;
    for step in 1..10 {
        db.until(&format!("SELECT sum(delivered) >= 10 * {step} FROM courier.cursors")).await;
    }
    db.drained().await;
    assert!(relay.peak_memory() < 128, "{} MB", relay.peak_memory());
    let io = std::fs::read_to_string(format!("/proc/{}/io", relay.id())).unwrap();
    let written: u64 =
        io.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap();
    assert_eq!(written / 10_000_000, 100);
}

async fn a_new_sink_at_latest_gets_what_is_in_flight(mode: Mode) {
    let db = Db::alone("").await;
    let (slow_channel, channel) = neighbours(&db).await;
    let slow = db.begin(&format!("SELECT courier.publish('{slow_channel}', '1')")).await;
    db.publish(&channel, -1).await;
    let _relay = db.relay(&format!("{}start = 'latest'", mode.to_stdout()));
    db.drained().await;
    slow.batch_execute("COMMIT").await.unwrap();
    db.publish(&channel, 2).await;
    db.sees(2).await;
    assert_eq!(numbers(&db), [1, 2]);
}

#[tokio::test]
async fn a_new_sink_can_start_at_a_time() {
    let db = Db::new().await;
    db.publish("a", 1).await;
    let time: jiff::Timestamp = db.value("SELECT clock_timestamp()").await;
    db.publish("a", 2).await;
    let _relay = db.relay(&format!("{}start = {time}", Mode::Polling.to_stdout()));
    db.drained().await;
    assert_eq!(numbers(&db), [2]);
}

async fn a_clean_restart_repeats_nothing(mode: Mode) {
    let db = Db::alone("").await;
    let config = format!("source.batch_size = 20\n{}", mode.to_stdout());
    for round in 1..=4 {
        let relay = db.relay(&config);
        db.led_in(mode, &relay).await;
        let before = db.seen().len();
        db.publish_many(2000, 20).await;
        eventually("delivery is under way", async || db.seen().len() > before).await;
        if round == 4 {
            db.drained().await;
        }
        relay.stop().await;
        assert_eq!(db.value::<i64>("SELECT count(leader) FROM courier.cursors").await, 0);
    }
    assert_eq!(db.seen().len(), 8000);
    assert_in_order(&db.sees(8000).await);
}

async fn lost_connections_lose_nothing(mode: Mode) {
    let db = Db::alone("").await;
    let relay = db.relay_in(mode).await;
    let backends = "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgcourier' ORDER BY backend_start";
    // The newest connection, all but the one with the locks, and all of them.
    for (round, which) in (1..).zip(["DESC LIMIT 1", "OFFSET 1", ""]) {
        db.publish_many(500, 10).await;
        db.exec(&format!("SELECT pg_terminate_backend(pid) FROM ({backends} {which}) AS chosen"))
            .await;
        db.publish_many(500, 10).await;
        assert_in_order(&db.sees(round * 1000).await);
    }
    db.led_in(mode, &relay).await;
}

async fn unsequenced_messages_keep_causal_order(mode: Mode) {
    let db = Db::alone("").await;
    let _relay = db.relay_in(mode).await;
    let publish = |n| format!("SELECT courier.publish('hot', '{n}', sequenced => false)");
    let slow = db.begin(&publish(2)).await;
    db.exec(&publish(1)).await;
    db.sees(1).await;
    slow.batch_execute("COMMIT").await.unwrap();
    db.exec(&publish(3)).await;
    assert!(db.sees(3).await.iter().all(|message| message.offset.is_none()));
    assert_eq!(numbers(&db), [1, 2, 3]);
}

#[tokio::test]
async fn writers_notify_only_while_a_relay_sleeps() {
    let db = Db::new().await;
    let would_notify = "NOT pg_try_advisory_xact_lock_shared(courier.lock_key('bell'))";
    assert!(!db.value::<bool>(&format!("SELECT {would_notify}")).await);
    // With so long a poll_interval, only a notification can wake either relay.
    let config = |sink| format!("source.poll_interval = '1h'\n[sinks.{sink}]\ntype = 'stdout'");
    let relays = [db.relay(&config("one")), db.relay(&config("two"))];
    db.until("SELECT count(leader) = 16 FROM courier.cursors").await;
    for round in 1..=5 {
        db.until(would_notify).await;
        for n in 0..round * 2 {
            db.publish(&format!("c{n}"), n).await;
        }
        db.drained().await;
    }
    for relay in relays {
        relay.stop().await;
    }
    db.until(&format!("NOT ({would_notify})")).await;
    assert_eq!(db.seen().len(), 60);
}

#[tokio::test]
async fn connections_do_not_grow_with_shards_and_sinks() {
    let db = Db::empty().await;
    // The server refuses a seventh, and the relay would log that.
    db.connect_as("admin")
        .await
        .batch_execute(&format!("ALTER DATABASE {} CONNECTION LIMIT 7", db.name))
        .await
        .unwrap();
    let sinks: String = (0..5).map(|n| format!("[sinks.s{n}]\ntype = 'stdout'\n")).collect();
    let relay = db.relay(&format!("database.shards = 64\n{sinks}"));
    relay.logs("relaying").await;
    db.publish_many(2000, 500).await;
    db.drained().await;
    assert_eq!(db.seen().len(), 10_000);
    assert!(!relay.log().contains("too many connections"));
}

/// Small rows are read by another statement than large ones, and a read expects more of the same.
#[tokio::test]
async fn a_backlog_of_mixed_sizes_arrives_whole() {
    let db = Db::new().await;
    db.exec(
        "SELECT courier.publish('c:' || n % 2, to_jsonb(repeat('x', CASE
             WHEN n % 1500 = 0 THEN 1500000 WHEN n % 700 = 0 THEN 8191 WHEN n BETWEEN 2000 AND 2600 THEN 8000 ELSE 10 END)))
         FROM generate_series(1, 5000) n",
    )
    .await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let seen = db.sees(5000).await;
    assert_in_order(&seen);
    let bytes: usize = seen.iter().map(|seen| seen.data.as_str().unwrap().len()).sum();
    let published = "SELECT sum(length(payload #>> '{}')) FROM courier.stream";
    assert_eq!((seen.len(), bytes as i64), (5000, db.value(published).await));
}
