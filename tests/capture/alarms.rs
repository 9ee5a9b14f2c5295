//! The ways in which changes can pass a capture by. `status` must report each of them, and nothing else.

use std::collections::BTreeMap;

use crate::support::{Db, Mode, by_both_routes, eventually};

by_both_routes!(every_way_past_a_capture_raises_an_alarm, routine_maintenance_raises_no_alarm);

/// Captures a table `name` of ten rows, half in each of the partitions `name_a` and `name_b`.
async fn capture_partitioned(db: &Db, name: &str, via: &str) {
    db.exec(&format!(
        "CREATE TABLE {name} (id integer PRIMARY KEY, n integer) PARTITION BY RANGE (id);
         CREATE TABLE {name}_a PARTITION OF {name} FOR VALUES FROM (0) TO (5); CREATE TABLE {name}_b PARTITION OF {name} FOR VALUES FROM (5) TO (10);
         INSERT INTO {name} SELECT generate_series(0, 9), 1; ANALYZE {name}"
    ))
    .await;
    db.run(&format!("capture add {name} --via {via}")).await;
}

async fn states(db: &Db) -> BTreeMap<String, String> {
    let sql = "SELECT jsonb_object_agg(substr(name, 8), concat_ws(': ', state, gap_cause)) FROM courier.capture_states";
    serde_json::from_value(db.value(sql).await).unwrap()
}

/// Waits until the relay has looked at every capture as it is now.
async fn checked(db: &Db) {
    db.until("SELECT bool_and(watched = courier.watched_state(c)) FROM courier.captures c WHERE courier.is_attached(c)").await;
}

async fn every_way_past_a_capture_raises_an_alarm(via: &str) {
    let db = Db::alone("").await;
    let (for_a_moment, for_good) = match via {
        "trigger" => (
            r#"ALTER TABLE $t_a DISABLE TRIGGER USER; DELETE FROM $t; ALTER TABLE $t_a ENABLE TRIGGER USER"#,
            r#"DROP TRIGGER "!pgcourier courier truncate" ON $t"#,
        ),
        _ => (
            r#"ALTER PUBLICATION "pgcourier_courier tables" DROP TABLE $t; DELETE FROM $t; ALTER PUBLICATION "pgcourier_courier tables" ADD TABLE $t"#,
            r#"ALTER PUBLICATION "pgcourier_courier tables" DROP TABLE $t"#,
        ),
    };
    let cases = [
        (
            "attached",
            "CREATE TABLE $t_c (LIKE $t); INSERT INTO $t_c VALUES (10); ALTER TABLE $t ATTACH PARTITION $t_c DEFAULT",
            "attached with rows",
        ),
        ("dropped", "DROP TABLE $t_a", "detached or dropped"),
        ("truncated", "TRUNCATE $t_a", "was truncated"),
        ("rewritten", "ALTER TABLE $t ALTER n TYPE bigint USING n * 100", "rewritten"),
        ("swapped", "ALTER TABLE $t RENAME TO $t_old; CREATE TABLE $t (LIKE $t_old)", "replaced"),
        (
            "viewed",
            "ALTER TABLE $t RENAME TO $t_old; CREATE TABLE $t_new (LIKE $t_old); CREATE VIEW $t AS TABLE $t_new",
            "replaced",
        ),
        (
            "moved",
            "ALTER TABLE $t DETACH PARTITION $t_a; DELETE FROM $t_a; ALTER TABLE $t ATTACH PARTITION $t_a DEFAULT",
            "gap",
        ),
        ("paused", for_a_moment, "gap: its"),
        ("stopped", for_good, "detached"),
    ];
    for (name, change, _) in cases {
        capture_partitioned(&db, name, via).await;
        db.exec(&change.replace("$t", name)).await;
    }
    db.exec("CREATE TABLE parent (id integer PRIMARY KEY); CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent)").await;
    let added = db.command(&["capture", "add", "parent", "--via", via]).ends_with(0).await;
    assert!(added.log().contains("does not see the changes of rows in public.child"));
    let _relay = db.relay(&Mode::Polling.to_stdout());
    checked(&db).await;
    let found = states(&db).await;
    assert!(
        found["parent"] == "bypassed"
            && cases.iter().all(|(name, _, state)| found[*name].contains(state)),
        "{found:#?}"
    );
    assert!(db.refusal("capture accept nothing").await.contains("not captured"));
    db.status_says("pgcourier capture accept public.dropped").await;

    db.run(&format!("capture add child --via {via}")).await;
    db.run("capture add attached --backfill").await;
    db.run("capture accept truncated").await;
    db.run("capture accept dropped --removed-partitions").await;
    db.exec("DROP TABLE dropped_b").await;
    checked(&db).await;
    let found = states(&db).await;
    assert!(
        ["parent", "attached", "truncated", "dropped"].iter().all(|name| found[*name] == "ok"),
        "{found:#?}"
    );
}

async fn routine_maintenance_raises_no_alarm(via: &str) {
    let db = Db::alone("").await;
    let cases = [
        "CREATE TABLE $t_c PARTITION OF $t DEFAULT; INSERT INTO $t VALUES (10)",
        "CREATE TABLE $t_c (LIKE $t); ALTER TABLE $t ATTACH PARTITION $t_c DEFAULT; INSERT INTO $t VALUES (10)",
        "SELECT pg_current_xact_id(); DO 'BEGIN CREATE TABLE $t_c PARTITION OF $t DEFAULT; EXCEPTION WHEN duplicate_table THEN END'; INSERT INTO $t VALUES (10)",
        "TRUNCATE $t",
        "VACUUM FULL $t_a",
        "ALTER TABLE $t ADD note text; ALTER TABLE $t RENAME n TO m; CREATE INDEX ON $t (m)",
        "ALTER TABLE $t RENAME TO $t_renamed; CREATE VIEW $t AS TABLE $t_renamed",
    ];
    for (number, change) in cases.iter().enumerate() {
        capture_partitioned(&db, &format!("t{number}"), via).await;
        db.exec(&change.replace("$t", &format!("t{number}"))).await;
    }
    let _relay = db.relay(&Mode::Polling.to_stdout());
    checked(&db).await;
    eventually("every capture is ok", async || {
        states(&db).await.values().all(|state| state == "ok")
    })
    .await;
}
