//! Tables that are identified by something other than a primary key, or by nothing.

use serde_json::json;

use crate::support::{Db, Mode, by_both_routes};

by_both_routes!(an_identity_index_serves_as_the_key, a_table_without_a_key_has_one_channel);

async fn an_identity_index_serves_as_the_key(via: &str) {
    let db = Db::alone("").await;
    db.exec(
        "CREATE TABLE t (code text NOT NULL, n integer); CREATE UNIQUE INDEX by_code ON t (code);
         ALTER TABLE t REPLICA IDENTITY USING INDEX by_code; INSERT INTO t VALUES ('a', 1);
         CREATE TABLE u (id integer PRIMARY KEY, code text NOT NULL UNIQUE); ALTER TABLE u REPLICA IDENTITY USING INDEX u_code_key",
    )
    .await;
    db.run(&format!("capture add t --via {via} --backfill")).await;
    db.run(&format!("capture add u --via {via}")).await;
    db.exec("UPDATE t SET n = 2; UPDATE t SET code = 'b'; DELETE FROM t; INSERT INTO u VALUES (1, 'x'); DELETE FROM u").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let changes =
        db.captured().await.into_iter().map(|(channel, change)| {
            format!("{}{}", change["op"].as_str().unwrap(), &channel[6..])
        });
    // The WAL does not have the primary key of a deleted row of `u`.
    let key = if via == "logical" { "x" } else { "1" };
    assert_eq!(
        Vec::from_iter(changes).join(" "),
        format!("r.t:a u.t:a d.t:a c.t:b d.t:b c.u:{key} d.u:{key}")
    );
    db.exec("ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES ('c')").await;
    assert!(db.run("capture add t --backfill").await.contains("backfilled 1 row"));
    db.status_says("nothing needs attention").await;
}

async fn a_table_without_a_key_has_one_channel(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (n integer, note text); INSERT INTO t SELECT n % 2500 FROM generate_series(1, 5000) n").await;
    assert!(
        db.run(&format!("capture add t --via {via} --backfill"))
            .await
            .contains("backfilled 5000 rows")
    );
    db.exec("UPDATE t SET note = 'x' WHERE n = 1; DELETE FROM t WHERE n = 2").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    assert!(captured.len() == 5004 && captured.iter().all(|(channel, _)| channel == "public.t:"));
    let rows = |at: usize| [&captured[at].1["before"], &captured[at].1["after"]];
    assert_eq!(rows(5001), [&json!({"n": 1, "note": null}), &json!({"n": 1, "note": "x"})]);
    assert_eq!(rows(5003), [&json!({"n": 2, "note": null}), &json!(null)]);
    db.status_says("nothing needs attention").await;
}

#[tokio::test]
async fn a_table_that_loses_its_replica_identity_can_soon_be_updated_again() {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE parts (n integer) PARTITION BY RANGE (n); CREATE TABLE t (id integer PRIMARY KEY); INSERT INTO t VALUES (1)").await;
    assert!(db.refusal("capture add parts --via logical").await.contains("--via trigger"));
    db.run("capture add t --via logical").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.exec("ALTER TABLE t DROP CONSTRAINT t_pkey").await;
    db.until("SELECT relreplident = 'f' FROM pg_class WHERE oid = 't'::regclass").await;
    db.exec("DELETE FROM t").await;
    assert_eq!(db.captured().await[0].0, "public.t:1");
    assert_eq!(db.status().await["captures"][0]["state"], "rekeyed");
}

#[tokio::test]
async fn a_capture_that_comes_to_fail_its_tables_updates_is_stopped() {
    let db = Db::on_build("CURRENT", "").await;
    db.exec("CREATE TABLE t (n integer); INSERT INTO t VALUES (1)").await;
    db.run("capture add t --via logical").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.exec("ALTER TABLE t ADD twice integer GENERATED ALWAYS AS (n * 2)").await;
    assert!(db.status_says("and a generated column").await.contains("capture add t --via trigger"));
    db.exec("UPDATE t SET n = 2").await;
}
