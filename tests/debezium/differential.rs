//! Real Debezium and pgcourier capture the same tables of one database, and write to the same topics. For each
//! key, their records must be the same.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::connect::{Connect, connector, publish_tables};
use super::{debezium_sink, values};
use crate::support::{Db, Record, eventually, records, unique};

/// Each converter of ours, and the settings to try with it.
const CONFIGURATIONS: [(&str, &str); 6] = [
    ("json", ""),
    ("json-schemas", "skipped.operations=none"),
    (
        "json-schemas",
        "decimal.handling.mode=string time.precision.mode=connect interval.handling.mode=string binary.handling.mode=base64 schema.name.adjustment.mode=avro field.name.adjustment.mode=avro",
    ),
    (
        "json-schemas",
        "decimal.handling.mode=double time.precision.mode=adaptive_time_microseconds binary.handling.mode=hex tombstones.on.delete=false unavailable.value.placeholder=absent",
    ),
    (
        "json-schemas",
        "time.precision.mode=isostring binary.handling.mode=base64-url-safe extended.headers.enabled=false",
    ),
    ("json-schemas", "time.precision.mode=nanoseconds replace.null.with.default=false"),
];

const TABLES: &str = r#"
    CREATE TABLE "Odd name-1" (
        b text, a serial, "we ird" integer NOT NULL DEFAULT 5, s text DEFAULT 'new', n numeric(10, 2) DEFAULT 1.5, minus bigint DEFAULT -3,
        sum integer DEFAULT 1 + 2, day date DEFAULT '2020-01-02', at timestamptz(3) NOT NULL DEFAULT now(), local timestamp DEFAULT CURRENT_TIMESTAMP,
        fixed timestamptz DEFAULT '2020-01-02 03:04:05+02', span interval DEFAULT '1 day', doc jsonb DEFAULT '{"a":1}', m mood DEFAULT 'ok',
        flag boolean DEFAULT true, f float8 DEFAULT 0.5, u uuid DEFAULT gen_random_uuid(), list integer[] DEFAULT '{}', nan numeric(5, 1),
        twice integer GENERATED ALWAYS AS ("we ird" * 2) STORED, PRIMARY KEY (a, b));
    CREATE TABLE typed_key (u uuid DEFAULT gen_random_uuid(), n numeric(8, 2), at timestamptz, b bytea, m mood, PRIMARY KEY (n, u, at, b, m));
    CREATE TABLE text_key (name text PRIMARY KEY, n integer);
    CREATE TABLE keyless (a integer, b text); ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE by_index (a integer NOT NULL UNIQUE, b text); ALTER TABLE by_index REPLICA IDENTITY USING INDEX by_index_a_key;
    CREATE TABLE only_unique (a integer NOT NULL UNIQUE, b text); ALTER TABLE only_unique REPLICA IDENTITY FULL;
    CREATE TABLE large (id integer PRIMARY KEY, n integer, body text, doc jsonb, words text[], numbers integer[]);
    ALTER TABLE large ALTER body SET STORAGE EXTERNAL, ALTER doc SET STORAGE EXTERNAL, ALTER words SET STORAGE EXTERNAL, ALTER numbers SET STORAGE EXTERNAL;
    CREATE TABLE altered (id integer PRIMARY KEY, n integer);
    CREATE TABLE last (id integer PRIMARY KEY);
    INSERT INTO "Odd name-1" (b) VALUES ('snapshot'); INSERT INTO keyless VALUES (0, 'snapshot')"#;

/// Each is a transaction.
const CHANGES: &[&str] = &[
    r#"INSERT INTO "Odd name-1" (b, s, n, doc, nan) VALUES (E'é"😀\\', NULL, NULL, NULL, 'NaN'), ('x', 's', 2, 'null', 1)"#,
    r#"UPDATE "Odd name-1" SET a = a + 10 WHERE b <> 'snapshot'; UPDATE "Odd name-1" SET flag = false"#,
    r#"DELETE FROM "Odd name-1" WHERE b = 'x'"#,
    r"INSERT INTO typed_key (n, at, b, m) VALUES (-1.5, '2020-01-01 10:00:00.5+02', '\x00ff', 'ok'); UPDATE typed_key SET n = 7; DELETE FROM typed_key",
    r#"INSERT INTO text_key SELECT unnest(ARRAY['', '[1]', E'\n\t\x1f\x7f/', '😀', 'é "a"']); UPDATE text_key SET name = name || '2'"#,
    "INSERT INTO keyless VALUES (1, 'a'); UPDATE keyless SET b = 'b' WHERE a = 1; DELETE FROM keyless WHERE a = 1",
    "TRUNCATE keyless",
    "INSERT INTO by_index VALUES (1, 'a'); UPDATE by_index SET b = 'b'; UPDATE by_index SET a = 2; DELETE FROM by_index",
    "INSERT INTO only_unique VALUES (1, 'a'); UPDATE only_unique SET b = 'b'; DELETE FROM only_unique",
    "INSERT INTO large SELECT 1, 0, x, to_jsonb(x), ARRAY[x], ARRAY(SELECT generate_series(1, 900)) FROM repeat('x', 3000) x",
    "UPDATE large SET n = 1",
    "INSERT INTO altered VALUES (1, 1)",
    "ALTER TABLE altered ADD note text; INSERT INTO altered VALUES (2, 2, 'new')",
    "ALTER TABLE altered ALTER n TYPE numeric(6, 1); INSERT INTO altered VALUES (3, 3.5, NULL); DELETE FROM altered WHERE id = 1",
];

fn settings(text: &str) -> BTreeMap<&str, &str> {
    text.split(' ').filter_map(|pair| pair.split_once('=')).collect()
}

/// The configuration of one route, in a schema of its own so that both can capture the same tables.
fn relay_config(via: &str, prefix: &str) -> String {
    let mut config = format!(
        "database.schema = 'by_{via}'\n[captures.all]\ntables = ['public.*']\nvia = '{via}'\nbackfill = true\n"
    );
    for (number, (converter, text)) in CONFIGURATIONS.iter().enumerate() {
        let pairs = Vec::from_iter(
            settings(text).iter().map(|(name, value)| format!("'{name}' = '{value}'")),
        );
        config += &debezium_sink(&format!("s{number}"), &format!("{prefix}-{number}"));
        config += &format!(
            "converter = '{converter}'\ndebezium = {{ {} }}\nadd_headers = {{ via = '{via}' }}\n",
            pairs.join(", ")
        );
        config +=
            if text.contains("nanoseconds") { "exclude = 'public.by_default:*'\n" } else { "" };
    }
    config
}

#[tokio::test]
async fn every_record_is_what_debezium_writes() {
    let seed = std::env::var("PGCOURIER_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (db, prefix) =
        (Db::alone("max_replication_slots = 20\nmax_wal_senders = 20").await, unique());
    let (mut random, columns) = (Rng::with_seed(seed), values::columns());
    db.exec(values::TYPE_DEFINITIONS).await;
    db.exec(TABLES).await;
    for table in ["by_default", "whole"] {
        db.exec(&values::create(table, &columns)).await;
        for id in 0..4 {
            db.exec(&values::insert(table, &columns, id, &mut random, true)).await;
        }
    }
    db.exec("ALTER TABLE whole REPLICA IDENTITY FULL").await;
    publish_tables(&db).await;

    let connect = Connect::start(&db).await;
    for (number, (converter, text)) in CONFIGURATIONS.iter().enumerate() {
        let mut own = json!(settings(text));
        for role in ["key", "value"] {
            own[format!("{role}.converter.schemas.enable")] = json!(*converter == "json-schemas");
            own[format!("{role}.converter.replace.null.with.default")] =
                json!(!text.contains("replace.null"));
        }
        // In this mode Debezium fails at a delete from a table with a `NOT NULL` timestamp.
        if text.contains("nanoseconds") {
            own["table.exclude.list"] = "public.by_default".into();
        }
        connect.add(&number.to_string(), &connector(&db, &format!("{prefix}-{number}"), own)).await;
    }
    connect.streams(CONFIGURATIONS.len()).await;
    let relays = ["logical", "trigger"].map(|via| (via, db.relay(&relay_config(via, &prefix))));
    for (via, relay) in &relays {
        relay.logs("relaying").await;
        db.until(&format!(
            "SELECT count(*) = 11 AND bool_and(is_backfilled) FROM by_{via}.captures"
        ))
        .await;
    }

    for table in ["by_default", "whole"] {
        for id in 4..24 {
            db.exec(&values::insert(table, &columns, id, &mut random, false)).await;
        }
        db.exec(&format!("UPDATE {table} SET optional_integer = id WHERE id % 3 = 0; DELETE FROM {table} WHERE id % 5 = 0")).await;
    }
    db.exec("UPDATE whole SET id = 100 WHERE id = 7").await;
    for change in CHANGES {
        db.exec(change).await;
    }
    db.exec("INSERT INTO last VALUES (1)").await;

    let ends = 3 * CONFIGURATIONS.len();
    eventually("all have delivered the last row", async || {
        connect.log();
        let mut count = 0;
        for number in 0..CONFIGURATIONS.len() {
            count += records(&format!("{prefix}-{number}.public.last")).await.len();
        }
        count >= ends
    })
    .await;
    for (via, _) in &relays {
        db.until(&format!("SELECT sum(rows) IS NULL FROM by_{via}.backlogs")).await;
    }
    let all = records(&prefix).await;
    let theirs = by_key(all.iter().filter(|record| !record.is_ours()));
    assert!(theirs.values().map(Vec::len).sum::<usize>() > 100 * CONFIGURATIONS.len());
    let mut differences = BTreeSet::new();
    for via in ["logical", "trigger"] {
        let ours = by_key(
            all.iter().filter(|record| record.headers.get("via").is_some_and(|found| found == via)),
        );
        for place in BTreeSet::from_iter(theirs.keys().chain(ours.keys())) {
            let [theirs, ours] = [&theirs, &ours].map(|all| {
                Value::from_iter(all.get(place).into_iter().flatten().map(|it| comparable(it, via)))
            });
            compare(
                &format!("{via} {}", &place.0[prefix.len()..]),
                &theirs,
                &ours,
                &mut differences,
            );
        }
    }
    assert!(
        differences.is_empty(),
        "seed {seed}, Debezium's and ours:\n{}",
        Vec::from_iter(differences).join("\n")
    );
}

/// A topic, and a key's bytes with its partition. Records without a key are on any partition.
type Place<'a> = (&'a str, Option<(&'a [u8], i32)>);

fn by_key<'a>(records: impl Iterator<Item = &'a Record>) -> BTreeMap<Place<'a>, Vec<&'a Record>> {
    let mut grouped: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for record in records {
        grouped
            .entry((&*record.topic, record.key.as_deref().map(|key| (key, record.partition))))
            .or_default()
            .push(record);
    }
    for (_, keyless) in grouped.iter_mut().filter(|((_, key), _)| key.is_none()) {
        keyless.sort_by_key(|record| {
            record.value_text().map(|text| text.rsplit(r#""op":"#).next().unwrap()[..3].to_owned())
        });
    }
    grouped
}

/// A record without what `docs/debezium.md` says may differ.
fn comparable(record: &Record, via: &str) -> Value {
    let mut headers = record.headers.clone();
    headers.retain(|name, _| !["courier-id", "via"].contains(&name.as_str()));
    headers.entry("__debezium.context.runId".into()).and_modify(String::clear);
    let mut value = record.json();
    let envelope = if value.get("payload").is_some() { &mut value["payload"] } else { &mut value };
    if !envelope.is_null() {
        // Only whether these are numbers is compared.
        let blur = |object: &mut Value, names: &[&str]| {
            names.iter().for_each(|name| object[name] = object[name].is_number().into())
        };
        blur(envelope, &["ts_ms", "ts_us", "ts_ns"]);
        let is_read = envelope["op"] == "r";
        if via == "trigger" && record.topic.ends_with("large") && envelope["op"] == "u" {
            envelope["after"] = envelope["after"]["n"].take();
        }
        let source = &mut envelope["source"];
        if source["snapshot"]
            .as_str()
            .is_some_and(|mark| mark.starts_with("first") || mark.starts_with("last"))
        {
            source["snapshot"] = "true".into();
        }
        source["sequence"] = (via == "logical" && source["sequence"].is_string()).into();
        if via == "trigger" {
            source["lsn"].take();
        }
        if is_read || via == "trigger" {
            blur(source, &["ts_ms", "ts_us", "ts_ns", "lsn"]);
        }
        if is_read {
            blur(source, &["txId"]);
        }
    }
    json!({"value": value, "headers": headers})
}

fn compare(path: &str, theirs: &Value, ours: &Value, differences: &mut BTreeSet<String>) {
    let is_same = match (theirs, ours) {
        (Value::Object(one), Value::Object(other)) => {
            for name in BTreeSet::from_iter(one.keys().chain(other.keys())) {
                let [one, other] = [one, other]
                    .map(|object| object.get(name).cloned().unwrap_or("(absent)".into()));
                let field = theirs["field"].as_str().unwrap_or_default();
                compare(&format!("{path}{field}/{name}"), &one, &other, differences);
            }
            true
        }
        (Value::Array(one), Value::Array(other)) if one.len() == other.len() => {
            one.iter().zip(other).for_each(|(one, other)| compare(path, one, other, differences));
            true
        }
        // Before version 19, Java may print a digit more than a float needs.
        (Value::Number(one), Value::Number(other)) if path.ends_with("_real") => {
            one.as_f64().map(|it| it as f32) == other.as_f64().map(|it| it as f32)
        }
        // Debezium's pairs are in the order of a hash table.
        (Value::String(one), Value::String(other)) if path.ends_with("_hstore") => {
            serde_json::from_str::<Value>(one).unwrap()
                == serde_json::from_str::<Value>(other).unwrap()
        }
        _ => theirs == ours,
    };
    if !is_same {
        differences.insert(format!(
            "{path}: {:.200} and {:.200}",
            theirs.to_string(),
            ours.to_string()
        ));
    }
}
