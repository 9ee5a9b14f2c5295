//! Captures that the release added go on after an upgrade, with no gap and the same payloads.

use serde_json::Value;

use super::release;
use crate::support::{Cluster, Db, Mode, by_both_routes};

by_both_routes!(
    payloads_are_what_the_release_published,
    an_interrupted_backfill_of_the_release_is_resumed
);

async fn released_database() -> Db {
    let cluster = Cluster::start("");
    release::install(Db::create(cluster.port, Some(cluster)).await, "").await
}

/// Takes every message out of the stream, as text without what differs from one run to the next, and
/// without the fields and the header that the release did not have.
async fn take_messages(db: &Db) -> Value {
    db.slot_is_read().await;
    db.value(
        r#"WITH taken AS (DELETE FROM courier.stream RETURNING *)
           SELECT jsonb_agg(concat_ws(' ', channel, key, type, nullif(headers - 'courier-notes', '{}'), CASE WHEN headers ? 'id' THEN id END,
                                      regexp_replace(CASE WHEN payload ? 'source' THEN jsonb_set(
                                          payload, '{source}', (payload -> 'source') - '{types,lsn,commit,old_key,new_key}'::text[]) ELSE payload END::text,
                                          '("(txid|position)": |"time": ")[-0-9T:.]+', '\1', 'g'),
                                      CASE WHEN payload IS NULL THEN payload_bytes END) ORDER BY channel, seq) FROM taken"#,
    )
    .await
}

async fn payloads_are_what_the_release_published(via: &str) {
    let db = released_database().await;
    db.exec(
        "CREATE TYPE pair AS (a integer, b text);
         CREATE TABLE t (id integer, at timestamptz, f float8, list text[], j json, p pair, secret text, PRIMARY KEY (id, at));
         CREATE TABLE outbox (id bigint, aggregatetype text, aggregateid integer, type text, payload text)",
    )
    .await;
    release::run(&db, &format!("capture add t --via {via} --exclude secret")).await;
    release::run(&db, &format!("capture add outbox --via {via} --outbox")).await;
    let first = r#"INSERT INTO t VALUES (1, '2020-01-01 12:00+02', 1e-7, '{a,NULL}', '{"b":1, "a":2}', NULL, 'x'), (2, 'infinity', 'NaN', '{}', '1e3', (1, 'a'), 'x');
                   UPDATE t SET f = 2; INSERT INTO outbox VALUES (1, 'Order', 7, 'Paid', '{"b":1}'), (2, NULL, NULL, '', 'plain'), (3, 'Order', 7, NULL, NULL)"#;
    let then = "UPDATE t SET id = 3 WHERE id = 1; DELETE FROM t; TRUNCATE t";
    let config = "[sinks.out]\ntype = 'stdout'\nchannels = 'none'";
    let relay = release::relay(&db, config);
    db.exec(first).await;
    release::run(&db, "capture add t --backfill").await;
    db.exec(then).await;
    let released = take_messages(&db).await;
    relay.stop().await;

    // What the release has left in the WAL is read by the current relay.
    db.exec(first).await;
    release::run(&db, "capture add t --backfill").await;
    release::upgrade(&db).await;
    db.exec(then).await;
    let _relay = db.relay(config);
    assert_eq!(take_messages(&db).await, released);
    db.triggers_are_current().await;
    db.exec(first).await;
    db.run("capture add t --backfill").await;
    db.exec(then).await;
    assert_eq!(take_messages(&db).await, released);
    assert!(db.value::<bool>("SELECT bool_and(state = 'ok') FROM courier.capture_states").await);
}

async fn an_interrupted_backfill_of_the_release_is_resumed(via: &str) {
    let db = released_database().await;
    db.exec(
        "CREATE TABLE t (id integer PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 300)",
    )
    .await;
    release::run(&db, &format!("capture add t --via {via}")).await;
    db.exec("SELECT courier.backfill_step('public.t', 100)").await;
    release::upgrade(&db).await;
    // The release's relay is still running.
    let _relay = release::relay(&db, &Mode::Polling.to_stdout());
    assert!(db.run("capture add t --backfill").await.contains("backfilled 300 rows"));
    release::run(&db, "capture add t --backfill").await;
    db.slot_is_read().await;
    assert!(
        db.value::<bool>("SELECT count(*) = 600 AND count(DISTINCT key) = 300 FROM courier.stream")
            .await
    );
}

#[tokio::test]
async fn a_row_that_stopped_the_release_for_its_encoding_is_delivered() {
    let db = release::install(Db::western().await, "database.shards = 1").await;
    db.exec("CREATE TABLE t (id text PRIMARY KEY, note text)").await;
    release::run(&db, "capture add t").await;
    db.exec(r"INSERT INTO t VALUES ('a', 'é'), (E'\x81', E'\xe2\x80\x9d'), ('c', '€')").await;
    let _relay = db.relay(&Mode::Logical.to_stdout());
    let seen = db.sees(3).await;
    let rows = seen
        .iter()
        .map(|seen| format!("{} {}", seen.channel, seen.data["after"]["note"].as_str().unwrap()));
    assert_eq!(Vec::from_iter(rows), ["public.t:a é", r"public.t:\x81 â€\x9d", "public.t:c €"]);
}
