//! Publishing the rows that a table already has.

use crate::support::{Cluster, Db, Mode, by_both_routes};

by_both_routes!(
    keys_of_any_collation_or_extension_are_all_read,
    a_row_that_changes_after_it_was_read_is_not_published_stale,
    a_table_that_is_rewritten_meanwhile_loses_no_row,
    large_rows_are_read_a_few_at_a_time,
);

async fn keys_of_any_collation_or_extension_are_all_read(via: &str) {
    let cluster = Cluster::of_build("CURRENT", "");
    let create =
        "CREATE DATABASE english OWNER app TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE en";
    Db::create(cluster.port, None)
        .await
        .connect_as("admin")
        .await
        .batch_execute(create)
        .await
        .unwrap();
    let db = Db::open(cluster.port, "english", Some(cluster)).await.migrated().await;
    db.exec(
        "CREATE SCHEMA ext; CREATE EXTENSION citext SCHEMA ext; CREATE DOMAIN name1 AS ext.citext; CREATE DOMAIN name2 AS name1;
         CREATE TYPE size AS ENUM ('small', 'large');
         CREATE TABLE few (id ext.citext PRIMARY KEY); INSERT INTO few VALUES ('adam'), ('bea'), ('Zoe');
         CREATE TABLE plain (id text PRIMARY KEY); INSERT INTO plain TABLE few;
         CREATE TABLE mixed (a text COLLATE \"sv-x-icu\", b varchar COLLATE \"C\", c text, PRIMARY KEY (a, b, c));
         INSERT INTO mixed SELECT * FROM unnest('{a,B,z,ä,Z,_,1}'::text[]) a, unnest('{a,B,z,ä,Z,_,1}'::text[]) b, unnest('{a,B,z,ä,Z,_,1}'::text[]) c;
         CREATE TABLE many (s size, id name2, n float8, PRIMARY KEY (s, id, n));
         INSERT INTO many SELECT (enum_range(NULL::size))[n % 2 + 1], chr(65 + n % 26 + n % 3 / 2 * 32), n / 7.0 FROM generate_series(1, 3000) n",
    )
    .await;
    for (table, rows) in [("few", 3), ("plain", 3), ("mixed", 343), ("many", 3000)] {
        let output = db.run(&format!("capture add {table} --via {via} --backfill")).await;
        assert!(output.contains(&format!("backfilled {rows} rows")), "{output}");
    }
    assert!(
        db.value::<bool>(
            "SELECT count(*) = 3349 AND count(DISTINCT channel) = 3349 FROM courier.stream"
        )
        .await
    );
}

/// Starts a backfill of `t`, and returns once it has read its first rows and not yet appended any. It
/// goes on when the returned connection is dropped.
async fn pause_backfill(db: &Db, via: &str) -> (crate::support::Process, tokio_postgres::Client) {
    db.run(&format!("capture add t --via {via}")).await;
    db.exec(
        "CREATE OR REPLACE FUNCTION courier.take_positions(count integer, xids bigint[]) RETURNS bigint[] LANGUAGE sql AS $$
             SELECT pg_advisory_xact_lock_shared(7) WHERE current_setting('row_security') = 'off';
             SELECT ARRAY(SELECT nextval('courier.capture_position') FROM generate_series(1, count)) $$ SET lock_timeout = 0",
    )
    .await;
    let gate = db.begin("SELECT pg_advisory_xact_lock(7)").await;
    let backfill = db.command(&["capture", "add", "t", "--backfill"]);
    db.until("SELECT count(*) > 0 FROM pg_locks WHERE objid = 7 AND NOT granted").await;
    (backfill, gate)
}

async fn a_row_that_changes_after_it_was_read_is_not_published_stale(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, n integer); INSERT INTO t SELECT generate_series(1, 3), 0").await;
    let (backfill, gate) = pause_backfill(&db, via).await;
    db.exec("UPDATE t SET n = 1 WHERE id = 1; DELETE FROM t WHERE id = 2").await;
    db.slot_is_read().await;
    drop(gate);
    backfill.ends_with(0).await;
    let changes = "SELECT string_agg(type || key, ' ' ORDER BY payload #> '{source,position}') FROM courier.stream";
    assert_eq!(db.value::<String>(changes).await, "update1 delete2 read3");
}

async fn a_table_that_is_rewritten_meanwhile_loses_no_row(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, n integer); INSERT INTO t SELECT generate_series(1, 500), 1").await;
    let (backfill, gate) = pause_backfill(&db, via).await;
    db.exec("ALTER TABLE t ALTER n TYPE bigint USING n * 2").await;
    drop(gate);
    backfill.ends_with(0).await;
    assert!(
        db.value::<bool>(
            "SELECT count(*) = 500 AND bool_and(payload #> '{after,n}' = '2') FROM courier.stream"
        )
        .await
    );
}

async fn large_rows_are_read_a_few_at_a_time(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, body text); INSERT INTO t SELECT n, repeat(E'x\\t', CASE WHEN n = 50 THEN 3000000 WHEN n > 40 THEN 200000 END) FROM generate_series(1, 90) n").await;
    db.run(&format!("capture add t --via {via} --backfill")).await;
    let same = "SELECT count(*) FROM courier.stream JOIN t ON key = t.id::text AND payload -> 'after' = to_jsonb(t)";
    assert_eq!(db.value::<i64>(same).await, 90);
}

#[tokio::test]
async fn a_logical_backfill_locks_no_row_and_follows_earlier_changes() {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, n integer); INSERT INTO t SELECT generate_series(1, 2000), 0").await;
    db.run("capture add t --via logical").await;
    db.exec("SELECT pg_create_logical_replication_slot('other', 'test_decoding')").await;
    db.exec("UPDATE t SET n = 1 WHERE id = 1; UPDATE t SET n = 2 WHERE id = 1").await;
    let holder = db.begin("UPDATE t SET n = 9 WHERE id = 2").await;
    // No relay is running.
    db.run("capture add t --backfill").await;
    holder.batch_execute("COMMIT").await.unwrap();
    assert!(db.value::<bool>("SELECT bool_and(xmax = '0') FROM t").await);
    let messages = "SELECT sum(length(data)) < 5000 FROM pg_logical_slot_get_changes('other', NULL, NULL) WHERE data LIKE 'message:%'";
    assert!(db.value::<bool>(messages).await);
    db.exec("SELECT pg_drop_replication_slot('other')").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let seen = db.sees(2003).await;
    let history = |channel: &str| {
        let changes = seen.iter().filter(|seen| seen.channel == channel);
        String::from_iter(changes.map(|seen| {
            format!("{}{} ", seen.data["op"].as_str().unwrap(), seen.data["after"]["n"])
        }))
    };
    assert_eq!([history("public.t:1"), history("public.t:2")], ["u1 u2 r2 ", "r0 u9 "]);
}

#[tokio::test]
async fn json_that_is_stored_as_text_is_delivered_as_jsonb_would_be() {
    let db = Db::alone("").await;
    db.exec(
        r#"CREATE TABLE t (id integer PRIMARY KEY, "Note é" text, at timestamptz, f float8, list numeric[], j jsonb);
           INSERT INTO t SELECT n, E'"\t\x01', now(), n * 1e-9, '{1.50,NULL}', '{"bb": 1, "a": [{}]}' FROM generate_series(1, 3000) n;
           CREATE TABLE outbox (id integer, aggregatetype text, aggregateid text, payload json)"#,
    )
    .await;
    db.run("capture add t --via logical --store text --backfill").await;
    db.run("capture add outbox --outbox --via logical --store text").await;
    db.exec(r#"UPDATE t SET f = 1; INSERT INTO outbox SELECT n, 'o', '1', '{"b":1,"a":2}' FROM generate_series(1, 3000) n"#).await;
    let _relay = db.relay(&Mode::Logical.to_stdout());
    let seen = db.sees(9000).await;
    assert!(seen.iter().all(|seen| seen.epoch.is_none() && seen.data.is_object()));
    assert_eq!(
        seen.iter()
            .filter(|seen| seen.body.as_ref().unwrap().ends_with(br#""data":{"b":1,"a":2}}"#))
            .count(),
        3000
    );
    let stored = "
        SELECT count(DISTINCT type) = 2 AND count(*) FILTER (WHERE type IS NULL) > 0 AND bool_and(type IS NULL OR json = json::jsonb::text)
        FROM courier.stream, convert_from(payload_bytes, 'UTF8') AS json WHERE payload IS NULL";
    assert!(db.value::<bool>(stored).await);

    db.run("capture add t --store jsonb --backfill").await;
    assert_eq!(db.value::<i64>("SELECT count(*) FROM (SELECT payload FROM courier.stream ORDER BY created_at DESC LIMIT 3000) s WHERE payload IS NULL").await, 0);
}

#[tokio::test]
async fn two_logical_backfills_share_the_slot_while_no_relay_runs() {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY); INSERT INTO t VALUES (1); CREATE TABLE u (id integer PRIMARY KEY); INSERT INTO u VALUES (1)").await;
    db.run("capture add u --via logical").await;
    let (first, gate) = pause_backfill(&db, "logical").await;
    let second = db.command(&["capture", "add", "u", "--backfill"]);
    db.until("SELECT count(*) = 2 FROM pg_locks WHERE objid = 7 AND NOT granted").await;
    crate::support::eventually("the second has tried to take the slot", async || {
        db.cluster().log().contains("is active for PID")
    })
    .await;
    drop(gate);
    tokio::join!(first.ends_with(0), second.ends_with(0));
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream").await, 2);
}
