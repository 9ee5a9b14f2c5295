//! An application's own outbox table, and Debezium's reading of the same.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::json;

use crate::support::{
    Broker, Db, Kind, Mode, Process, by_both_routes, eventually, example, free_port, port_of,
    setting, unique,
};

by_both_routes!(only_inserts_count_under_any_column_names);

async fn only_inserts_count_under_any_column_names(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE events (n bigint, \"Kind\" text, aggregateid integer, body text)").await;
    let add = format!(
        "capture add events --outbox --via {via} --column id=n --column aggregatetype=Kind"
    );
    assert!(db.refusal(&add).await.contains("--column payload=NAME"));
    db.run(&format!("{add} --column payload=body")).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.exec(
        "INSERT INTO events VALUES (1, 'Order', 42, '{\"total\": 5}'); UPDATE events SET body = '0'; DELETE FROM events;
         INSERT INTO events VALUES (2, 'Order', 42, 'not JSON'), (3, 'Order', 42, NULL); TRUNCATE events",
    )
    .await;
    let seen = db.sees(3).await;
    assert!(
        seen.iter()
            .zip(1..)
            .all(|(seen, n)| seen.channel == "Order:42" && seen.headers["id"] == n.to_string())
    );
    assert!(
        seen[0].data == json!({"total": 5})
            && seen[1].headers["content-type"].starts_with("text/plain")
    );
    db.slot_is_read().await;
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream").await, 3);
}

/// The converter's settings, and the start of the example's line for it.
const CONVERTERS: [(&str, &str); 3] = [
    ("org.apache.kafka.connect.storage.StringConverter", "record_key = \"{key}\""),
    (
        "org.apache.kafka.connect.json.JsonConverter\nkey.converter.schemas.enable=false",
        "record_key = \"{key.json}\"",
    ),
    ("org.apache.kafka.connect.json.JsonConverter", "record_key = '{{"),
];

fn debezium(db: &Db, kinds: &[String]) -> Process {
    let (kafka, directory) = (port_of("KAFKA"), db.directory.path().display());
    let properties = |text: String| {
        let path = format!("{directory}/{}.properties", unique());
        std::fs::write(&path, text).unwrap();
        path
    };
    let worker = properties(format!(
        "bootstrap.servers=127.0.0.1:{kafka}\nlisteners=http://127.0.0.1:{}\noffset.storage.file.filename={directory}/offsets
         plugin.discovery=service_load\nkey.converter={1}\nvalue.converter={1}",
        free_port(),
        CONVERTERS[0].0
    ));
    let connectors = kinds.iter().zip(CONVERTERS).map(|(kind, (converter, _))| {
        properties(format!(
            "name={kind}\nconnector.class=io.debezium.connector.postgresql.PostgresConnector\nplugin.name=pgoutput
             database.hostname=127.0.0.1\ndatabase.port={}\ndatabase.user=admin\ndatabase.password=\ndatabase.dbname={}
             topic.prefix={kind}\nslot.name={kind}\npublication.name=debezium\ntable.include.list=public.outbox_{kind}
             snapshot.mode=no_data\ntransforms=outbox\ntransforms.outbox.type=io.debezium.transforms.outbox.EventRouter
             key.converter={converter}",
            db.port, db.name
        ))
    });
    let mut java = Command::new("java");
    java.args([
        "-Xmx512m",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-cp",
        &format!("{}/*", setting("DEBEZIUM_JARS")),
    ]);
    Process::spawn(
        java.args(["org.apache.kafka.connect.cli.ConnectStandalone", &worker]).args(connectors),
    )
}

#[tokio::test]
async fn kafka_consumers_see_what_debezium_gave_them() {
    let (db, kinds) = (Db::alone("").await, [unique(), unique(), unique()]);
    let (mut brokers, mut config, example) =
        (Vec::new(), String::new(), example("debezium-outbox.toml"));
    db.connect_as("admin")
        .await
        .batch_execute("CREATE PUBLICATION debezium FOR ALL TABLES WITH (publish = 'insert')")
        .await
        .unwrap();
    for (kind, (_, line)) in kinds.iter().zip(CONVERTERS) {
        db.exec(&format!(
            "CREATE TABLE outbox_{kind} (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
                                         type varchar(255) NOT NULL, payload jsonb)"
        ))
        .await;
        db.run(&format!("capture add outbox_{kind} --outbox")).await;
        let mut broker = Broker::on(Kind::Kafka, &db, port_of("KAFKA"));
        broker.prefix = format!("outbox.event.Order{kind}");
        broker.create_topic(None).await;
        broker.listen().await;
        brokers.push(broker);
        let key = example
            .lines()
            .map(|line| line.trim_start_matches("# "))
            .find(|found| found.starts_with(line))
            .unwrap();
        let sink =
            example.replace(CONVERTERS[0].1, key).replace("sinks.outbox", &format!("sinks.{kind}"));
        config +=
            &format!("{}channels = 'Order{kind}:*'\n", sink.replace("9092", &setting("KAFKA")));
    }
    let (debezium, _relay) = (debezium(&db, &kinds), db.relay(&config));
    eventually("Debezium streams", async || {
        debezium.log().matches("Processing messages").count() == 3
    })
    .await;
    for (kind, broker) in kinds.iter().zip(&brokers) {
        db.exec(&format!(
            r#"INSERT INTO outbox_{kind}
               SELECT gen_random_uuid(), 'Order{kind}', key, 'Paid', jsonb_build_object('key', key)
               FROM unnest(ARRAY['é "a" \ /:', E'\n\t\x1f\x7f', '😀'] || ARRAY(SELECT generate_series(1, 17)::text)) key;
               DELETE FROM outbox_{kind}"#
        ))
        .await;
        eventually("both have delivered", async || broker.seen().await.len() >= 40).await;
        let (ours, theirs): (Vec<_>, Vec<_>) = broker
            .seen()
            .await
            .into_iter()
            .partition(|seen| seen.headers.contains_key("courier-id"));
        assert!(ours.iter().all(|seen| seen.id == seen.headers["id"] && seen.headers["courier-type"] == "Paid"));
        let [ours, theirs] = [ours, theirs].map(|all| {
            BTreeSet::from_iter(
                all.into_iter().map(|seen| (seen.headers["id"].clone(), seen.record, seen.body)),
            )
        });
        assert_eq!((ours.len(), ours.symmetric_difference(&theirs).next()), (20, None));
    }
}
