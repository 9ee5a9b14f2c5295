//! The cut-over in `docs/debezium.md`, and the way back, while the application keeps writing.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio_postgres::Client;
use tokio_util::sync::CancellationToken;

use super::connect::{Connect, connector, publish_tables};
use super::import::imported;
use crate::support::{Db, Record, eventually, records, unique};

const TABLES: &str = "
    CREATE TABLE orders (id serial PRIMARY KEY, total numeric(10, 2) NOT NULL, placed date, body text);
    ALTER TABLE orders ALTER body SET STORAGE EXTERNAL;
    CREATE TABLE items (sku text, n integer, at timestamp, details json, PRIMARY KEY (n, sku));
    INSERT INTO orders (total, body) SELECT n, repeat(n::text, 2500) FROM generate_series(1, 30) n";

/// Each table's rows, as the connector's settings encode them.
const CONTENTS: &str = "
    SELECT jsonb_build_object(
        'orders', (SELECT jsonb_agg(r ORDER BY id) FROM (SELECT id, total::text, placed - '1970-01-01' AS placed, body FROM orders) r),
        'items', (SELECT jsonb_agg(r ORDER BY n, sku) FROM (
            SELECT sku, n, (extract(epoch FROM at) * 1000000)::bigint AS at, details::text FROM items) r))";

async fn write_until(client: Client, seed: u64, stop: CancellationToken) {
    let mut random = fastrand::Rng::with_seed(seed);
    while !stop.is_cancelled() {
        let (n, order) = (
            random.u32(..40),
            format!("(SELECT id FROM orders OFFSET {} LIMIT 1)", random.u32(..30)),
        );
        let sql = match random.u8(..10) {
            0 => format!(
                "INSERT INTO orders (total, body) VALUES ({n}, repeat(md5(random()::text), {}))",
                random.choice([1, 90]).unwrap()
            ),
            1 => format!(
                "DELETE FROM orders WHERE id = {order} AND (SELECT count(*) > 20 FROM orders)"
            ),
            2..6 => format!(
                "UPDATE orders SET total = total + 0.01, placed = date '2020-01-01' + {n} WHERE id = {order}"
            ),
            6 | 7 => format!(
                r#"INSERT INTO items VALUES ('é{seed}', {n}, now(), '{{"b":{n},  "a":1e2}}') ON CONFLICT (n, sku) DO UPDATE SET at = excluded.at"#
            ),
            8 => format!(
                "UPDATE items SET n = {0} WHERE (n, sku) = ({n}, 'é{seed}') AND NOT EXISTS (SELECT FROM items WHERE n = {0})",
                random.u32(..80)
            ),
            _ => format!(
                "BEGIN; DELETE FROM items WHERE (n, sku) = ({n}, 'é{seed}'); {}",
                random.choice(["COMMIT", "ROLLBACK"]).unwrap()
            ),
        };
        client.batch_execute(&sql).await.unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(3)).await;
    }
}

/// A consumer that knows only Debezium. Like a compacted topic, it keeps the last value of each key in each
/// partition, until a tombstone.
fn rebuild(records: &[Record]) -> Value {
    let mut rows: BTreeMap<_, Value> = BTreeMap::new();
    for record in records {
        let place =
            (record.topic.rsplit('.').next().unwrap(), record.partition, record.key.clone());
        match record.json()["after"].take() {
            _ if record.value.is_none() => _ = rows.remove(&place),
            Value::Null => {}
            mut row => {
                if row["body"] == "__debezium_unavailable_value" {
                    row["body"] =
                        rows.get(&place).map_or(Value::Null, |earlier| earlier["body"].clone());
                }
                rows.insert(place, row);
            }
        }
    }
    let table = |name: &str| {
        let mut rows = Vec::from_iter(
            rows.iter().filter(|((table, ..), _)| *table == name).map(|(_, row)| row),
        );
        rows.sort_by_key(|row| (row["id"].as_i64(), row["n"].as_i64(), row["sku"].as_str()));
        json!(rows)
    };
    json!({"orders": table("orders"), "items": table("items")})
}

/// Waits until the slot whose name is like `slot` has confirmed everything that has committed so far.
async fn has_confirmed_now(db: &Db, slot: &str) {
    let now: String = db.value("SELECT pg_current_wal_lsn()::text").await;
    db.until(&format!("SELECT confirmed_flush_lsn >= '{now}' FROM pg_replication_slots WHERE slot_name LIKE '{slot}'")).await;
}

async fn has_written(prefix: &str, is_ours: bool, more: usize) {
    let count =
        async || records(prefix).await.iter().filter(|record| record.is_ours() == is_ours).count();
    let wanted = count().await + more;
    eventually("more records have arrived", async || count().await >= wanted).await;
}

#[tokio::test]
async fn one_unchanged_consumer_rebuilds_the_tables_exactly() {
    let (db, prefix) = (Db::alone("").await, unique());
    db.exec(TABLES).await;
    publish_tables(&db).await;
    let own = json!({"decimal.handling.mode": "string", "key.converter.schemas.enable": "true", "value.converter.schemas.enable": "false"});
    let (connect, mut debezium) = (Connect::start(&db).await, connector(&db, &prefix, own));
    connect.add("before", &debezium).await;
    connect.streams(1).await;
    let stop = CancellationToken::new();
    let mut writers = Vec::new();
    for seed in 0..3 {
        writers.push(tokio::spawn(write_until(db.connect().await, seed, stop.clone())));
    }
    has_written(&prefix, false, 500).await;

    let config = imported(&db, &debezium).await.replace("backfill = true", "backfill = false");
    db.run(&format!("migrate --config {}", db.file(&config))).await;
    has_confirmed_now(&db, &prefix).await;
    connect.remove("before").await;
    db.until(&format!("SELECT NOT active FROM pg_replication_slots WHERE slot_name = '{prefix}'"))
        .await;
    let relay = db.relay(&config);
    db.exec(&format!("SELECT pg_drop_replication_slot('{prefix}')")).await;
    has_written(&prefix, true, 1000).await;
    // One relay is killed on the way.
    drop(relay);
    let relay = db.relay(&config);
    has_written(&prefix, true, 1000).await;

    db.exec("SELECT pg_create_logical_replication_slot('back', 'pgoutput')").await;
    has_confirmed_now(&db, "pgcourier_capture%").await;
    let now: String = db.value("SELECT clock_timestamp()::text").await;
    db.until(&format!("SELECT count(*) = 0 FROM courier.backlogs WHERE oldest < '{now}'")).await;
    relay.stop().await;
    (debezium["slot.name"], debezium["snapshot.mode"]) = ("back".into(), "no_data".into());
    connect.add("after", &debezium).await;
    has_written(&prefix, false, 500).await;

    stop.cancel();
    futures_util::future::try_join_all(writers).await.unwrap();
    let expected: Value = db.value(CONTENTS).await;
    eventually("the consumer has the tables' rows", async || {
        connect.log().is_empty() || rebuild(&records(&prefix).await) == expected
    })
    .await;
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 0);
}
