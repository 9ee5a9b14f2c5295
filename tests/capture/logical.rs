//! Behaviour that only `capture add --via logical` has, because it reads a replication slot.

use std::collections::BTreeSet;

use futures_util::SinkExt;

use crate::support::{Db, Mode, Seen, assert_in_order, eventually, free_port};

/// A database whose table `t` is captured from the WAL.
async fn db_with_capture() -> Db {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, large text); ALTER TABLE t ALTER large SET STORAGE EXTERNAL").await;
    db.run("capture add t --via logical").await;
    db
}

#[tokio::test]
async fn neither_other_tables_nor_a_broker_outage_retain_wal() {
    let db = db_with_capture().await;
    let other = Db::create(db.port, None).await;
    let _relay =
        db.relay(&format!("[sinks.down]\ntype = 'nats'\nurl = 'nats://127.0.0.1:{}'", free_port()));
    db.exec("INSERT INTO t VALUES (1); CREATE TABLE noise AS SELECT generate_series(1, 50000)")
        .await;
    other.exec("CREATE TABLE noise AS SELECT generate_series(1, 50000)").await;
    let (end, admin) = (
        db.value::<String>("SELECT pg_current_wal_lsn()::text").await,
        db.connect_as("admin").await,
    );
    eventually("the slot releases the WAL", async || {
        admin.batch_execute("CHECKPOINT").await.unwrap();
        db.value(&format!("SELECT restart_lsn >= '{end}' FROM pg_replication_slots")).await
    })
    .await;
    assert_eq!(db.captured().await.len(), 1);
}

#[tokio::test]
async fn a_restart_in_the_middle_of_a_copy_appends_each_row_once() {
    let db = db_with_capture().await;
    let mut copy = std::pin::pin!(db.client.copy_in("COPY t (id) FROM STDIN").await.unwrap());
    copy.send(bytes::Bytes::from(String::from_iter((1..=20_000).map(|n| format!("{n}\n")))))
        .await
        .unwrap();
    copy.finish().await.unwrap();
    let config = format!("{}channels = 'none'", Mode::Polling.to_stdout());
    for at_least in [1, 5000] {
        let _relay = db.relay(&config);
        db.until(&format!("SELECT number >= {at_least} FROM courier.capture_slot")).await;
    }
    let relay = db.relay(&config);
    db.slot_is_read().await;
    assert!(
        db.value::<bool>(
            "SELECT count(*) = 20000 AND count(DISTINCT key) = 20000 FROM courier.stream"
        )
        .await
    );
    assert!(relay.peak_memory() < 64);
}

#[tokio::test]
async fn an_unchanged_toasted_value_is_never_published_as_null() {
    let db = db_with_capture().await;
    db.exec(
        "INSERT INTO t VALUES (1, repeat('x', 9000)), (2, repeat('y', 9000)), (3, repeat('z', 9000));
         UPDATE t SET id = id WHERE id < 3; DELETE FROM t WHERE id = 2;
         ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET id = id WHERE id = 3; DELETE FROM t WHERE id = 3",
    )
    .await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let updates = Vec::from_iter(
        db.captured()
            .await
            .into_iter()
            .map(|(_, change)| change)
            .filter(|change| change["op"] == "u"),
    );
    assert!(
        updates[0]["after"]["large"] == "x".repeat(9000)
            && updates[0]["source"]["not_in_wal"][0] == "large"
    );
    assert!(
        updates[1]["after"].get("large").is_none()
            && updates[1]["source"]["not_in_wal"][0] == "large"
    );
    assert!(
        updates[2]["after"]["large"] == "z".repeat(9000)
            && updates[2]["before"] == updates[2]["after"]
    );
}

#[tokio::test]
async fn a_lost_slot_is_reported_until_the_table_is_backfilled() {
    let db = db_with_capture().await;
    db.exec("INSERT INTO t VALUES (1); SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots").await;
    let relay = db.relay(&Mode::Polling.to_stdout());
    relay.logs("--backfill").await;
    db.status_says("pgcourier capture add t --via logical --backfill").await;
    db.run("capture add t").await;
    db.status_says("missed changes").await;
    db.run("capture add t --via logical --backfill").await;
    assert_eq!(db.sees(1).await[0].data["op"], "r");
    db.status_says("nothing needs attention").await;
}

#[tokio::test]
async fn a_value_that_is_invalid_after_alter_type_does_not_stop_the_capture() {
    let db = db_with_capture().await;
    db.exec("CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE t ADD m mood; INSERT INTO t VALUES (1, NULL, 'ok')").await;
    db.exec("ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'; SELECT pg_logical_emit_message(true, 'forged ' || 't'::regclass::oid, '{\"id\": 2}')").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    assert!(
        captured.len() == 1
            && captured[0].1["after"] == serde_json::json!({"id": 1, "large": null, "m": "ok"})
    );
}

#[tokio::test]
async fn a_capture_that_would_fail_updates_or_block_commits_is_refused() {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING")
        .await;
    assert!(db.refusal("capture add t --via logical").await.contains("REPLICA IDENTITY DEFAULT"));
    db.exec("ALTER TABLE t REPLICA IDENTITY DEFAULT").await;
    db.cluster().configure("synchronous_standby_names = '*'\nsynchronous_commit = local");
    db.cluster().ctl(&["reload"]);
    db.until("current_setting('synchronous_standby_names') = '*'").await;
    assert!(db.refusal("capture add t --via logical").await.contains("for a standby"));
    assert_eq!(db.value::<i64>("SELECT count(*) FROM pg_replication_slots").await, 0);
}

#[tokio::test]
async fn a_large_value_that_is_renamed_before_its_change_is_read_still_arrives() {
    let db = db_with_capture().await;
    db.exec("INSERT INTO t VALUES (1, repeat('x', 9000)); UPDATE t SET id = id; ALTER TABLE t RENAME large TO body").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let update = &db.captured().await[1].1;
    assert_eq!(update["after"]["body"], "x".repeat(9000));
    assert_eq!(update["source"]["not_in_wal"], serde_json::json!(["large", "body"]));
}

#[tokio::test]
async fn the_slot_survives_a_failover() {
    let db = Db::on_build("CURRENT", "").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY)").await;
    db.run("capture add t --via logical").await;
    let admin = db.connect_as("admin").await;
    admin
        .batch_execute("SELECT pg_create_physical_replication_slot('standby', true)")
        .await
        .unwrap();
    let (standby, _link) = db.cluster().standby().await;
    standby.configure("primary_slot_name = standby\nhot_standby_feedback = on\nsync_replication_slots = on\nwal_receiver_status_interval = 1");
    standby.ctl(&["restart"]);
    let copy = Db::open(standby.port, &db.name, Some(standby)).await;
    let relay = db.relay(&Mode::Polling.to_stdout());
    // The copy is kept only once the primary's slot has moved past what the standby started with.
    eventually("the standby has the slot", async || {
        admin
            .batch_execute("SELECT pg_current_xact_id(); SELECT pg_log_standby_snapshot()")
            .await
            .unwrap();
        copy.value("SELECT count(*) = 1 FROM pg_replication_slots WHERE synced AND NOT temporary")
            .await
    })
    .await;
    db.exec("INSERT INTO t SELECT generate_series(1, 50)").await;
    db.sees(50).await;
    relay.stop().await;
    db.exec("INSERT INTO t SELECT generate_series(51, 100)").await;
    copy.until("SELECT count(*) = 100 FROM t").await;
    db.cluster().ctl(&["stop", "-m", "immediate"]);
    copy.cluster().ctl(&["promote"]);
    copy.exec("INSERT INTO t SELECT generate_series(101, 150)").await;
    let _relay = copy.relay(&Mode::Polling.to_stdout());
    let ids = copy
        .captured()
        .await
        .into_iter()
        .map(|(_, change)| change["after"]["id"].as_i64().unwrap());
    assert_eq!(Vec::from_iter(ids), Vec::from_iter(1..=150));
    assert_eq!(copy.status().await["captures"][0]["state"], "ok");
}

#[tokio::test]
async fn a_table_is_described_only_once_the_transaction_that_altered_it_is_visible() {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, secret text)").await;
    db.run("capture add t --via logical --exclude secret").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.slot_is_read().await;
    db.cluster().configure("synchronous_standby_names = 'absent'\nsynchronous_commit = local");
    db.cluster().ctl(&["reload"]);
    db.until("current_setting('synchronous_standby_names') = 'absent'").await;
    let writer = db.begin("SET synchronous_commit = on; ALTER TABLE t ADD later integer; INSERT INTO t VALUES (1, '', 2)").await;
    let release = async {
        db.until("SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'PgSleep'").await;
        db.exec("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
            .await;
    };
    tokio::join!(writer.batch_execute("COMMIT"), release).0.unwrap();
    assert_eq!(db.captured().await[0].1["after"], serde_json::json!({"id": 1, "later": 2}));
}

#[tokio::test]
async fn unread_changes_are_not_appended_once_the_table_is_captured_by_trigger() {
    let db = db_with_capture().await;
    db.exec("CREATE TABLE u (id integer PRIMARY KEY)").await;
    db.run("capture add u --via logical").await;
    db.exec("INSERT INTO t VALUES (1, 'old')").await;
    db.run("capture remove t").await;
    db.run("capture add t --via trigger").await;
    db.exec("UPDATE t SET large = 'new'").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    assert!(captured.len() == 1 && captured[0].1["after"]["large"] == "new");
}

#[tokio::test]
async fn an_update_with_two_huge_rows_stops_nothing() {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (n integer, v jsonb); INSERT INTO t SELECT 1, jsonb_agg(1e131071) FROM generate_series(1, 600)").await;
    db.run("capture add t --via logical").await;
    db.exec("UPDATE t SET n = 2; INSERT INTO t VALUES (3)").await;
    let _relay =
        db.relay(&format!("relay.lease = '1m'\n{}channels = 'none'", Mode::Polling.to_stdout()));
    db.until("SELECT count(*) = 2 FROM courier.stream").await;
}

#[tokio::test]
async fn a_large_batch_is_delivered_as_the_stream_has_it_and_in_order_with_publishers() {
    let db = Db::alone_with_one_shard().await;
    db.exec(
        r#"CREATE TABLE t (id integer PRIMARY KEY, note text, doc jsonb DEFAULT 'null', f float8 DEFAULT 1e-7);
           CREATE TABLE outbox (id serial PRIMARY KEY, aggregatetype text DEFAULT 'a', aggregateid text, payload json DEFAULT '{ "a":{"b":1 }}')"#,
    )
    .await;
    db.run("capture add t --via logical").await;
    db.run("capture add outbox --via logical --outbox").await;
    let _relay = db.relay_in(Mode::Polling).await;
    let late = db.begin("SELECT courier.publish('late', '0')").await;
    for round in 0..5 {
        let rows = format!("generate_series({0}1000, {0}1299) n", round + 1);
        db.exec(&format!("INSERT INTO t (id, note) SELECT n, E'é\\x01\"' FROM {rows}; INSERT INTO outbox (aggregateid) SELECT nullif(n % 3, 0) FROM {rows}")).await;
        db.publish_many(100, 2).await;
    }
    db.exec("UPDATE t SET id = -id WHERE id < 20000").await;
    late.batch_execute("COMMIT").await.unwrap();
    let count = 5 * 700 + 600 + 1;
    let first = db.sees(count).await;
    assert_in_order(&first);
    db.run("replay out --from earliest").await;
    eventually("the replay has arrived", async || db.seen().len() >= 2 * count).await;
    let bodies = |seen: &[Seen]| BTreeSet::from_iter(seen.iter().map(|it| it.body.clone()));
    assert!(first.len() == count && bodies(&first) == bodies(&db.seen()[count..]));
}

#[tokio::test]
async fn a_publication_that_was_missing_is_a_lost_slot_on_a_server_that_only_warns_of_it() {
    let db = Db::on_build("CURRENT", "").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY)").await;
    db.run("capture add t --via logical").await;
    db.exec(r#"DROP PUBLICATION "pgcourier_courier tables""#).await;
    db.exec("INSERT INTO t VALUES (1)").await;
    let options = "WITH (publish_via_partition_root)";
    db.exec(&format!(r#"CREATE PUBLICATION "pgcourier_courier tables" FOR TABLE t {options}"#))
        .await;
    let _relay = db.relay_in(Mode::Polling).await;
    let status = db.status_says("its replication slot is lost").await;
    db.run(status.split("run: pgcourier ").nth(1).unwrap().lines().next().unwrap()).await;
    db.sees(1).await;
    db.exec("INSERT INTO t VALUES (2)").await;
    assert_eq!(db.sees(2).await[1].channel, "public.t:2");
}
