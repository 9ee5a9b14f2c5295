//! Capturing an application's tables, by trigger and from the WAL.

use std::cell::Cell;
use std::collections::BTreeMap;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{Db, Mode, by_both_routes, first_deliveries};

by_both_routes!(
    replaying_the_changes_rebuilds_the_table,
    captured_rows_match_to_jsonb,
    keys_columns_and_partitions_may_change,
    adding_a_capture_never_blocks_writers_for_long,
    odd_values_fail_no_statement_and_renamed_excluded_columns_stay_hidden,
);

/// Builds a copy of the table from the delivered changes, as a consumer would. Changes whose
/// `source.position` is lower than the last TRUNCATE's are ignored, whenever they arrived.
fn rebuild_table(db: &Db) -> Value {
    let (seen, mut rows) = (db.seen(), BTreeMap::new());
    let position = |change: &Value| change["source"]["position"].as_i64().unwrap();
    let truncated =
        seen.iter().filter(|seen| seen.data["op"] == "t").map(|seen| position(&seen.data)).max();
    for seen in
        first_deliveries(&seen).into_iter().filter(|seen| Some(position(&seen.data)) > truncated)
    {
        let before = rows.insert(&seen.channel, &seen.data["after"]).map(|row| row["n"].as_i64());
        assert!(
            seen.data["op"] != "r" || before.flatten() <= seen.data["after"]["n"].as_i64(),
            "a stale row came late"
        );
    }
    rows.into_iter()
        .filter(|(_, row)| !row.is_null())
        .map(|(channel, row)| (channel.clone(), row.clone()))
        .collect()
}

async fn replaying_the_changes_rebuilds_the_table(via: &str) {
    let db = Db::alone("").await;
    db.exec(
        "CREATE SEQUENCE next START 6001;
         CREATE TABLE t (id bigint PRIMARY KEY, n integer NOT NULL DEFAULT 0, large text);
         ALTER TABLE t ALTER large SET STORAGE EXTERNAL;
         INSERT INTO t SELECT n, 0, repeat('x', CASE WHEN n % 20 = 0 THEN 3000 END) FROM generate_series(1, 6000) n",
    )
    .await;
    let done = Cell::new(false);
    let write = async |seed| {
        let (client, mut random) = (db.connect().await, fastrand::Rng::with_seed(seed));
        while !done.get() {
            let id = random.u32(1..1500) * 4;
            let statement = match random.u8(..10) {
                0 => format!("DELETE FROM t WHERE id = {id}"),
                1 => format!("UPDATE t SET id = nextval('next') WHERE id = {id}"),
                2 => "INSERT INTO t VALUES (nextval('next'))".into(),
                _ => format!("UPDATE t SET n = n + 1 WHERE id = {id}"),
            };
            let ending = if random.u8(..8) == 0 { "ROLLBACK" } else { "COMMIT" };
            client
                .batch_execute(&format!("BEGIN; {statement}; SELECT pg_sleep(0.004); {ending}"))
                .await
                .unwrap();
        }
    };
    let operate = async {
        let add = format!("capture add t --via {via} --backfill");
        db.run(&format!("capture add t --via {via}")).await;
        // By trigger, the backfill cannot finish while this row is locked.
        let blocker = db.begin("SELECT FROM t WHERE id = 3001 FOR UPDATE").await;
        let interrupted = db.command(&Vec::from_iter(add.split(' ')));
        db.until("SELECT backfilled > 100 FROM courier.captures").await;
        drop((interrupted, blocker));
        let is_finished = "SELECT backfill_until IS NULL FROM courier.captures";
        let add = if db.value(is_finished).await { "capture list".into() } else { add };
        let relays = async {
            for _ in 0..3 {
                let (_relay, had) = (db.relay(&Mode::Polling.to_stdout()), db.seen().len());
                crate::support::eventually("more arrives", async || db.seen().len() > had + 300)
                    .await;
            }
        };
        tokio::join!(db.run(&add), relays);
        done.set(true);
    };
    tokio::join!(join_all((0..3).map(write)), operate);
    let _relay = db.relay(&Mode::Polling.to_stdout());
    for then in
        ["", "UPDATE t SET n = n + 1 WHERE id < 99; TRUNCATE t; INSERT INTO t VALUES (1), (2)"]
    {
        db.exec(then).await;
        db.slot_is_read().await;
        db.drained().await;
        assert!(
            rebuild_table(&db)
                == db
                    .value::<Value>(
                        "SELECT jsonb_object_agg('public.t:' || id, to_jsonb(t)) FROM t"
                    )
                    .await
        );
    }
    let repeats = "SELECT count(*) - count(DISTINCT (channel, payload ->> 'op', payload #> '{after,n}')) FROM courier.stream";
    assert_eq!(db.value::<i64>(repeats).await, 0);
}

async fn captured_rows_match_to_jsonb(via: &str) {
    let db = Db::alone("").await;
    db.exec(
        r#"CREATE TYPE mood AS ENUM ('ok', 'sad'); CREATE TYPE pair AS (a integer, b text); CREATE DOMAIN positive AS integer NOT NULL CHECK (VALUE > 0);
           CREATE SCHEMA "My Shop";
           CREATE TABLE "My Shop"."Order's %s" (
               "Region" char(3), at timestamptz, r numeric, v float8, m mood, p pair, d positive, list text[], j json, b bytea,
               span interval, bits bit(3), twice integer GENERATED ALWAYS AS (d * 2) STORED, password text, large text,
               PRIMARY KEY (at, "Region"))"#,
    )
    .await;
    let table = r#""My Shop"."Order's %s""#;
    db.command(&["capture", "add", table, "--via", via, "--exclude", "password"])
        .ends_with(0)
        .await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let mut rows = Vec::new();
    for change in [
        r#"INSERT INTO $t VALUES ('é''', '2020-01-01 12:00+02', 1.50, 0.1::float8 + 0.2, 'ok', (1, 'a,"b'), 4, '{a,NULL}', '{"b": 1,  "a": null}',
               '\x00ff', '1 day 2 hours', '101', DEFAULT, 'hunter2', (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 9000) n))"#,
        "UPDATE $t SET m = 'sad', r = 'NaN'",
        "ALTER TABLE $t ADD later integer DEFAULT 7; ALTER TABLE $t RENAME password TO secret; UPDATE $t SET d = 5",
    ] {
        db.exec(&format!("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = German; {}; RESET ALL; SET TimeZone = UTC", change.replace("$t", table))).await;
        rows.push(
            db.value::<Value>(&format!(
                "SELECT to_jsonb(t.*) - 'password' - 'secret' FROM {table} t"
            ))
            .await,
        );
        db.slot_is_read().await;
    }
    db.exec(&format!(r#"UPDATE {table} SET j = '["\u0000", "\\u0000"]'; DELETE FROM {table}"#))
        .await;
    let captured = db.captured().await;
    assert_eq!(captured.len(), 5);
    for (row, (channel, change)) in rows.iter().zip(&captured) {
        assert_eq!(channel, r#"My Shop.Order's %s:["2020-01-01T10:00:00+00:00", "é' "]"#);
        let large = row["large"].as_str().unwrap();
        let [after, row] = [&change["after"], row].map(|row| row.to_string().replace(large, "…"));
        assert_eq!(after, row);
    }
    assert_eq!(captured[3].1["after"]["j"], json!(["\\u0000", "\\u0000"]));
    assert!(captured[3].1["after"].get("large").is_none_or(Value::is_string));
    assert!(
        captured[4].1["op"] == "d"
            && captured[4].1["before"]["Region"] == "é' "
            && captured[4].1["after"].is_null()
    );
    assert!(
        captured[4].1["before"].get("d").is_none_or(|value| value == 5)
            && !format!("{captured:?}").contains("hunter2")
    );
}

async fn keys_columns_and_partitions_may_change(via: &str) {
    let db = Db::alone("").await;
    db.command(&["migrate", "--config", &db.file("database.max_payload = '1KiB'")])
        .ends_with(0)
        .await;
    db.exec("CREATE TABLE t (id text PRIMARY KEY, n integer) PARTITION BY RANGE (id); CREATE TABLE early PARTITION OF t FOR VALUES FROM ('a') TO ('m')").await;
    db.run(&format!("capture add t --via {via}")).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.exec(
        "CREATE TABLE late (n integer, id text NOT NULL); ALTER TABLE t ATTACH PARTITION late DEFAULT;
         INSERT INTO t VALUES ('a', 1); UPDATE t SET id = 'b'; UPDATE t SET id = 'z'; TRUNCATE t;
         ALTER TABLE t RENAME id TO name; INSERT INTO t VALUES ('c', 2), (repeat('k', 1500), 3)",
    )
    .await;
    let captured = db.captured().await;
    let changes = captured.iter().map(|(channel, change)| {
        format!("{} {channel:.12}", change["op"].as_str().unwrap()).replace("public.t", "")
    });
    assert_eq!(
        Vec::from_iter(changes),
        ["c :a", "d :a", "c :b", "d :b", "c :z", "t :", "c :c", "c :kkk"]
    );
    assert!(captured[4].1["after"] == json!({"id": "z", "n": 1}) && captured[7].0.len() < 1024);

    db.run("capture remove t").await;
    db.exec("INSERT INTO t VALUES ('d', 4)").await;
    let left = "SELECT (SELECT count(*) FROM pg_replication_slots) + (SELECT count(*) FROM pg_publication)
                     + (SELECT count(*) FROM pg_trigger WHERE tgname LIKE '!%')
                     + (SELECT count(*) FROM pg_proc WHERE starts_with(proname, 'capture_change_')) + (SELECT count(*) FROM courier.captures)";
    assert_eq!((db.value::<i64>(left).await, db.captured().await.len()), (0, 8));
}

async fn adding_a_capture_never_blocks_writers_for_long(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE first (id integer PRIMARY KEY); CREATE TABLE t (id serial PRIMARY KEY)")
        .await;
    db.run(&format!("capture add first --via {via}")).await;
    for (table, reason) in
        [("missing", "no table"), ("t --exclude id", "cannot be left out"), ("courier.keys", "own")]
    {
        assert!(
            db.refusal(&format!("capture add {table} --via {via}")).await.contains(reason),
            "{table}"
        );
    }
    let slow = db.begin("INSERT INTO t DEFAULT VALUES").await;
    let adding = db.command(&["capture", "add", "t", "--via", via]);
    // `capture add` is waiting for the slow transaction's lock. If it never withdrew its request,
    // each of these inserts would queue behind it and time out.
    for _ in 0..3 {
        db.until("SELECT count(*) > 0 FROM pg_stat_activity WHERE query LIKE '%add_capture%' AND pid <> pg_backend_pid()").await;
        db.exec("SET lock_timeout = '10s'; INSERT INTO t SELECT -nextval('t_id_seq') FROM pg_sleep(0.1)").await;
    }
    slow.batch_execute("COMMIT").await.unwrap();
    adding.ends_with(0).await;
    assert!(
        !db.value::<bool>("SELECT EXISTS (SELECT FROM pg_publication WHERE puballtables)").await
    );
    assert!(db.run("capture list").await.contains("public.t "));
    assert!(db.refusal("capture add t --outbox").await.contains("with different options"));
}

async fn odd_values_fail_no_statement_and_renamed_excluded_columns_stay_hidden(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, j json, secret text, giant text, note text)")
        .await;
    db.run(&format!("capture add t --via {via} --exclude secret")).await;
    db.exec(
        "INSERT INTO t VALUES (1, '[1e999999]', 'hush', repeat('x', 101000000));
         ALTER TABLE t RENAME secret TO old; ALTER TABLE t ADD secret text; ALTER TABLE t RENAME note TO remark;
         INSERT INTO t VALUES (2, NULL, 'hush', NULL, 'seen', 'hush'); ALTER TABLE t DROP old",
    )
    .await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    assert_eq!(
        (&captured[0].1["after"]["j"], &captured[0].1["source"]["too_large"]),
        (&json!("[1e999999]"), &json!(["giant"]))
    );
    assert_eq!(
        captured[1].1["after"],
        json!({"id": 2, "j": null, "giant": null, "remark": "seen"})
    );
    assert!(
        captured[1].1["source"]["withheld"] == json!(["old"])
            && !format!("{captured:?}").contains("hush")
    );
    db.exec("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD tenant integer DEFAULT 1, ADD PRIMARY KEY (tenant, id)").await;
    db.exec("ALTER TABLE t ADD later text").await;
    let advice = db.refusal("capture add t --backfill").await;
    assert!(advice.contains("another primary key"));
    assert!(advice.trim_end().ends_with("--backfill --exclude secret"), "{advice}");
}

#[tokio::test]
async fn a_row_changed_twice_in_one_statement_is_published_last_in_its_final_state() {
    let db = Db::new().await;
    db.exec(
        "CREATE TABLE t (id integer PRIMARY KEY, n integer); INSERT INTO t VALUES (1, 0), (2, 0), (3, 0);
         CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE t SET n = 9 WHERE id = 2; DELETE FROM t WHERE id = 3; RETURN NULL; END';
         CREATE TRIGGER meddle AFTER UPDATE ON t FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION meddle()",
    )
    .await;
    db.run("capture add t").await;
    db.exec("UPDATE t SET n = 1").await;
    db.exec("CREATE FUNCTION put(id integer, n integer) RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET n = $2'").await;
    db.exec("WITH made AS (INSERT INTO t VALUES (4, 0), (5, 0) RETURNING id) SELECT put(id, 7) FROM made").await;
    db.exec("WITH gone AS (DELETE FROM t WHERE id = 5 RETURNING id) SELECT put(id, 8) FROM gone")
        .await;
    let last: BTreeMap<_, _> = db
        .captured()
        .await
        .into_iter()
        .map(|(channel, change)| (channel, change["after"]["n"].as_i64()))
        .collect();
    assert_eq!(Vec::from_iter(last.into_values()), [Some(1), Some(9), None, Some(7), Some(8)]);
}

#[tokio::test]
async fn the_trigger_needs_no_grant_and_locks_no_channel() {
    let (db, role) = (Db::new().await, crate::support::unique());
    db.connect_as("admin").await.batch_execute(&format!("CREATE ROLE {role} LOGIN")).await.unwrap();
    db.exec(&format!("CREATE TABLE t (id integer PRIMARY KEY); GRANT INSERT ON t TO {role}")).await;
    let writer = db.connect_as(&role).await;
    writer.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    db.run("capture add t").await;
    let _holder = db.begin("SELECT courier.publish('public.t:1', '1')").await;
    writer
        .batch_execute("SET lock_timeout = '5s'; INSERT INTO t VALUES (1); COMMIT")
        .await
        .unwrap();
    assert!(
        db.value::<bool>(
            "SELECT channel_offset IS NULL AND (key, type) = ('1', 'insert') FROM courier.stream"
        )
        .await
    );
}
