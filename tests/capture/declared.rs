//! Captures that the configuration declares, and those that an application's migration makes.

use serde_json::json;

use crate::support::{Db, Mode, by_both_routes};

by_both_routes!(
    ten_relays_capture_and_backfill_each_table_once,
    columns_change_without_a_gap_and_an_older_relay_does_not_change_them_back,
    a_table_that_is_created_later_loses_no_row,
    a_renamed_table_and_a_detached_partition_do_not_fall_to_a_pattern,
);

fn config(keys: &str) -> String {
    format!("database.max_connections = 4\n{}[captures.shop]\n{keys}", Mode::Polling.to_stdout())
}

async fn names(db: &Db) -> String {
    db.value("SELECT coalesce(string_agg(name, ' ' ORDER BY name), '') FROM courier.captures").await
}

async fn ten_relays_capture_and_backfill_each_table_once(via: &str) {
    let db = Db::alone("").await;
    db.exec("DROP SCHEMA courier CASCADE; CREATE SCHEMA billing; CREATE TABLE billing.other (); CREATE VIEW v AS SELECT 1").await;
    for table in ["a", "\"B\"", "migrations", "billing.invoices"] {
        db.exec(&format!("CREATE TABLE {table} (id integer PRIMARY KEY); INSERT INTO {table} SELECT generate_series(1, 500)")).await;
    }
    let config = config(&format!(
        "tables = ['public.*', 'billing.invoices']\nexcept = ['migrations']\nvia = '{via}'\nbackfill = true"
    ));
    let report = db.run(&format!("doctor --config {}", db.file(&config))).await;
    assert!(
        report.contains(&format!("would capture public.B via {via}, and backfill it")),
        "{report}"
    );
    for _ in 0..2 {
        let relays = Vec::from_iter((0..10).map(|_| db.relay(&config)));
        for relay in &relays {
            relay.logs("relaying").await;
        }
        db.until("SELECT count(*) = 3 AND bool_and(is_backfilled) FROM courier.captures").await;
        for relay in relays {
            let log = relay.stop().await.log();
            assert!(!log.contains("ERROR"), "{log}");
        }
    }
    assert_eq!(names(&db).await, "billing.invoices public.B public.a");
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream").await, 1500);
    let mut doctor = db.command(&["doctor", "--config", &db.file(&config)]);
    doctor.exit_code().await;
    assert!(doctor.output().contains("capture public.a") && !doctor.output().contains("would"));
}

async fn columns_change_without_a_gap_and_an_older_relay_does_not_change_them_back(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id serial PRIMARY KEY, a text DEFAULT 'a', b text DEFAULT 'b')").await;
    let keys = format!("tables = ['public.*']\nvia = '{via}'\n");
    let old = db.relay(&config(&format!("{keys}exclude = ['a']")));
    old.logs("relaying").await;
    let (writer, new) =
        (db.connect().await, db.file(config(&format!("{keys}mask = {{ b = 'redact' }}"))));
    let writing = async {
        loop {
            writer.batch_execute("INSERT INTO t DEFAULT VALUES").await.unwrap();
        }
    };
    let changing = async {
        db.until("SELECT count(*) > 100 FROM t").await;
        let report = db.command(&["doctor", "--config", &new]).ends_with(0).await.output();
        assert!(
            report.contains("would change the capture of public.t to: mask b by redact"),
            "{report}"
        );
        assert!(
            db.run(&format!("migrate --config {new}"))
                .await
                .contains("changed the capture of public.t")
        );
        db.value::<i32>("INSERT INTO t DEFAULT VALUES RETURNING id").await
    };
    let changed_by = tokio::select! { id = changing => id, () = writing => unreachable!() };
    writer
        .batch_execute("INSERT INTO t DEFAULT VALUES; CREATE TABLE later (LIKE t INCLUDING ALL)")
        .await
        .unwrap();
    db.until("SELECT count(*) = 2 AND bool_and(spec ? 'mask' AND NOT spec ? 'exclude') FROM courier.captures").await;
    let captured = db.captured().await;
    assert_eq!(captured.len() as i64, db.value::<i64>("SELECT count(*) FROM t").await);
    for (_, change) in captured {
        let id = &change["after"]["id"];
        let is_old =
            id.as_i64() < Some(changed_by.into()) && change["after"] == json!({"id": id, "b": "b"});
        assert!(
            is_old || change["after"] == json!({"id": id, "a": "a", "b": "********"}),
            "{change}"
        );
    }
    assert_eq!(db.status().await["captures"][1]["state"], "ok");
}

async fn a_table_that_is_created_later_loses_no_row(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE older (id integer PRIMARY KEY); INSERT INTO older VALUES (1)").await;
    let relay = db.relay(&config(&format!("tables = ['*']\nvia = '{via}'")));
    relay.logs("relaying").await;
    db.exec("CREATE TABLE later (id integer PRIMARY KEY); INSERT INTO later VALUES (2)").await;
    db.sees(1).await;
    db.exec("INSERT INTO later VALUES (3)").await;
    db.exec("DROP TABLE later; CREATE TABLE later (id integer PRIMARY KEY); INSERT INTO later VALUES (4)").await;
    let mut channels = Vec::from_iter(db.sees(3).await.into_iter().map(|seen| seen.channel));
    channels.sort();
    assert_eq!(channels, ["public.later:2", "public.later:3", "public.later:4"]);
    relay.logs("no longer capturing public.later, which has been dropped").await;
}

async fn a_renamed_table_and_a_detached_partition_do_not_fall_to_a_pattern(via: &str) {
    let db = Db::alone("").await;
    db.exec(
        "CREATE TABLE users (id integer PRIMARY KEY, ssn text) PARTITION BY LIST (id);
         CREATE TABLE one PARTITION OF users FOR VALUES IN (1); CREATE TABLE two PARTITION OF users FOR VALUES IN (2);
         INSERT INTO users VALUES (1, 'SECRET')",
    )
    .await;
    let relay = db.relay(&config(&format!("tables = '*'\nvia = '{via}'\n[captures.private]\ntables = 'users'\nvia = '{via}'\nexclude = 'ssn'")));
    relay.logs("relaying").await;
    db.exec("ALTER TABLE users DETACH PARTITION one; ALTER TABLE users RENAME TO customers").await;
    db.until("SELECT bool_or(former_partitions = '{one}') FROM courier.captures").await;
    db.exec("CREATE TABLE later (id integer PRIMARY KEY)").await;
    relay.logs("capturing public.later").await;
    db.exec("INSERT INTO customers VALUES (2, 'SECRET')").await;
    assert_eq!(names(&db).await, "public.later public.users");
    assert_eq!(db.captured().await[0].1["after"], json!({"id": 2}));
}

#[tokio::test]
async fn removing_a_section_stops_nothing_and_says_so() {
    let db = Db::new().await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY); CREATE TABLE manual (id integer PRIMARY KEY, x text)").await;
    db.run("capture add manual --exclude x").await;
    let migrate = db
        .command(&["migrate", "--config", &db.file(config("tables = ['*', 'typo']"))])
        .ends_with(0)
        .await;
    assert!(
        migrate.log().contains("public.manual was captured by hand")
            && migrate.log().contains("no table matches public.typo")
    );
    assert!(db.value::<bool>("SELECT section IS NULL AND spec ? 'exclude' FROM courier.captures WHERE name = 'public.manual'").await);
    assert!(
        db.refusal("capture add t --exclude y --update")
            .await
            .contains("change them in [captures.shop]")
    );

    let (without, warning) = (
        Mode::Polling.to_stdout(),
        "no longer selects these tables, which are still captured: public.t",
    );
    assert!(db.run(&format!("doctor --config {}", db.file(&without))).await.contains(warning));
    let relay = db.relay(&without);
    relay.logs(warning).await;
    db.exec("INSERT INTO t VALUES (1)").await;
    db.sees(1).await;
    // A section with another name takes the table over.
    db.run(&format!("migrate --config {}", db.file("[captures.renamed]\ntables = 't'"))).await;
    assert!(
        db.value::<bool>(
            "SELECT section = 'renamed' FROM courier.captures WHERE name = 'public.t'"
        )
        .await
    );
}

#[tokio::test]
async fn a_table_that_cannot_be_captured_is_reported_and_delays_no_other() {
    let db = Db::new().await;
    db.exec("CREATE TABLE bad (id integer PRIMARY KEY DEFERRABLE); CREATE TABLE busy (id integer PRIMARY KEY); CREATE TABLE good (); CREATE TABLE twice ()").await;
    let config = config("tables = ['*']\n[captures.second]\ntables = ['tw*']");
    let migrate = db
        .command(&[
            "migrate",
            "--config",
            &db.file(config.replace("['*']", "['*']\nexcept = 'busy'")),
        ])
        .ends_with(1)
        .await;
    assert!(migrate.log().contains("primary key is deferrable"), "{}", migrate.log());
    let writer = db.begin("INSERT INTO busy VALUES (1)").await;
    let _relay = db.relay(&config);
    let status = db.status_says("[captures.shop] is not applied to public.busy: timed out").await;
    assert!(
        status.contains("not applied to public.bad")
            && status.contains("public.twice is selected by both"),
        "{status}"
    );
    assert_eq!(names(&db).await, "public.good");
    writer.batch_execute("COMMIT; DROP TABLE bad, twice").await.unwrap();
    db.until("SELECT bool_and(problems = '[]') FROM courier.capture_sections").await;
    assert_eq!(names(&db).await, "public.busy public.good");
}

#[tokio::test]
async fn a_relay_that_does_not_own_the_schema_needs_migrate_to_apply_its_sections() {
    let mut db = Db::alone("").await;
    db.connect_as("admin").await.batch_execute("CREATE ROLE relay LOGIN").await.unwrap();
    db.exec("SELECT courier.grant_access('relay', 'relay'); CREATE TABLE t (id integer PRIMARY KEY, x text); INSERT INTO t VALUES (1, 'x')").await;
    let config = format!(
        "database.migrate = false\n{}",
        config("tables = 't'\nbackfill = true\nmask = { x = 'hash' }\nmask_key = 'k'")
    );
    let (owner, restricted) = (db.url.clone(), db.url.replace("app@", "relay@"));
    db.url = restricted.clone();
    assert!(
        db.relay(&config)
            .ends_with(1)
            .await
            .log()
            .contains("run pgcourier migrate with this configuration")
    );
    assert!(
        db.run(&format!("migrate --config {} --database {owner}", db.file(&config)))
            .await
            .contains("backfilled 1 row of public.t")
    );
    let relay = db.relay(&config);
    db.sees(1).await;
    assert!(!relay.stop().await.log().contains("ERROR"));
}

#[tokio::test]
async fn mistakes_in_a_section_are_refused_with_their_line() {
    let db = Db::empty().await;
    for (keys, expected) in [
        ("table = ['t']", "did you mean tables?"),
        ("tables = []", "captures.shop.tables: selects nothing"),
        ("tables = 't'\nvia = 'logic'", "did you mean logical?"),
        ("tables = 't'\nmask = { a = 'hash' }", "a hash needs a key"),
        (
            "tables = 't'\nmask = { a = 'hide' }\nmask_key = 'SECRET'",
            "captures.shop.mask.a: unknown value",
        ),
        ("tables = 't'\nmask = 'a'", "write mask = { name = \"value\" }"),
        ("tables = 't'\ninclude = ['a']\nexclude = ['b']", "remove one of them"),
        ("tables = 't'\noutbox = true\nexclude = ['b']", "cannot be left out or masked"),
        ("tables = 't'\ncolumns = { id = 'n' }", "add outbox = true"),
        (
            "tables = 't'\noutbox = true\ncolumns = { aggregate_id = 'n' }",
            "did you mean aggregateid?",
        ),
    ] {
        let error =
            db.command(&["migrate", "--config", &db.file(config(keys))]).ends_with(2).await.log();
        assert!(
            error.contains(expected) && error.contains("-->") && !error.contains("SECRET"),
            "{keys}: {error}"
        );
    }
}

#[tokio::test]
async fn a_migration_captures_a_table_with_sql_alone() {
    let db = Db::new().await;
    let create = "CREATE TABLE t (id integer PRIMARY KEY, a text, b text); SELECT courier.capture('t', exclude => '{a}')";
    db.exec(&format!("BEGIN; {create}; INSERT INTO t VALUES (0); ROLLBACK")).await;
    db.exec(&format!("{create}; INSERT INTO t VALUES (1, 'a', 'b'); DROP TABLE t; {create}")).await;
    db.exec(r#"SELECT courier.capture('t', mask => '{"b": "redact"}'); INSERT INTO t VALUES (2, 'a', 'b')"#).await;
    for (call, expected) in [
        (r#"mask => '{"b": null}'"#, "cannot be null"),
        (r#"mask => '{"b": "hide"}'"#, "not hash, null or redact"),
        (r#"mask => '["b"]'"#, "must be JSON objects"),
        ("include => '{}'", "is empty"),
        ("outbox => true", "has no column aggregatetype"),
    ] {
        let error = db
            .client
            .batch_execute(&format!("SELECT courier.capture('t', {call})"))
            .await
            .unwrap_err();
        assert!(error.as_db_error().unwrap().message().contains(expected), "{call}: {error:?}");
    }
    assert!(
        db.value::<bool>("SELECT courier.stop_capture('t') AND NOT courier.stop_capture('t')")
            .await
    );
    db.exec("INSERT INTO t VALUES (3)").await;
    let rows = Vec::from_iter(
        db.captured().await.into_iter().map(|(_, mut change)| change["after"].take()),
    );
    assert_eq!(json!(rows), json!([{"id": 1, "b": "b"}, {"id": 2, "a": "a", "b": "********"}]));
}

#[tokio::test]
async fn capture_add_checks_all_its_tables_before_it_changes_any() {
    let db = Db::new().await;
    db.exec("CREATE TABLE a (id integer PRIMARY KEY); CREATE TABLE b (LIKE a); INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)").await;
    assert!(db.refusal("capture add a missing b").await.contains("there is no table missing"));
    assert_eq!(names(&db).await, "");
    db.run("capture add a b public.a --backfill").await;
    assert_eq!((names(&db).await, db.captured().await.len()), ("public.a public.b".into(), 2));
}
