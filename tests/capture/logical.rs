//! Behaviour that only `capture add --via logical` has, because it reads a replication slot.

use futures_util::SinkExt;

use crate::support::{Db, Mode, free_port};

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
    crate::support::eventually("the slot releases the WAL", async || {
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
