//! Someone else's logical replication of the database.

use super::load::drop_partitions;
use crate::support::{Cluster, Db, Process, pg_command};

#[tokio::test]
async fn a_publication_of_all_tables_is_named_before_and_after_the_install() {
    let db = Db::empty().await;
    let admin = db.connect_as("admin").await;
    admin
        .batch_execute(
            "CREATE PUBLICATION \"It's all\" FOR ALL TABLES; CREATE PUBLICATION harmless",
        )
        .await
        .unwrap();
    let warns = |text: String| {
        assert!(
            text.matches("includes pgcourier's tables").count() == 1 && text.contains("It's all"),
            "{text}"
        )
    };
    for _installed in [false, true] {
        warns(db.run("doctor").await);
        warns(db.command(&["migrate"]).ends_with(0).await.log());
    }
    warns(db.command(&["status", "--check"]).ends_with(1).await.output());
    let status = db.status().await;
    let fix = status["problems"][0]["fix"].as_str().unwrap();
    db.exec(fix.split("run: ").last().unwrap().split(';').next().unwrap()).await;
    db.run("status --check").await;
    admin.batch_execute("ALTER PUBLICATION harmless ADD TABLE courier.stream").await.unwrap();
    db.status_says("\"harmless\" includes").await;
}

#[tokio::test]
async fn the_way_out_restarts_a_stopped_subscriber_and_keeps_it_going() {
    let (db, cluster) =
        (Db::alone("").await, Cluster::start("wal_retrieve_retry_interval = 100ms"));
    let copy = Db::create(cluster.port, Some(cluster)).await;
    db.exec(&format!("CREATE TABLE orders (id integer PRIMARY KEY); {}", drop_partitions("true")))
        .await;
    let path = db.file("");
    Process::spawn(pg_command("pg_dump").args(["--schema-only", "-f", &path, &db.url]))
        .ends_with(0)
        .await;
    Process::spawn(pg_command("psql").args(["-X", "-f", &path, &copy.url])).ends_with(0).await;
    let (publisher, subscriber) = (db.connect_as("admin").await, copy.connect_as("admin").await);
    publisher.batch_execute("CREATE PUBLICATION everything FOR ALL TABLES").await.unwrap();
    let source = db.url.replace("app@", "admin@");
    subscriber.batch_execute(&format!("CREATE SUBSCRIPTION s CONNECTION '{source}' PUBLICATION everything WITH (copy_data = false)")).await.unwrap();
    let new_day = "SELECT courier.extend_partitions(); SELECT courier.publish('a', '1')";
    db.exec(&format!("{new_day}; INSERT INTO orders VALUES (1)")).await;
    crate::support::eventually("the subscriber stops", async || {
        copy.cluster().log().contains("does not exist")
    })
    .await;

    let day: String = db.value("SELECT partition::text FROM courier.partitions").await;
    copy.exec(&format!("CREATE TABLE {day} (LIKE courier.stream)")).await;
    copy.until("SELECT count(*) = 1 FROM orders").await;
    publisher
        .batch_execute("ALTER PUBLICATION everything SET (publish_via_partition_root = true)")
        .await
        .unwrap();
    subscriber
        .batch_execute("ALTER SUBSCRIPTION s REFRESH PUBLICATION WITH (copy_data = false)")
        .await
        .unwrap();
    let next_day =
        "CREATE OR REPLACE FUNCTION courier.stream_time() RETURNS timestamptz LANGUAGE sql
                    AS $$ SELECT clock_timestamp() + interval '1 day' $$";
    db.exec(&format!("{next_day}; {new_day}; INSERT INTO orders VALUES (2)")).await;
    copy.until("SELECT count(*) = 2 FROM orders").await;
    db.run("status --check").await;
}
