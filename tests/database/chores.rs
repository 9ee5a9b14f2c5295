//! Dumps, restores, role settings and access levels.

use crate::support::{Cluster, Db, Dump, Mode, Process, pg_command, unique};
use crate::upgrade::release;

const EPOCH: &str = "SELECT epoch FROM courier.publish('a', '1')";

/// A new database from a dump of only the schema, made as Rails makes structure.sql.
async fn from_schema_of(db: &Db, options: &[&str]) -> Db {
    let (path, copy) = (db.file(""), Db::empty().await);
    let mut dump = pg_command("pg_dump");
    dump.args(["--schema-only", "--no-privileges", "--no-owner", "-f", &path]).args(options);
    Process::spawn(dump.arg(&db.url)).ends_with(0).await;
    let load = ["-X", "-v", "ON_ERROR_STOP=1", "-f", &path, &copy.url];
    Process::spawn(pg_command("psql").args(load)).ends_with(0).await;
    copy
}

#[tokio::test]
async fn a_dump_of_only_the_schema_just_works() {
    let db = Db::new().await;
    db.exec("CREATE TABLE orders (id integer PRIMARY KEY)").await;
    db.run("capture add orders").await;
    db.run("reshard 3").await;
    for (options, migrates) in [(&[][..], false), (&["-T", "courier.stream_[0-9]*"][..], true)] {
        let copy = from_schema_of(&db, options).await;
        let partitions = copy.value::<i64>("SELECT count(*) FROM courier.partitions").await;
        assert_eq!(partitions == 0, !options.is_empty());
        let epoch = copy.value::<String>(EPOCH).await;
        copy.exec("INSERT INTO orders VALUES (1); SELECT courier.put('b', 'k', '1'), courier.schedule('c', '1', now())").await;
        for command in ["doctor", "status", "migrate --check"] {
            copy.run(command).await;
        }
        if migrates {
            assert!(copy.run("migrate").await.contains("up to date"));
        }
        let _relay =
            copy.relay(&format!("database.migrate = false\n{}", Mode::Polling.to_stdout()));
        copy.sees(4).await;
        assert_eq!(copy.value::<String>(EPOCH).await, epoch);
        copy.status_says("nothing needs attention").await;
        copy.run("capture add orders").await;
        copy.run("capture remove orders").await;
        copy.exec("INSERT INTO orders VALUES (2)").await;
        assert_eq!(copy.value::<i64>("SELECT count(*) FROM courier.stream").await, 5);
    }
}

#[tokio::test]
async fn so_does_one_from_the_first_release() {
    let copy = from_schema_of(&release::install(Db::empty().await, "").await, &[]).await;
    assert!(copy.refusal("status").await.contains("run pgcourier migrate"));
    release::upgrade(&copy).await;
    copy.value::<String>(EPOCH).await;
    let _relay = copy.relay(&Mode::Polling.to_stdout());
    copy.sees(1).await;
}

/// A restore of `db` on a server where `pg_walfile_name` raises an error.
async fn restored_without_wal_names(db: &Db) -> Db {
    let hosted = Db::empty().await;
    let refuse = "ALTER FUNCTION pg_catalog.pg_walfile_name RENAME TO original;
                  CREATE FUNCTION pg_catalog.pg_walfile_name(lsn pg_lsn) RETURNS text LANGUAGE plpgsql
                  AS $$ BEGIN RAISE 'not supported here'; END $$";
    hosted.connect_as("admin").await.batch_execute(refuse).await.unwrap();
    Dump::of(db).await.restore(&hosted, &[]).await;
    hosted
}

#[tokio::test]
async fn publishing_works_where_the_server_will_not_name_wal_files() {
    let current = restored_without_wal_names(&Db::new().await).await;
    let old = restored_without_wal_names(&release::install(Db::empty().await, "").await).await;
    assert!(old.client.batch_execute(EPOCH).await.is_err());
    old.command(&["doctor"]).ends_with(1).await;
    release::upgrade(&old).await;
    for db in [current, old] {
        db.value::<String>(EPOCH).await;
        assert!(db.run("doctor").await.contains("hides its timeline"));
        let _relay = db.relay(&Mode::Polling.to_stdout());
        db.sees(1).await;
    }
}

#[tokio::test]
async fn doctor_fails_if_publishing_would() {
    let db = Db::new().await;
    db.exec("CREATE OR REPLACE FUNCTION courier.timeline() RETURNS text LANGUAGE sql AS 'SELECT (1 / 0)::text'").await;
    assert!(db.command(&["doctor"]).ends_with(1).await.output().contains("fail  publishing"));
}

#[tokio::test]
async fn a_roles_transaction_timeout_stops_no_command_or_relay() {
    let cluster = Cluster::of_build("CURRENT", "");
    let db = Db::create(cluster.port, Some(cluster)).await;
    db.exec("CREATE TABLE orders AS SELECT 1 AS id; ALTER TABLE orders ADD PRIMARY KEY (id)").await;
    let blocker = db.begin("SELECT pg_current_xact_id()").await;
    db.exec("ALTER ROLE app SET transaction_timeout = '300ms'").await;
    let relay = db.relay(&Mode::Logical.to_stdout());
    relay.logs("relaying").await;
    let capture = db.command(&["capture", "add", "orders", "--via", "logical", "--backfill"]);
    // Both slots have to wait for the blocker, for longer than the timeout.
    db.until("SELECT count(*) = 2 FROM pg_stat_activity WHERE wait_event = 'transactionid' AND query_start < now() - interval '1 s'").await;
    blocker.batch_execute("COMMIT").await.unwrap();
    capture.ends_with(0).await;
    db.sees(1).await;
    db.led_in(Mode::Logical, &relay).await;
    assert!(!relay.log().contains("timeout"), "{}", relay.log());
}

#[tokio::test]
async fn a_role_that_may_only_append_can_read_and_change_nothing() {
    let (db, role) = (Db::new().await, unique());
    db.connect_as("admin").await.batch_execute(&format!("CREATE ROLE {role} LOGIN")).await.unwrap();
    db.exec(&format!(
        "SELECT courier.put('c', 'k', '\"secret\"'), courier.grant_access('{role}', 'append')"
    ))
    .await;
    let client = db.connect_as(&role).await;
    let allowed = r#"SELECT courier.publish('c', '1'), courier.publish_bytes('c', 'x'), courier.schedule('c', '1', now());
                     SELECT courier.publish_batch('[{"channel": "c", "payload": 1}]')"#;
    client.batch_execute(allowed).await.unwrap();
    for call in [
        "put('c', 'k', '1', expected_offset => -1)",
        "put_bytes('c', 'k', 'x', expected_offset => -1)",
        "remove('c', 'k', expected_offset => -1)",
        "clear('c')",
        "cancel('c', 'k')",
        "state('c')",
        "history('c')",
        "stream",
    ] {
        let error =
            client.batch_execute(&format!("SELECT * FROM courier.{call}")).await.unwrap_err();
        assert_eq!(error.code().unwrap().code(), "42501", "{call}");
    }
    let recorded =
        format!("SELECT access FROM courier.grantees WHERE role = '{role}' AND missing = '{{}}'");
    assert_eq!(db.value::<String>(&recorded).await, "append");
}
