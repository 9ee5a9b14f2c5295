//! Partitions and retention.

use crate::support::{Db, Mode, assert_in_order, eventually};

const DROP_PARTITIONS: &str = "DO $$ DECLARE p regclass; BEGIN
    FOREACH p IN ARRAY ARRAY(SELECT partition FROM courier.partitions) LOOP EXECUTE 'DROP TABLE ' || p; END LOOP; END $$";
const OLD_PARTITION: &str = "CREATE TABLE courier.stream_20200101 PARTITION OF courier.stream
    FOR VALUES FROM ('2020-01-01Z') TO ('2020-01-02Z')";
const HAS_OLD_PARTITION: &str =
    "SELECT EXISTS (SELECT FROM courier.partitions WHERE starts < '2021-01-01')";
const DROP_STEP: &str = "SELECT dropped FROM courier.drop_partition('7 days', NULL)";

/// Moves the whole stream to a day of January 2020.
fn backdate(day: u8) -> String {
    format!(
        "UPDATE courier.stream SET created_at = '2020-01-{day:02} 12:00Z' WHERE created_at > '2021-01-01'"
    )
}

async fn an_outage_past_the_partitions_loses_nothing(rows: usize) {
    let db = Db::new().await;
    db.exec(DROP_PARTITIONS).await;
    db.publish_many(rows, 10).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    // Today has rows in DEFAULT, and is left there.
    db.until("SELECT count(*) = 3 FROM courier.partitions").await;
    db.until("NOT EXISTS (SELECT FROM pg_constraint WHERE conname = 'fence')").await;
    db.publish_many(10, 10).await;
    db.drained().await;
    assert_in_order(&db.sees(rows + 10).await);
}

#[tokio::test]
async fn a_quiet_outage_past_the_partitions_loses_nothing() {
    an_outage_past_the_partitions_loses_nothing(100).await;
}

#[tokio::test]
async fn a_busy_outage_past_the_partitions_loses_nothing() {
    an_outage_past_the_partitions_loses_nothing(50_000).await;
}

#[tokio::test]
async fn a_fence_that_was_left_behind_fails_no_publish() {
    let db = Db::new().await;
    db.exec(DROP_PARTITIONS).await;
    db.publish("a", 1).await;
    db.exec("SELECT courier.fence_default(date_trunc('day', now(), 'UTC'))").await;
    db.publish("a", 2).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.until("NOT EXISTS (SELECT FROM pg_constraint WHERE conname = 'fence')").await;
    assert_in_order(&db.sees(2).await);
}

#[tokio::test]
async fn retention_waits_for_every_sink() {
    let db = Db::new().await;
    db.exec(&format!(
        "{OLD_PARTITION}; SELECT courier.register_sink('late', false, NULL, NULL, NULL)"
    ))
    .await;
    for day in [1, 5] {
        db.publish_many(10, 5).await;
        db.exec(&backdate(day)).await;
    }
    db.exec("SELECT courier.publish('a', '1', idempotency_key => 'k')").await;
    let config = |sink| format!("retention.idempotency = '1s'\n[sinks.{sink}]\ntype = 'stdout'");
    let _first = db.relay(&config("prompt"));
    db.sees(21).await;
    // Keys are pruned after the stream in a round, so a whole round has run.
    db.until("NOT EXISTS (SELECT FROM courier.idempotency_keys)").await;
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream").await, 21);
    let _second = db.relay(&config("late"));
    db.until("SELECT count(*) = 1 FROM courier.stream").await;
    assert!(!db.value::<bool>(HAS_OLD_PARTITION).await);
    db.drained().await;
    assert_eq!(db.seen().len(), 42);
}

#[tokio::test]
async fn a_row_in_a_gap_keeps_its_partition() {
    let db = Db::new().await;
    db.publish("a", 1).await;
    db.exec(&format!(
        "{OLD_PARTITION}; {}; SELECT courier.register_sink('s', false, NULL, NULL, NULL)",
        backdate(1)
    ))
    .await;
    db.exec("UPDATE courier.cursors SET highest = 9, holes = '{[1,2)}'").await;
    assert_eq!(db.value::<Option<String>>(DROP_STEP).await, None);
    db.exec("UPDATE courier.cursors SET holes = '{[2,9)}'").await;
    assert_eq!(db.value::<String>(DROP_STEP).await, "courier.stream_20200101");
}

#[tokio::test]
async fn a_commit_while_the_drop_waits_keeps_the_partition() {
    let db = Db::new().await;
    db.exec(&format!(
        "{OLD_PARTITION}; SELECT courier.register_sink('s', false, NULL, NULL, NULL)"
    ))
    .await;
    let writer = db.begin(&format!("SELECT courier.publish('a', '1'); {}", backdate(1))).await;
    let gave_up = db.client.batch_execute(DROP_STEP).await.unwrap_err();
    assert_eq!(gave_up.code().unwrap().code(), "55P03");
    // Stretch the 20 ms, so that the commit is sure to fall into them.
    db.exec("CREATE OR REPLACE FUNCTION courier.pause_writers() RETURNS void LANGUAGE sql AS 'LOCK TABLE ONLY courier.stream'").await;
    let dropper = db.connect().await;
    let commit = async {
        db.until("SELECT bool_or(wait_event_type = 'Lock') FROM pg_stat_activity WHERE datname = current_database()").await;
        writer.batch_execute("COMMIT").await.unwrap();
    };
    tokio::join!(dropper.batch_execute(DROP_STEP), commit).0.unwrap();
    assert!(db.value::<bool>(HAS_OLD_PARTITION).await);
}

#[tokio::test]
async fn retention_max_drops_undelivered_rows_and_says_so() {
    let db = Db::new().await;
    db.publish("a", 1).await;
    db.exec(&format!(
        "{OLD_PARTITION}; {}; SELECT courier.register_sink('gone', false, NULL, NULL, NULL)",
        backdate(1)
    ))
    .await;
    let relay = db.relay(&format!("retention.max = '30d'\n{}", Mode::Polling.to_stdout()));
    relay.logs("retention.max dropped rows that were never delivered").await;
    assert!(relay.log().contains("gone") && !db.value::<bool>(HAS_OLD_PARTITION).await);
}

#[tokio::test]
async fn idle_channels_go_once_their_rows_have() {
    let db = Db::new().await;
    db.publish_many(1200, 1200).await;
    db.exec("DELETE FROM courier.stream WHERE channel <> 'c:7'; UPDATE courier.channels SET used_at = '2020-01-01'").await;
    let _busy = db.begin("SELECT courier.publish('c:8', '1')").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.until("SELECT array_agg(channel ORDER BY channel) = '{c:7,c:8}' FROM courier.channels")
        .await;
}

#[tokio::test]
async fn one_relay_maintains_and_forgets_an_unused_sink_url() {
    let db = Db::new().await;
    let casual = db.command(&["run", "--sink", "stdout"]);
    db.led_in(Mode::Polling, &casual).await;
    casual.stop().await;
    let config = format!("retention.keep = '1s'\n{}", Mode::Polling.to_stdout());
    let relays = [db.relay(&config), db.relay(&config)];
    db.until("SELECT array_agg(name) = '{out}' FROM courier.sinks").await;
    eventually("it is logged", async || relays.iter().any(|relay| relay.log().contains("forgot")))
        .await;
    db.until("SELECT count(DISTINCT leader) = 2 FROM courier.cursors").await;
    let holders =
        "SELECT count(*) FROM courier.advisory_locks WHERE key = courier.lock_key('maintenance')";
    assert_eq!(db.value::<i64>(holders).await, 1);
}

#[tokio::test]
async fn a_relay_without_the_file_keeps_the_files_retention() {
    let db = Db::new().await;
    let config = db.file("retention = { keep = '50y', idempotency = '1s' }");
    db.command(&["migrate", "--config", &config]).ends_with(0).await;
    db.exec(&format!("{OLD_PARTITION}; SELECT courier.publish('a', '1', idempotency_key => 'k')"))
        .await;
    let _casual = db.command(&["run", "--sink", "stdout"]);
    db.until("NOT EXISTS (SELECT FROM courier.idempotency_keys)").await;
    assert!(db.value::<bool>(HAS_OLD_PARTITION).await);
}

#[tokio::test]
async fn retention_max_spares_rows_that_a_fence_made_look_old() {
    let db = Db::new().await;
    db.exec("SELECT courier.register_sink('s', false, NULL, NULL, NULL), courier.fence_default('2020-01-09Z')")
        .await;
    db.publish("a", 1).await;
    for _fenced_and_not in 0..2 {
        db.exec(
            "SELECT courier.trim_default('1 day', '2 days', NULL), courier.extend_partitions()",
        )
        .await;
    }
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream_default").await, 1);
}
