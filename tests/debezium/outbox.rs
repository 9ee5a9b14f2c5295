//! An outbox's unusual rows, beside real Debezium's outbox router.

use std::collections::BTreeSet;

use pgcourier_lab::peers::STRING_CONVERTER;
use serde_json::json;

use super::connect::{Connect, JSON_CONVERTER, connector, publish_tables};
use super::import::imported;
use super::{debezium_sink, kafka_sink};
use crate::support::{Db, Record, by_both_routes, records_until, unique};

by_both_routes!(null_and_empty_keys_and_null_payloads_are_sent_in_the_raw_format);

const TABLE: &str = "CREATE TABLE outbox (id serial PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text, type text, payload jsonb, tenant integer)";
const ROWS: &str = r#"(NULL, '{"a": 1}'::jsonb, 7), ('', '"text"', NULL), ('é "k"', NULL, 8), ('json', 'null', 9)"#;

async fn insert(db: &Db, kind: &str) {
    db.exec(&format!("INSERT INTO outbox (aggregatetype, type, aggregateid, payload, tenant) SELECT '{kind}', 'Paid', * FROM (VALUES {ROWS}) AS v")).await;
}

async fn null_and_empty_keys_and_null_payloads_are_sent_in_the_raw_format(via: &str) {
    let (db, kind) = (Db::alone("").await, unique());
    db.exec(TABLE).await;
    insert(&db, &kind).await;
    db.run(&format!("capture add outbox --outbox --via {via} --backfill --header tenant=tenant"))
        .await;
    insert(&db, &kind).await;
    // A trigger takes its slow way until it has been written again.
    db.exec("ALTER TABLE outbox ADD extra integer").await;
    insert(&db, &kind).await;
    let _relay = db.relay(&format!("{}record_key = '{{key}}'", kafka_sink("raw")));
    let mut records = records_until(&kind, 12).await;
    records.sort_by_key(|record| record.headers["id"].parse::<u32>().unwrap());
    let seen = records
        .iter()
        .map(|it| (it.key_text(), it.value_text(), it.headers.get("tenant").map(String::as_str)));
    let expected = [
        (None, Some(r#"{"a": 1}"#), Some("7")),
        (Some(""), Some(r#""text""#), None),
        (Some(r#"é "k""#), None, Some("8")),
        (Some("json"), Some("null"), Some("9")),
    ];
    assert_eq!(Vec::from_iter(seen), expected.repeat(3));
    assert!(
        records.iter().flat_map(|record| record.headers.keys()).all(|name| !name.contains("notes"))
    );
}

#[tokio::test]
async fn an_imported_outbox_connector_writes_what_debezium_does() {
    let db = Db::alone("").await;
    db.exec(TABLE).await;
    publish_tables(&db).await;
    let (connect, kind, mut relays) = (Connect::start(&db).await, unique(), Vec::new());
    for (number, (converter, has_schemas)) in
        [(STRING_CONVERTER, false), (JSON_CONVERTER, false), (JSON_CONVERTER, true)]
            .iter()
            .enumerate()
    {
        let own = json!({
            "table.include.list": "public.outbox", "snapshot.mode": "no_data",
            "key.converter": converter, "key.converter.schemas.enable": has_schemas,
            "value.converter": converter, "value.converter.schemas.enable": has_schemas,
            "transforms": "outbox", "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            "transforms.outbox.table.fields.additional.placement": "type:header:eventType,tenant:header",
            "transforms.outbox.route.topic.replacement": format!("events{number}.${{routedByValue}}"),
        });
        let config = connector(&db, &format!("{kind}_{number}"), own);
        connect.add(&number.to_string(), &config).await;
        let relay = db.relay(&imported(&db, &config).await);
        relay.logs("relaying").await;
        relays.push(relay);
    }
    connect.streams(3).await;
    insert(&db, &kind).await;
    let all = records_until(&format!(".{kind}"), 24).await;
    let comparable = |record: &Record| {
        let headers = ["id", "eventType", "tenant", "__debezium.context.connectorLogicalName"]
            .map(|name| record.headers.get(name).cloned());
        // Debezium's JSON converter writes a null payload as JSON's null, and a null key likewise.
        let text = |text: Option<&str>| {
            text.filter(|text| *text != "null" && !text.ends_with(r#""payload":null}"#))
                .map(String::from)
        };
        let key = text(record.key_text());
        (
            record.topic.clone(),
            key.as_ref().map(|_| record.partition),
            key,
            text(record.value_text()),
            headers,
        )
    };
    let [ours, theirs] = [true, false].map(|is_ours| {
        BTreeSet::from_iter(all.iter().filter(|it| it.is_ours() == is_ours).map(comparable))
    });
    assert_eq!((ours.len(), Vec::from_iter(ours.symmetric_difference(&theirs))), (12, Vec::new()));
}

#[tokio::test]
async fn a_published_message_is_routed_like_an_outbox_event() {
    let (db, namespace) = (Db::new().await, unique());
    let _relay = db.relay(&format!(
        "{}key_converter = 'string'\ndebezium = {{ 'table.expand.json.payload' = true }}",
        debezium_sink("cdc", "p")
    ));
    db.publish(&format!("{namespace}:42"), 7).await;
    let record = records_until(&namespace, 1).await.remove(0);
    assert_eq!(
        (&*record.topic, record.key_text(), record.value_text()),
        (&*format!("outbox.event.{namespace}"), Some("42"), Some("7"))
    );
}
