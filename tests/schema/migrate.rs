//! Installing the schema.

use crate::support::{Db, Mode, Process, assert_in_order, pg_command, pgcourier, unique};

#[tokio::test]
async fn ten_relays_start_at_once_on_an_empty_database() {
    let db = Db::empty().await;
    let mut relays: Vec<_> = (0..10).map(|_| db.relay(&Mode::Polling.to_stdout())).collect();
    for relay in &relays {
        relay.logs("relaying").await;
    }
    db.until("SELECT count(DISTINCT leader) = 8 FROM courier.cursors").await;
    db.publish_many(100, 30).await;
    assert_in_order(&db.sees(100).await);
    assert!(relays.iter_mut().all(|relay| relay.is_running() && !relay.log().contains("ERROR")));
}

#[tokio::test]
async fn the_printed_script_installs_what_check_accepts() {
    let db = Db::empty().await;
    assert!(
        db.command(&["migrate", "--check"]).ends_with(1).await.log().contains("is not installed")
    );
    let config = db.file("database.shards = 3");
    let script = Process::spawn(pgcourier().args(["migrate", "--print", "--config", &config]))
        .ends_with(0)
        .await
        .output();
    Process::spawn(pg_command("psql").args([
        &db.url,
        "-v",
        "ON_ERROR_STOP=1",
        "-f",
        &db.file(script),
    ]))
    .ends_with(0)
    .await;
    db.command(&["migrate", "--check"]).ends_with(0).await;
    assert!(db.command(&["migrate"]).ends_with(0).await.output().contains("up to date"));
    assert_eq!(db.value::<i32>("SELECT courier.shard_count()").await, 3);
}

#[tokio::test]
async fn two_installs_share_a_database_and_nothing_else() {
    let db = Db::alone("").await;
    let config = Mode::Logical.to_stdout();
    let _relays = [
        db.relay_in(Mode::Logical).await,
        db.relay(&format!("database.schema = 'Other-1'\n{config}")),
    ];
    _relays[1].logs("the WAL feed is streaming").await;
    db.exec("SELECT courier.publish('a', '1'), \"Other-1\".publish('a', '2')").await;
    assert!(db.sees(2).await.iter().all(|message| message.offset == Some(1)));
    db.until("SELECT count(leader) = 8 FROM \"Other-1\".cursors").await;
    assert_eq!(db.seen().len(), 2);
}

#[tokio::test]
async fn a_newer_schema_is_used_only_if_it_says_so() {
    let db = Db::new().await;
    db.exec("INSERT INTO courier.migrations VALUES (900, 1)").await;
    db.relay_in(Mode::Polling).await.stop().await;
    db.exec("INSERT INTO courier.migrations VALUES (901, 900)").await;
    for arguments in [&["migrate"][..], &["migrate", "--check"], &["run", "--sink", "stdout"]] {
        assert!(db.command(arguments).ends_with(1).await.log().contains("too new"));
    }
}

#[tokio::test]
async fn someone_elses_schema_is_left_alone() {
    let db = Db::empty().await;
    db.exec("CREATE SCHEMA courier; CREATE TABLE courier.parcels ()").await;
    assert!(db.command(&["migrate"]).ends_with(1).await.log().contains("in use by something else"));
}

#[tokio::test]
async fn a_role_without_privileges_is_told_what_it_needs() {
    let mut db = Db::empty().await;
    let (role, admin) = (unique(), db.connect_as("admin").await);
    admin.batch_execute(&format!("CREATE ROLE {role} LOGIN")).await.unwrap();
    db.url = db.url.replace("app@", &format!("{role}@"));
    assert!(
        db.command(&["migrate"])
            .ends_with(1)
            .await
            .log()
            .contains("CREATE SCHEMA \"courier\" AUTHORIZATION")
    );
    admin.batch_execute(&format!("CREATE SCHEMA courier AUTHORIZATION {role}")).await.unwrap();
    db.command(&["migrate"]).ends_with(0).await;
}

#[tokio::test]
async fn a_relay_can_run_as_a_role_that_owns_nothing() {
    let mut db = Db::alone("").await;
    db.connect_as("admin")
        .await
        .batch_execute("CREATE ROLE relay LOGIN REPLICATION")
        .await
        .unwrap();
    db.url = db.url.replace("app@", "relay@");
    let config = format!("database.migrate = false\n{}", Mode::Logical.to_stdout());
    assert!(db.relay(&config).ends_with(1).await.log().contains("grant_access"));
    db.exec("SELECT courier.grant_access('relay', 'relay')").await;
    db.exec("DO $$ BEGIN EXECUTE 'DROP TABLE ' || (SELECT partition FROM courier.partitions ORDER BY starts DESC LIMIT 1); END $$").await;
    db.exec("SET synchronous_commit = off; SELECT courier.publish('a', '1')").await;
    let relay = db.relay(&config);
    db.sees(1).await;
    db.led_in(Mode::Logical, &relay).await;
    db.until("SELECT count(*) >= 4 FROM courier.partitions").await;
    assert!(!relay.stop().await.log().contains("ERROR"));
}

#[tokio::test]
async fn an_upgrade_gives_up_rather_than_queue_for_a_lock() {
    let db = Db::empty().await;
    let script = db.run("migrate --print").await;
    db.exec(&script[..script.rfind("\n-- 00").unwrap()]).await;
    let holder = db.begin("LOCK courier.migrations IN SHARE MODE").await;
    assert!(db.refusal("migrate").await.contains("nothing changed, so try again"));
    holder.batch_execute("COMMIT").await.unwrap();
    assert!(db.run("migrate").await.contains("upgraded"));
}

/// Versions 1 to 16 are what the first 16 migrations make, with no definitions applied. Rows are
/// written straight into the tables, since an early version lacks the functions.
#[tokio::test]
async fn a_database_of_each_earlier_version_upgrades_with_nothing_lost() {
    let script = Db::empty().await.run("migrate --print").await;
    // So that a database of any encoding takes it.
    assert!(script.is_ascii());
    for (version, (end, _)) in script.match_indices("\n-- 00").enumerate().skip(1).take(16) {
        let db = Db::empty().await;
        db.exec(&script[..end]).await;
        db.exec(
            "INSERT INTO courier.channels (channel, top_offset) VALUES ('c', 6);
             INSERT INTO courier.stream (shard, seq, id, channel, channel_offset, payload, created_at, size, async_commit)
             SELECT courier.shard_of('c'), nextval(courier.sequence_of(courier.shard_of('c'))), gen_random_uuid(), 'c', n, to_jsonb(n), now(), 2, false
             FROM generate_series(1, 6) n",
        )
        .await;
        // The first is delivered, the second perhaps parked, the third in a gap, and from the fifth a backlog.
        let mut expected = vec![1, 2, 3, 4, 5, 6, 7];
        if version >= 4 {
            db.exec(
                "SELECT courier.register_sink('out', false, NULL, NULL, NULL);
                 UPDATE courier.cursors SET highest = 4, holes = '{[3,4)}' WHERE shard = courier.shard_of('c')",
            )
            .await;
            expected = vec![3, 5, 6, 7];
        }
        if version >= 5 {
            db.exec("SELECT courier.park('out', courier.shard_of('c'), 0, '{2}', '{t}', '{refused}', '{t}', NULL)").await;
            expected.insert(0, 2);
        }
        assert!(db.run("migrate").await.contains(&format!("from version {version} ")));
        db.publish("c", 7).await;
        let _relay = db.relay(&crate::support::Mode::Polling.to_stdout());
        assert_eq!(
            Vec::from_iter(db.sees(expected.len()).await.iter().map(|seen| seen.offset.unwrap())),
            expected,
            "version {version}"
        );
    }
}
