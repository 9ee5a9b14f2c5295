//! Partitions and retention while transactions overlap.

use super::load::{Load, drop_partitions, past_days};
use crate::support::{Db, Mode, assert_in_order};

const PUBLISH: &str = "SELECT courier.publish('w:$n', '1')";
const OLD_BYTES: &str =
    "(SELECT sum(pg_relation_size(partition)) FROM courier.partitions WHERE ends < now())";

/// It has messages from 10 to 12 days ago, and no partition after today's.
async fn overdue() -> Db {
    let db = Db::new().await;
    db.exec(&format!("{}; {}", past_days(12, 10), drop_partitions("starts > now()"))).await;
    db.publish_many(300, 10).await;
    db.exec("UPDATE courier.stream SET created_at = now() - (10 + right(channel, 1)::integer % 3) * interval '1 day'")
        .await;
    db
}

async fn keeps_up_beside(transaction: &str) {
    let db = overdue().await;
    let writers = Load::start(&db, 8, 400, transaction).await;
    let _relay = db.relay(&format!("{}start = 'latest'", Mode::Polling.to_stdout()));
    db.until(&format!("coalesce({OLD_BYTES}, 0) = 0")).await;
    db.until("SELECT count(*) = 3 FROM courier.partitions WHERE starts > now()").await;
    db.status_says("nothing needs attention").await;
    writers.stop().await;
    db.run("maintain --lock-timeout 10s").await;
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.partitions").await, 4);
}

#[tokio::test]
async fn overlapping_writers_keep_no_partition_from_being_made_or_emptied() {
    keeps_up_beside(PUBLISH).await;
}

#[tokio::test]
async fn nor_do_writers_that_read_the_history() {
    keeps_up_beside(&format!("{PUBLISH}; SELECT count(*) FROM courier.history('c:$n')")).await;
}

#[tokio::test]
async fn overlapping_readers_of_the_whole_stream_keep_no_partition_from_being_emptied() {
    let db = overdue().await;
    let readers = Load::start(&db, 8, 400, "SELECT count(*) FROM courier.stream").await;
    let _relay = db.relay(&format!("{}start = 'latest'", Mode::Polling.to_stdout()));
    db.until(&format!("coalesce({OLD_BYTES}, 0) = 0")).await;
    readers.stop().await;
}

#[tokio::test]
async fn a_transaction_that_is_open_while_its_next_day_is_attached_can_go_on_publishing() {
    let db = Db::new().await;
    db.exec(
        "CREATE TABLE orders (id serial PRIMARY KEY);
         CREATE OR REPLACE FUNCTION courier.stream_time() RETURNS timestamptz LANGUAGE sql
         AS $$ SELECT clock_timestamp() + coalesce(current_setting('test.ahead', true), '0')::interval $$",
    )
    .await;
    db.run("capture add orders").await;
    for write in [
        "SELECT courier.publish('a', '1')",
        "SELECT courier.put('a', 'k', '1')",
        r#"SELECT courier.publish_batch('[{"channel": "a", "payload": 1}]')"#,
        "INSERT INTO orders DEFAULT VALUES",
    ] {
        db.exec(&drop_partitions("starts > now() + interval '2 days'")).await;
        let writer = db.begin(&[write; 8].join(";")).await;
        assert!(db.value::<bool>("SELECT courier.extend_partitions()").await);
        writer
            .batch_execute(&format!("SET test.ahead = '3 days'; {write}; COMMIT"))
            .await
            .expect(write);
    }
}

#[tokio::test]
async fn a_writer_never_has_to_end_for_a_partition_to_be_made_or_emptied() {
    let db = overdue().await;
    let _writer = db.begin("SELECT courier.publish('open', '1')").await;
    db.exec("SET statement_timeout = '30s'").await;
    while db.value::<bool>("SELECT courier.extend_partitions()").await {}
    while db.value("SELECT dropped IS NOT NULL FROM courier.drop_partition('7 days', NULL)").await {
    }
    assert!(
        db.value::<bool>(&format!(
            "SELECT {OLD_BYTES} = 0 AND count(*) = 7 FROM courier.partitions"
        ))
        .await
    );
    assert!(db.refusal("maintain").await.contains("3 empty partition(s) could not be dropped"));
}

#[tokio::test]
async fn writers_that_keep_the_default_partition_locked_are_reported_with_a_way_out() {
    let db = Db::new().await;
    db.exec(&drop_partitions("true")).await;
    db.publish_many(3000, 10).await;
    db.exec("UPDATE courier.stream SET created_at = now() - interval '10 days'").await;
    let writers = Load::start(&db, 8, 400, PUBLISH).await;
    db.until(
        "EXISTS (SELECT FROM courier.stream_default WHERE created_at > now() - interval '1 hour')",
    )
    .await;
    let _relay = db.relay(&format!("retention.keep = '2s'\n{}", Mode::Polling.to_stdout()));
    db.until("NOT EXISTS (SELECT FROM courier.stream WHERE channel LIKE 'c:%')").await;
    let status = db.status_says("cannot create a partition").await;
    assert!(status.contains("no partition for tomorrow") && status.contains("pgcourier maintain"));
    db.run("maintain --lock-timeout 10s").await;
    db.status_says("nothing needs attention").await;
    writers.stop().await;
    db.drained().await;
    assert_in_order(&db.seen());
}

#[tokio::test]
async fn a_step_of_retention_is_bounded_in_bytes() {
    let db = Db::new().await;
    db.exec(&drop_partitions("true")).await;
    db.exec("SELECT courier.publish_bytes('c', convert_to(repeat('x', 6000000), 'UTF8')) FROM generate_series(1, 7)").await;
    let step = "SELECT next IS NOT NULL FROM courier.trim_default('0 s', NULL, NULL)";
    for (has_more, left) in [(true, 4), (true, 1), (false, 0)] {
        assert_eq!(db.value::<bool>(step).await, has_more);
        assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream").await, left);
    }
}
