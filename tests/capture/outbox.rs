//! Capturing an application's own outbox table, and comparing the result with Debezium's.

use std::collections::BTreeSet;

use pgcourier_lab::peers;
use serde_json::json;

use crate::support::{
    Broker, Db, Kind, Mode, Process, by_both_routes, eventually, example, port_of, setting, unique,
};

by_both_routes!(
    an_outbox_with_custom_column_names_publishes_only_inserts,
    a_payload_arrives_byte_for_byte,
    a_large_object_is_sent_as_its_content,
);

const COLUMNS: &str =
    "id serial PRIMARY KEY, aggregatetype text DEFAULT 'Order', aggregateid text DEFAULT '7'";

async fn an_outbox_with_custom_column_names_publishes_only_inserts(via: &str) {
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

async fn a_payload_arrives_byte_for_byte(via: &str) {
    let db = Db::alone("").await;
    let texts = [
        r#"{"$type":"Paid","id":7,"sum":1.0e2}"#,
        "{\r\n\t\"b\": \"é\",\n  \"a\": 1, \"a\": 2 }\n",
        r#"["\u0000", "\ud800", "\u00e9"]"#,
        "[1e131071,1e999999]",
        " null",
    ];
    let broker = Broker::on(Kind::Kafka, &db, port_of("KAFKA"));
    broker.create_topic(None).await;
    broker.listen().await;
    let _relay = db.relay(&format!(
        "{}[sinks.raw]\ntype = 'kafka'\nbrokers = '127.0.0.1:{}'\ntopic = '{}'",
        Mode::Polling.to_stdout(),
        setting("KAFKA"),
        broker.prefix
    ));
    let mut expected = Vec::new();
    for (table, kind) in [("a", "json"), ("b", "text"), ("c", "varchar(99)")] {
        db.exec(&format!("CREATE TABLE {table} ({COLUMNS}, payload {kind})")).await;
        let insert = async || {
            let insert = format!("INSERT INTO {table} (payload) SELECT unnest($1::text[])::{kind}");
            db.client.execute(&insert, &[&&texts[..]]).await.unwrap();
        };
        insert().await;
        db.run(&format!("capture add {table} --outbox --via {via} --backfill")).await;
        insert().await;
        // A trigger takes its slow way until it has been written again.
        db.exec(&format!("ALTER TABLE {table} ADD extra integer")).await;
        insert().await;
        db.slot_is_read().await;
        expected.extend(texts.repeat(3));
    }
    eventually("all have arrived", async || broker.seen().await.len() >= expected.len()).await;
    let bodies =
        broker.seen().await.into_iter().map(|seen| String::from_utf8(seen.body.unwrap()).unwrap());
    assert_eq!(Vec::from_iter(bodies), expected);
    let seen = db.sees(expected.len()).await;
    assert!(seen.len() == expected.len() && seen[1].data == json!({"b": "é", "a": 2}));
    assert!(
        db.value::<bool>("SELECT count(*) = 9 FROM courier.stream WHERE payload -> 'sum' = '100'")
            .await
    );
}

async fn a_large_object_is_sent_as_its_content(via: &str) {
    let db = Db::alone("").await;
    db.exec(&format!("CREATE TABLE outbox ({COLUMNS}, payload oid)")).await;
    db.run(&format!("capture add outbox --outbox --via {via}")).await;
    db.exec(r#"INSERT INTO outbox (payload) VALUES (lo_from_bytea(0, '{"b":1,"a":2}')), (lo_from_bytea(0, '\xff00')), (12345)"#).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let seen = db.sees(3).await;
    let line = |at: usize| String::from_utf8_lossy(seen[at].body.as_ref().unwrap());
    assert!(
        line(0).ends_with(r#""data":{"b":1,"a":2}}"#)
            && line(1).ends_with(r#""data_base64":"/wA="}"#),
        "{seen:?}"
    );
    assert_eq!(
        [&seen[2].headers["payload-left-out"], &seen[2].headers["large-object"]],
        ["unreadable", "12345"]
    );
}

#[tokio::test]
async fn outboxes_in_the_wal_share_a_channel_in_commit_order() {
    let db = Db::alone("").await;
    for table in ["a", "b"] {
        db.exec(&format!("CREATE TABLE {table} ({COLUMNS}, payload jsonb)")).await;
        db.run(&format!("capture add {table} --outbox --via logical")).await;
    }
    let slow = db.begin("INSERT INTO a (payload) VALUES ('5')").await;
    // The third is nested too deeply for the relay, which leaves it to the server.
    let deep = format!("{}3{}", "[".repeat(110), "]".repeat(110));
    for (table, payload) in [("b", "1"), ("a", "2"), ("b", &deep), ("a", "4")] {
        db.exec(&format!("INSERT INTO {table} (payload) VALUES ('{payload}')")).await;
    }
    slow.batch_execute("INSERT INTO b (payload) VALUES ('6'); COMMIT").await.unwrap();
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let seen = db.sees(6).await;
    assert_eq!(
        String::from_iter(seen.iter().map(|seen| seen.data.to_string().replace(['[', ']'], ""))),
        "123456"
    );
}

/// Kafka Connect's key converters. Each is paired with the start of the line in
/// `config/debezium-outbox.toml` that gives the same record keys.
const CONVERTERS: [(&str, &str); 3] = [
    (peers::STRING_CONVERTER, "record_key = \"{key}\""),
    (
        "org.apache.kafka.connect.json.JsonConverter\nkey.converter.schemas.enable=false",
        "record_key = \"{key.json}\"",
    ),
    ("org.apache.kafka.connect.json.JsonConverter", "record_key = '{{"),
];

fn debezium(db: &Db, kinds: &[String]) -> Process {
    let connectors = Vec::from_iter(kinds.iter().zip(CONVERTERS).map(|(kind, (converter, _))| {
        format!(
            "name={kind}\ntopic.prefix={kind}\nslot.name={kind}\ntable.include.list=public.outbox_{kind}
             database.port={}\ndatabase.user=admin\ndatabase.dbname={}\nkey.converter={converter}",
            db.port, db.name
        )
    }));
    let quick = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"];
    let java = peers::debezium(db.directory.path(), port_of("KAFKA"), &quick, &connectors);
    Process::spawn(&mut java.unwrap())
}

#[tokio::test]
async fn kafka_consumers_get_the_same_records_as_from_debezium() {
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
