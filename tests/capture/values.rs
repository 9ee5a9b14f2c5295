//! Values that are hard to convert: none may fail the application, stop the capture or arrive wrong.

use serde_json::{Value, json};

use crate::support::{Db, Mode, by_both_routes};

by_both_routes!(
    a_geometry_that_geojson_cannot_hold_travels_as_text,
    bytes_without_a_utf8_form_travel_as_hex,
    a_number_that_is_huge_as_text_stops_nothing,
    json_of_any_depth_is_captured,
    an_excluded_column_stays_hidden_under_another_columns_name,
    generated_columns_have_their_values,
    column_types_are_recorded_by_version,
);

/// The changes with this `op`, in order.
fn changes<'a>(captured: &'a [(String, Value)], op: &str) -> Vec<&'a Value> {
    captured.iter().map(|(_, change)| change).filter(|change| change["op"] == op).collect()
}

async fn a_geometry_that_geojson_cannot_hold_travels_as_text(via: &str) {
    let db = Db::on_build("POSTGIS", "").await;
    db.connect_as("admin")
        .await
        .batch_execute("CREATE EXTENSION postgis; CREATE EXTENSION hstore")
        .await
        .unwrap();
    db.exec("CREATE TABLE t (id serial PRIMARY KEY, shape geometry, list geometry[], secret geometry, tags hstore DEFAULT 'a=>1')").await;
    db.run(&format!("capture add t --via {via} --exclude secret")).await;
    let odd = [
        "CIRCULARSTRING(0 0, 1 1, 2 0)",
        "POINTM(1 2 99)",
        "SRID=99999;POINT(1 2)",
        "SRID=4326;LINESTRING ZM (1 2 3 4, 5 6 7 8)",
        "TRIANGLE((0 0, 0 1, 1 1, 0 0))",
        "GEOMETRYCOLLECTION(POINT(1 1), TRIANGLE((0 0, 0 1, 1 1, 0 0)))",
    ];
    let insert = "INSERT INTO t (shape, list, secret) SELECT g, ARRAY[g], 'CIRCULARSTRING(0 0, 1 1, 2 0)' FROM unnest($1::text[]::geometry[]) g";
    db.exec("SET standard_conforming_strings = off").await;
    db.client.execute(insert, &[&[&["SRID=4326;POINT(1 2)"], &odd[..]].concat()]).await.unwrap();
    db.run("capture add t --backfill").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    let point: Value = db
        .value("SELECT to_jsonb(x) FROM (SELECT id, shape, list, tags FROM t WHERE id = 1) x")
        .await;
    let texts: Vec<String> =
        db.value("SELECT array_agg(shape::text ORDER BY id) FROM t WHERE id > 1").await;
    for rows in [changes(&captured, "c"), changes(&captured, "r")] {
        assert!(
            rows.len() == 7 && rows[0]["after"] == point && point["shape"]["type"] == "Point",
            "{rows:?}"
        );
        for (row, text) in rows[1..].iter().zip(&texts) {
            assert_eq!(
                (&row["after"]["shape"], &row["source"]["as_text"]),
                (&json!(text), &json!(["list", "shape"]))
            );
            assert_eq!(row["after"]["tags"], json!({"a": "1"}));
        }
    }
}

async fn bytes_without_a_utf8_form_travel_as_hex(via: &str) {
    let db = Db::western().await.migrated().await;
    db.exec("CREATE TABLE t (id text PRIMARY KEY, \"é\" text, j json); CREATE TABLE outbox (id integer, aggregatetype text, aggregateid text, payload text)").await;
    db.run(&format!("capture add t --via {via}")).await;
    db.run(&format!("capture add outbox --outbox --via {via}")).await;
    db.exec(r#"INSERT INTO t VALUES ('a', E'\xe2\x80\x9d', '"\u4e2d"'), ('b€', 'Ã©', NULL), (E'\x9d', '', NULL)"#).await;
    db.run("capture add t --backfill").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    for rows in [changes(&captured, "c"), changes(&captured, "r")] {
        assert_eq!(rows[0]["after"], json!({"id": "a", "é": "\\xe2809d", "j": "\"\\u4e2d\""}));
        assert_eq!(
            (&rows[0]["source"]["as_hex"], &rows[0]["source"]["as_text"]),
            (&json!(["é"]), &json!(["j"]))
        );
        assert_eq!(rows[1]["after"], json!({"id": "b€", "é": "Ã©", "j": null}));
        assert_eq!(rows[2]["after"]["id"], "\\x9d");
    }
    db.exec(r#"INSERT INTO outbox VALUES (1, 'o', '1', E'\xe2\x80\x9d'), (2, 'o', '1', '["€"]')"#)
        .await;
    let seen = db.sees(8).await;
    let outbox = Vec::from_iter(seen.iter().filter(|seen| seen.channel == "o:1"));
    assert!(
        outbox[0].body.as_ref().unwrap().ends_with(br#""data_base64":"4oCd"}"#)
            && outbox[1].data == json!(["€"])
    );
}

async fn a_number_that_is_huge_as_text_stops_nothing(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, j jsonb, plain json)").await;
    db.run(&format!("capture add t --via {via}")).await;
    let numbers = |count| format!("('[' || repeat('1e131071,', {count}) || '0]')");
    for row in [
        format!("1, {}::jsonb, NULL", numbers(950)),
        format!("2, NULL, {}::json", numbers(9000)),
        format!("3, {}::jsonb, NULL", numbers(9000)),
        "4, '[1]', NULL".into(),
    ] {
        db.exec(&format!("INSERT INTO t VALUES ({row})")).await;
    }
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let check = |rows: &[&Value]| {
        for row in rows {
            match row["after"]["id"].as_i64().unwrap() {
                2 => assert_eq!(row["source"]["as_text"], json!(["plain"])),
                4 => assert_eq!(row["after"]["j"], json!([1])),
                _ => assert!(
                    row["source"]["too_large"] == json!(["j"]) && row["after"].get("j").is_none()
                ),
            }
        }
        rows.len()
    };
    // PostgreSQL itself cannot decode the third from the WAL.
    assert_eq!(check(&changes(&db.captured().await, "c")), if via == "logical" { 3 } else { 4 });
    if via == "logical" {
        db.status_says("could not decode a value").await;
    }
    db.run("capture add t --backfill").await;
    assert_eq!(check(&changes(&db.captured().await, "r")), 4);
    db.status_says("nothing needs attention").await;
}

async fn json_of_any_depth_is_captured(via: &str) {
    let db = Db::alone("max_stack_depth = 500kB").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, j jsonb); CREATE TABLE source (LIKE t)").await;
    db.run(&format!("capture add t --via {via}")).await;
    // Every twentieth depth, up to where PostgreSQL itself gives up.
    db.exec(
        "DO $$ BEGIN FOR depth IN 900 .. 9000 BY 20 LOOP
             BEGIN INSERT INTO source VALUES (depth, (repeat('[', depth) || repeat(']', depth))::jsonb);
             EXCEPTION WHEN statement_too_complex THEN EXIT; END;
         END LOOP; END $$; INSERT INTO t TABLE source",
    )
    .await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.slot_is_read().await;
    let same = "SELECT count(*) > 20 AND bool_and(payload #>> '{after,j}' = j::text) IS true AND count(*) = count(key)
                FROM t LEFT JOIN courier.stream ON key = t.id::text";
    assert!(db.value::<bool>(same).await);
}

async fn an_excluded_column_stays_hidden_under_another_columns_name(via: &str) {
    let db = Db::alone("").await;
    for (table, change) in [
        ("dropped", "DROP note; ALTER TABLE dropped RENAME secret TO note"),
        (
            "swapped",
            "RENAME note TO x; ALTER TABLE swapped RENAME secret TO note; ALTER TABLE swapped RENAME x TO secret",
        ),
    ] {
        db.exec(&format!("CREATE TABLE {table} (id integer PRIMARY KEY, note text, secret text DEFAULT 'hush', seen integer DEFAULT 1)")).await;
        db.run(&format!("capture add {table} --via {via} --exclude secret")).await;
        db.exec(&format!("ALTER TABLE {table} {change}; INSERT INTO {table} VALUES (1)")).await;
        db.run(&format!("capture add {table} --backfill")).await;
    }
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    assert_eq!(captured.len(), 4);
    for (_, change) in captured {
        assert_eq!(
            (&change["after"], &change["source"]["withheld"]),
            (&json!({"id": 1, "seen": 1}), &json!(["note"]))
        );
    }
}

async fn generated_columns_have_their_values(via: &str) {
    let db = Db::on_build("CURRENT", "").await;
    db.exec(
        "CREATE TABLE t (id integer PRIMARY KEY, qty integer, body integer GENERATED ALWAYS AS (qty * 3),
                         stored integer GENERATED ALWAYS AS (qty + 1) STORED)",
    )
    .await;
    db.run(&format!("capture add t --via {via}")).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.exec("INSERT INTO t VALUES (1, 2)").await;
    db.slot_is_read().await;
    db.exec("ALTER TABLE t ADD share numeric(4, 1) GENERATED ALWAYS AS (10.0 / qty); INSERT INTO t VALUES (2, 3)").await;
    db.triggers_are_current().await;
    db.exec("INSERT INTO t VALUES (3, 3), (4, 0)").await;
    db.run("capture add t --backfill").await;
    let captured = db.captured().await;
    assert_eq!(captured[0].1["after"], json!({"id": 1, "qty": 2, "body": 6, "stored": 3}));
    for rows in [changes(&captured, "c"), changes(&captured, "r")] {
        for id in [2, 3] {
            assert_eq!(
                rows[id - 1]["after"],
                json!({"id": id, "qty": 3, "body": 9, "stored": 4, "share": 3.3})
            );
        }
        // Its expression divides by zero.
        assert!(
            rows[3]["after"]["qty"] == 0 && rows[3]["after"].get("share").is_none(),
            "{}",
            rows[3]
        );
        assert!(rows[3]["source"].to_string().contains("share"));
    }
}

async fn column_types_are_recorded_by_version(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, v numeric(5, 2))").await;
    db.run(&format!("capture add t --via {via}")).await;
    for (id, change) in
        ["", "ALTER v TYPE text", "ALTER v TYPE numeric(5, 2) USING 1", "ALTER v SET STATISTICS 1"]
            .iter()
            .enumerate()
    {
        let alter =
            if change.is_empty() { String::new() } else { format!("ALTER TABLE t {change};") };
        db.exec(&format!("{alter} INSERT INTO t VALUES ({id})")).await;
    }
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.triggers_are_current().await;
    db.exec("INSERT INTO t VALUES (4)").await;
    db.slot_is_read().await;
    let versions = "
        SELECT string_agg(version || ' ' || (columns #>> '{1,type}'), '; ' ORDER BY key)
        FROM courier.stream JOIN courier.capture_versions ON capture = 'public.t' AND positions @> (payload #> '{source,position}')::bigint";
    assert_eq!(
        db.value::<String>(versions).await,
        "1 numeric(5,2); 2 text; 3 numeric(5,2); 3 numeric(5,2); 3 numeric(5,2)"
    );
}

#[tokio::test]
async fn an_ordinary_row_never_takes_the_slow_way() {
    let db = Db::alone("").await;
    for via in ["trigger", "logical"] {
        db.exec(&format!(
            "CREATE TABLE by_{via} (id integer PRIMARY KEY, at timestamptz DEFAULT now(), tags text[] DEFAULT '{{a,\"b c\"}}',
                                    j jsonb DEFAULT '{{\"é\": 1}}', f float8 DEFAULT 1e-7, secret text);
             INSERT INTO by_{via} VALUES (0)"
        ))
        .await;
        db.run(&format!("capture add by_{via} --via {via} --exclude secret --backfill")).await;
    }
    db.exec("CREATE OR REPLACE FUNCTION courier.describe_change(spec jsonb, relation oid, change courier.change)
             RETURNS SETOF courier.captured LANGUAGE plpgsql AS 'BEGIN RAISE ''the slow way''; END'").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    for table in ["by_trigger", "by_logical"] {
        db.exec(&format!("INSERT INTO {table} VALUES (1), (2); UPDATE {table} SET f = 2")).await;
        db.run(&format!("capture add {table} --backfill")).await;
        db.exec(&format!("DELETE FROM {table}")).await;
    }
    assert_eq!(db.captured().await.len(), 24);
}
