//! `pgcourier import debezium`.

use pgcourier::config::{Converter, Mask, SinkKind};
use serde_json::{Value, json};

use crate::support::{Db, setting};

/// The configuration for a connector, with the tests' Kafka as its brokers.
pub async fn imported(db: &Db, connector: &Value) -> String {
    let text = db.run(&format!("import debezium {}", db.file(connector.to_string()))).await;
    text.replace("9092", &setting("KAFKA"))
}

fn shop() -> Value {
    json!({"name": "shop cdc", "config": {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "tasks.max": 1,
        "database.hostname": "db.example", "database.user": "o'brien", "database.password": "SECRET", "database.dbname": "shop",
        "topic.prefix": "shop",
        "table.include.list": "public.(orders|users), t_.*\\.items,public.log_\\d+",
        "column.exclude.list": ".*\\.ssn,public.users.card,public.users.pin_.*",
        "column.mask.hash.v2.SHA-256.with.salt.SECRET": "t_.*\\.items\\.owner",
        "decimal.handling.mode": "string", "hstore.handling.mode": "map",
        "key.converter": "org.apache.kafka.connect.storage.StringConverter",
        "value.converter": "io.confluent.connect.avro.AvroConverter",
        "value.converter.schema.registry.url": "http://registry:8081",
        "heartbeat.interval.ms": "1000", "message.key.columns": "public.orders:number", "some.token": "SECRET",
        "topic.creation.default.partitions": "6", "topic.creation.default.replication.factor": "-1",
        "topic.creation.default.cleanup.policy": "compact",
        "transforms": "route,unwrap",
        "transforms.route.type": "org.apache.kafka.connect.transforms.RegexRouter",
        "transforms.route.regex": "([^.]+)\\.([^.]+)\\.([^.]+)", "transforms.route.replacement": "$1_$3",
        "transforms.unwrap.type": "io.debezium.transforms.ExtractNewRecordState", "transforms.unwrap.add.fields": "op",
    }})
}

#[tokio::test]
async fn it_prints_a_configuration_that_loads_and_lists_all_that_it_leaves_out() {
    let db = Db::empty().await;
    let command =
        db.command(&["import", "debezium", &db.file(shop().to_string())]).ends_with(0).await;
    let (text, notes) = (command.output(), command.log());
    assert!(!text.contains("SECRET") && !notes.contains("SECRET"), "{text}");
    let left_out = Vec::from_iter(
        notes
            .lines()
            .filter_map(|line| line.strip_prefix("not carried over: ")?.split(": ").next()),
    );
    let expected = "table.include.list transforms.unwrap.type hstore.handling.mode column.mask.hash.… column.exclude.list \
                    heartbeat.interval.ms message.key.columns some.token transforms.unwrap.add.fields";
    assert_eq!(left_out.join(" "), expected);
    assert!(
        notes.contains("pin_* is a pattern")
            && notes.contains("not needed: tasks.max")
            && text.contains("# not carried over")
    );

    let config =
        pgcourier::Loader::new().file(db.file(text.replace("${MASK_KEY}", "key"))).load().unwrap();
    assert_eq!(
        config.database.url.unwrap().expose(),
        r"host=db.example dbname=shop user='o\'brien'"
    );
    let sections = config.captures.iter().map(|it| {
        (
            it.tables.join(" "),
            it.except.join(" "),
            it.exclude.join(" "),
            it.mask.get("owner").copied(),
        )
    });
    let expected = [
        ("public.orders", "t_*.items", "ssn", None),
        ("public.users", "", "ssn card", None),
        ("t_*.items", "", "ssn", Some(Mask::Hash)),
    ];
    assert_eq!(
        Vec::from_iter(sections),
        expected.map(|(a, b, c, d)| (a.into(), b.into(), c.into(), d))
    );
    let sink = &config.sinks[0];
    let SinkKind::Kafka(kafka) = &sink.kind else { panic!("{sink:?}") };
    let topics = kafka.create_topics.as_ref().unwrap();
    assert_eq!(
        (
            kafka.topic.as_deref(),
            topics.partitions,
            topics.replicas,
            &*topics.config["cleanup.policy"]
        ),
        (Some("shop_{table}"), Some(6), None, "compact")
    );
    assert_eq!(
        [sink.debezium.key_converter, sink.debezium.converter],
        [Some(Converter::String), Some(Converter::Avro)]
    );
    assert_eq!(
        Vec::from_iter(&sink.debezium.options),
        [(&"decimal.handling.mode".into(), &"string".into())]
    );
}

#[tokio::test]
async fn it_reads_a_file_as_windows_saves_it_and_refuses_what_is_no_connector() {
    let db = Db::empty().await;
    let pretty = serde_json::to_string_pretty(&shop()).unwrap();
    let expected = db.run(&format!("import debezium {}", db.file(&pretty))).await;
    let windows = format!("\u{feff}{}", pretty.replace('\n', "\r\n"));
    for bytes in [windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes()]
    {
        assert_eq!(db.run(&format!("import debezium {}", db.file(bytes))).await, expected);
    }
    for (text, cause) in [
        ("name=shop".into(), "it is not JSON"),
        ("[]".into(), "not a JSON object"),
        (
            pretty.replace("postgresql.Postgres", "mysql.MySql"),
            "connector.class is io.debezium.connector.mysql",
        ),
        (pretty.replace("topic.prefix", "prefix"), "no topic.prefix"),
        (" ".repeat(2 << 20), "over 1 MiB"),
    ] {
        let command = db.command(&["import", "debezium", &db.file(text)]).ends_with(2).await;
        assert!(command.log().contains(cause) && command.output().is_empty(), "{}", command.log());
    }
}
