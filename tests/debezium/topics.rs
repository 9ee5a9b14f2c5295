//! Creating topics, naming the missing ones, and sharing one among tables.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::client::DefaultClientContext;

use super::{debezium_sink, kafka_sink};
use crate::support::{Db, records_until, setting, unique};

#[tokio::test]
async fn doctor_names_missing_topics_and_create_topics_makes_them() {
    let (db, prefix) = (Db::empty().await, unique());
    db.exec("CREATE TABLE a (id integer PRIMARY KEY); CREATE TABLE b (LIKE a INCLUDING ALL); INSERT INTO a VALUES (1)").await;
    let creating = format!(
        "[captures.all]\ntables = ['public.*']\nbackfill = true\n{}",
        debezium_sink("cdc", &prefix)
    );
    let creating = creating.replace(
        "partitions = 3",
        "partitions = 5, replicas = 1, config = { cleanup.policy = 'compact' }",
    );
    let plain = db.file(creating.replace("create_topics", "# "));
    let doctor = async |file: &str, code| {
        db.command(&["doctor", "--config", file]).ends_with(code).await.output()
    };
    let report = doctor(&plain, 1).await;
    assert!(
        report.contains(&format!("they are missing: {prefix}.public.a, {prefix}.public.b")),
        "{report}"
    );
    assert!(doctor(&db.file(&creating), 0).await.contains("create_topics will create"));

    let _relay = db.relay(&creating);
    records_until(&prefix, 1).await;
    let admin: AdminClient<DefaultClientContext> = ClientConfig::new()
        .set("bootstrap.servers", format!("127.0.0.1:{}", setting("KAFKA")))
        .create()
        .unwrap();
    let topic = format!("{prefix}.public.a");
    let settings = admin
        .describe_configs([&ResourceSpecifier::Topic(&topic)], &AdminOptions::new())
        .await
        .unwrap()
        .remove(0)
        .unwrap();
    let metadata = admin.inner().fetch_metadata(Some(&topic), Duration::from_secs(30)).unwrap();
    assert_eq!(
        (
            metadata.topics()[0].partitions().len(),
            settings.get("cleanup.policy").unwrap().value.as_deref()
        ),
        (5, Some("compact"))
    );
    assert!(doctor(&plain, 1).await.contains(&format!("they are missing: {prefix}.public.b\n")));
}

#[tokio::test]
async fn a_topic_that_cannot_be_created_is_an_outage_with_its_reason() {
    let (db, namespace) = (Db::new().await, unique());
    let relay = db.relay(&kafka_sink("k").replace("partitions = 3", "replicas = 7"));
    db.publish(&format!("{namespace}:1"), 1).await;
    let status = db.status_says("cannot be created").await;
    assert!(status.to_lowercase().contains("replication factor"), "{status}");
    relay.stop().await;
    let _relay = db.relay(&format!("{}exactly_once = true", kafka_sink("k")));
    records_until(&namespace, 1).await;
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 0);
}

#[tokio::test]
async fn tenants_share_a_topic_and_can_keep_their_keys_apart() {
    let (db, prefix) = (Db::new().await, unique());
    for tenant in ["a", "b"] {
        db.exec(&format!("CREATE SCHEMA {tenant}; CREATE TABLE {tenant}.orders (id integer PRIMARY KEY); INSERT INTO {tenant}.orders VALUES (1)")).await;
    }
    let shared = format!(
        "[captures.all]\ntables = ['*.orders']\nbackfill = true\n{}topic = '{prefix}.{{table}}'\n",
        debezium_sink("cdc", "p")
    );
    assert!(
        db.run(&format!("doctor --config {}", db.file(&shared)))
            .await
            .contains("several tables share")
    );
    let own = format!(
        "{}topic = '{prefix}.own.{{table}}'\nrecord_key = '{{schema}}/{{key}}'",
        kafka_sink("own")
    );
    let _relay =
        db.relay(&format!("{shared}debezium = {{ 'key.enforce.uniqueness' = true }}\n{own}"));
    let mut keys = Vec::from_iter(
        records_until(&prefix, 4)
            .await
            .iter()
            .map(|it| format!("{} {}", &it.topic[prefix.len()..], it.key_text().unwrap())),
    );
    keys.sort();
    let unique_key = |tenant| {
        format!(r#".orders {{"id":1,"__dbz__physicalTableIdentifier":"p.{tenant}.orders"}}"#)
    };
    assert_eq!(
        keys,
        [unique_key("a"), unique_key("b"), ".own.orders a/1".into(), ".own.orders b/1".into()]
    );
}

#[tokio::test]
async fn in_our_own_format_a_delete_can_be_a_tombstone_and_a_truncate_needs_no_key() {
    let (db, topic) = (Db::with_one_shard().await, unique());
    db.exec("CREATE TABLE t (id integer PRIMARY KEY); CREATE TABLE keyless (n integer)").await;
    db.run("capture add t keyless").await;
    db.exec("INSERT INTO t VALUES (1); DELETE FROM t; TRUNCATE t; INSERT INTO keyless VALUES (1); DELETE FROM keyless").await;
    let sink = kafka_sink("k")
        .replace("partitions = 3", "partitions = 1, config = { cleanup.policy = 'compact' }");
    let _relay =
        db.relay(&format!("{sink}topic = '{topic}'\nrecord_key = '{{key}}'\ntombstones = true"));
    let mut seen = Vec::from_iter(
        records_until(&topic, 5)
            .await
            .iter()
            .map(|it| format!("{} {}", it.key_text().unwrap(), it.json()["op"])),
    );
    seen.sort();
    assert_eq!(
        seen,
        [
            r#"1 "c""#,
            "1 null",
            r#"public.keyless: "c""#,
            r#"public.keyless: "d""#,
            r#"public.t: "t""#
        ]
    );
}
