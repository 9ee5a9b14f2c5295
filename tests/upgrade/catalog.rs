//! What an upgrade of the release's schema changes, and what it leaves alone.

use super::release;
use crate::support::{Db, Mode, Process, pg_command, unique};

/// The functions that hold the installation's state, which no upgrade may replace.
const STATEFUL: [&str; 7] = [
    "era",
    "follows_failover",
    "max_payload",
    "sequence_of",
    "shard_count",
    "stream_time",
    "timeline",
];

/// Every table, type, index, view, function body, owner and privilege, as `pg_dump` writes them.
/// The daily partitions are left out, since midnight may fall between two installs.
async fn catalog(db: &Db) -> Vec<String> {
    let mut dump = pg_command("pg_dump");
    dump.args(["--schema-only", "--exclude-table", "courier.stream_2*", &db.url]);
    let text = Process::spawn(&mut dump).ends_with(0).await.output();
    // psql's commands in the dump contain a random key.
    text.lines().filter(|line| !line.starts_with('\\')).map(String::from).collect()
}

#[tokio::test]
async fn an_upgraded_schema_equals_a_fresh_one() {
    let (fresh, prefix) = (Db::new().await, unique());
    let mut grants = String::new();
    for access in ["publish", "read", "relay"] {
        let create = format!("CREATE ROLE {prefix}_{access}");
        fresh.connect_as("admin").await.batch_execute(&create).await.unwrap();
        grants += &format!("SELECT courier.grant_access('{prefix}_{access}', '{access}');");
    }
    fresh.exec(&grants).await;
    let expected = catalog(&fresh).await;
    assert!(expected.iter().any(|line| line.contains(&format!("{prefix}_relay"))));

    for way in ["by the owner", "by a superuser", "by another tool"] {
        let mut db = release::install(Db::empty().await, "").await;
        db.exec(&grants).await;
        if way != "by the owner" {
            db.url = db.url.replace("app@", "admin@");
        }
        if way == "by another tool" {
            let script = db.file(release::upgrade_script(&db).await);
            let mut psql = pg_command("psql");
            psql.args([&db.url, "-qAt1", "-v", "ON_ERROR_STOP=1", "-f", &script]);
            let psql = Process::spawn(psql.args(["-c", "SELECT current_user"])).ends_with(0).await;
            assert_eq!(psql.output().trim(), "admin", "the tool must get its own role back");
        } else {
            release::upgrade(&db).await;
        }
        let found = catalog(&db).await;
        let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
        assert_eq!((difference, found.len()), (None, expected.len()), "upgraded {way}");
        db.run("migrate --check").await;
    }
}

/// A function or view that no definition replaces would live on in its released form, with its only
/// source in a frozen file.
#[tokio::test]
async fn an_upgrade_replaces_every_function_and_view_except_the_stateful_ones() {
    let db = release::install(Db::empty().await, "").await;
    release::upgrade(&db).await;
    let untouched = "SELECT array_agg(name ORDER BY name) FROM (
            SELECT proname::text, xmin FROM pg_proc WHERE pronamespace = 'courier'::regnamespace
            UNION ALL
            SELECT relname::text, r.xmin FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class
            WHERE relnamespace = 'courier'::regnamespace
        ) AS objects (name, written_by)
        WHERE NOT written_by = (SELECT xmin FROM courier.migrations ORDER BY version DESC LIMIT 1)";
    // Migration 18 rewrites timeline(), unless it returns null.
    assert_eq!(
        db.value::<Vec<String>>(untouched).await,
        Vec::from_iter(STATEFUL.into_iter().filter(|name| *name != "timeline")),
        "define each of the others in migrations/definitions/, or drop it in a migration"
    );
}

#[tokio::test]
async fn settings_a_reshard_and_epochs_survive_an_upgrade() {
    let config = "[database]\nshards = 3\nmax_payload = 1000\nrotate_epoch_on_failover = false";
    let db = release::install(Db::empty().await, config).await;
    release::run(&db, "reshard 5").await;
    // As after an interrupted maintenance step, and on a server that hides its WAL file names.
    db.exec(
        "SELECT courier.publish('a', '1'), courier.fence_default('2020-01-09Z');
         CREATE OR REPLACE FUNCTION courier.timeline() RETURNS text LANGUAGE sql AS 'SELECT NULL::text'",
    )
    .await;
    let state = "SELECT (courier.shard_count(), courier.era(), courier.sequence_of(4), courier.max_payload(),
                         courier.follows_failover(), courier.stream_time() < '2020-01-09Z', courier.timeline())::text";
    let epoch: String = db.value("SELECT (courier.top('a')).epoch").await;
    release::upgrade(&db).await;
    assert_eq!(db.value::<String>(state).await, "(5,1,courier.stream_seq_4,1000,f,t,)");
    let next = "SELECT channel_offset || ' ' || epoch FROM courier.publish('a', '2')";
    assert_eq!(db.value::<String>(next).await, format!("2 {epoch}"));
}

#[tokio::test]
async fn neither_an_older_relay_nor_an_equal_one_applies_its_definitions() {
    let db = Db::new().await;
    let versions = "SELECT array_agg(xmin::text ORDER BY oid) FROM pg_proc
                    WHERE pronamespace = 'courier'::regnamespace";
    let before: Vec<String> = db.value(versions).await;
    assert!(release::run(&db, "migrate").await.contains("up to date"));
    assert!(db.run("migrate").await.contains("up to date"));
    let config = Mode::Polling.to_stdout();
    let _relays = [release::relay(&db, &config), db.relay(&config)];
    db.until("SELECT count(DISTINCT leader) = 2 FROM courier.cursors").await;
    assert_eq!(db.value::<Vec<String>>(versions).await, before);
    let latest: i32 = db.value("SELECT max(version) FROM courier.migrations").await;
    assert_eq!(db.run(&format!("migrate --print --after {latest}")).await.trim(), "");
}

#[tokio::test]
async fn ten_relays_upgrade_at_once() {
    let db = release::install(Db::empty().await, "").await;
    let mut relays = Vec::from_iter((0..10).map(|_| db.relay(&Mode::Polling.to_stdout())));
    db.until("SELECT count(*) = 10 FROM courier.relays").await;
    assert!(relays.iter_mut().all(|relay| relay.is_running() && !relay.log().contains("ERROR")));
}
