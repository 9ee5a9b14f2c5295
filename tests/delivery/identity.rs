//! Copies of the database: which of them keep the installation's id, and which get their own.

use std::collections::HashSet;

use futures_util::future::join_all;

use crate::support::{
    Broker, Cluster, Db, Dump, Kind, Mode, Seen, eventually, on_sinks, pg_command, unique,
};

on_sinks!(a_copy_from_a_template_is_its_own_installation: redis_streams, jetstream, kafka_once);
on_sinks!(a_promoted_backup_beside_its_original_becomes_its_own_installation: redis_streams, kafka_once);

async fn id(db: &Db) -> String {
    db.value("SELECT id::text FROM courier.installation").await
}

/// Runs a relay until it has delivered `count` new messages, and stops it. Returns its log.
async fn deliver(db: &Db, broker: &Broker, count: usize) -> String {
    let relay = db.relay(&broker.sink("s"));
    relay.logs("relaying").await;
    db.publish_many(count, 1).await;
    db.drained().await;
    relay.stop().await.log()
}

/// Runs `sql` while nobody is connected to `db`, and then connects to the database `name`.
async fn while_disconnected(db: &mut Db, sql: &str, name: &str) {
    let admin = Db::open(db.port, "postgres", None).await.connect_as("admin").await;
    let disconnect =
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = $1";
    admin.execute(disconnect, &[&db.name]).await.unwrap();
    admin.batch_execute(sql).await.unwrap();
    let Db { name, url, client, .. } = Db::open(db.port, name, None).await;
    (db.name, db.url, db.client) = (name, url, client);
}

/// As `createdb -T` does.
async fn copy_of(db: &mut Db) -> Db {
    let (original, copy) = (db.name.clone(), unique());
    let create = format!("CREATE DATABASE {copy} OWNER app TEMPLATE {original}");
    while_disconnected(db, &create, &original).await;
    Db::open(db.port, &copy, None).await
}

/// Waits for `count` messages, and asserts that each is stored once and has a position of its own.
async fn assert_stored_once(broker: &Broker, count: usize) {
    let seen = broker.sees(count).await;
    let position = |message: &Seen| (message.epoch.clone(), message.offset);
    let positions: HashSet<_> = seen.iter().map(position).collect();
    assert_eq!((seen.len(), positions.len()), (count, count));
}

async fn a_copy_from_a_template_is_its_own_installation(kind: Kind) {
    let mut original = Db::with_one_shard().await;
    let (broker, original_id) = (Broker::new(kind, &original).await, id(&original).await);
    let unused = copy_of(&mut original).await;
    deliver(&original, &broker, 20).await;
    let used = copy_of(&mut original).await;
    let all = [&original, &unused, &used];
    let relays = all.map(|db| db.relay(&broker.sink("s")));
    join_all(relays.iter().map(|relay| relay.logs("relaying"))).await;
    for _ in 0..3 {
        for db in all {
            db.publish_many(10, 1).await;
            db.drained().await;
        }
    }
    assert_stored_once(&broker, 110).await;
    let ids = join_all(all.map(id)).await;
    assert_eq!((&ids[0], HashSet::<&String>::from_iter(&ids).len()), (&original_id, 3));
    assert_eq!(
        relays.each_ref().map(|relay| relay.log().contains("is a copy")),
        [false, true, true]
    );
}

#[tokio::test]
async fn a_dump_restored_beside_its_original_is_its_own_installation() {
    let original = Db::with_one_shard().await;
    let broker = Broker::new(Kind::RedisStreams, &original).await;
    deliver(&original, &broker, 20).await;
    let copy = Db::empty().await;
    Dump::of(&original).await.restore(&copy, &[]).await;
    for db in [&original, &copy, &original, &copy] {
        deliver(db, &broker, 10).await;
    }
    assert_stored_once(&broker, 60).await;
    assert_ne!(id(&original).await, id(&copy).await);
}

#[tokio::test]
async fn a_renamed_database_and_one_that_takes_its_place_keep_the_id() {
    let mut db = Db::with_one_shard().await;
    let (broker, first_id) = (Broker::new(Kind::RedisStreams, &db).await, id(&db).await);
    deliver(&db, &broker, 10).await;
    let name = unique();
    let rename = format!("ALTER DATABASE {} RENAME TO {name}", db.name);
    while_disconnected(&mut db, &rename, &name).await;
    deliver(&db, &broker, 10).await;

    // Only the broker's cursor, under the same id, knows that the snapshot's backlog was delivered.
    db.publish_many(10, 1).await;
    let mut snapshot = copy_of(&mut db).await;
    deliver(&db, &broker, 0).await;
    let set_aside = format!("ALTER DATABASE {name} RENAME TO {name}_old");
    while_disconnected(&mut db, &set_aside, &format!("{name}_old")).await;
    let swap_in = format!("ALTER DATABASE {} RENAME TO {name}", snapshot.name);
    while_disconnected(&mut snapshot, &swap_in, &name).await;
    deliver(&snapshot, &broker, 10).await;
    assert_stored_once(&broker, 40).await;
    assert_eq!(id(&snapshot).await, first_id);
}

#[tokio::test]
async fn a_database_that_may_be_a_copy_delivers_nothing_until_it_is_told() {
    let original = Db::alone_with_one_shard().await;
    let broker = Broker::new(Kind::RedisStreams, &original).await;
    deliver(&original, &broker, 10).await;
    // All the tests' clusters are copies of one template, and so have one identifier.
    original.exec("UPDATE courier.home SET system_identifier = 1").await;
    let dump = Dump::of(&original).await;
    for (answer, delivered) in [("new", 10), ("keep", 20)] {
        let db = Db::empty().await;
        dump.restore(&db, &[]).await;
        let relay = db.relay(&broker.sink("s"));
        let command = format!("pgcourier identity {answer}");
        relay.logs(&command).await;
        db.publish_many(10, 1).await;
        assert!(!db.status_says(&command).await.contains("sinks remove"));
        assert_eq!(broker.seen().await.len(), delivered);
        assert!(db.run(&format!("identity {answer}")).await.contains(&id(&db).await));
        assert_stored_once(&broker, delivered + 10).await;
        assert_eq!(id(&db).await == id(&original).await, answer == "keep");
        assert_eq!(db.status().await["installation"]["state"], "own");
    }
}

#[tokio::test]
async fn a_database_with_no_cursor_in_a_broker_is_never_asked_about() {
    let original = Db::alone_with_one_shard().await;
    original.relay_in(Mode::Polling).await.stop().await;
    let db = Db::empty().await;
    Dump::of(&original).await.restore(&db, &[]).await;
    let _relay = db.relay_in(Mode::Polling).await;
    assert_ne!(id(&db).await, id(&original).await);
}

#[tokio::test]
async fn running_relays_take_up_a_new_id_and_repeat_nothing() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    let relays = [(); 2].map(|()| db.relay(&broker.sink("s")));
    db.until("SELECT count(DISTINCT leader) = 2 FROM courier.cursors").await;
    db.publish_many(50, 20).await;
    db.run("identity new").await;
    let mut published = 50;
    eventually("both relays have connected again", async || {
        db.publish_many(20, 20).await;
        published += 20;
        relays.iter().all(|relay| relay.log().matches("relaying").count() == 2)
    })
    .await;
    db.drained().await;
    assert_eq!(broker.sees(published).await.len(), published);
}

/// Nothing in the database tells this from a failover. The broker does.
async fn a_promoted_backup_beside_its_original_becomes_its_own_installation(kind: Kind) {
    let original = Db::alone_with_one_shard().await;
    let (broker, original_id) = (Broker::new(kind, &original).await, id(&original).await);
    deliver(&original, &broker, 10).await;
    let (backup, _link) = original.cluster().standby().await;
    backup.ctl(&["promote"]);
    let copy = Db::open(backup.port, &original.name, Some(backup)).await;
    let _original_relay = original.relay(&broker.sink("s"));
    original.publish_many(50, 1).await;
    original.drained().await;
    let relay = copy.relay(&broker.sink("s"));
    // The copy's first cursor in the broker is from before those 50.
    relay.logs("does not fit this database").await;
    let mut published = 60;
    let mut publish_in_both = async || {
        for db in [&original, &copy] {
            db.publish_many(5, 1).await;
            db.drained().await;
            published += 5;
        }
    };
    eventually("the copy has an id of its own", async || {
        publish_in_both().await;
        id(&copy).await != original_id
    })
    .await;
    publish_in_both().await;
    assert_stored_once(&broker, published).await;
    assert_eq!(id(&original).await, original_id);
    relay.logs("one is a copy").await;
}

#[tokio::test]
async fn a_failover_and_pg_upgrade_keep_the_id() {
    let db = Db::alone_with_one_shard().await;
    let (broker, first_id) = (Broker::new(Kind::RedisStreams, &db).await, id(&db).await);
    deliver(&db, &broker, 10).await;
    let (standby, _link) = db.cluster().standby().await;
    standby.ctl(&["promote"]);
    deliver(&db, &broker, 10).await;
    let db = Db::open(standby.port, &db.name, Some(standby)).await;
    assert!(deliver(&db, &broker, 10).await.contains("failed over"));

    db.cluster().ctl(&["stop"]);
    let new = Cluster::without_data();
    let initdb = "-D data -U admin -A trust -E UTF8 --locale=C --no-sync";
    new.run(pg_command("initdb").args(initdb.split(' ')));
    new.configure("listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nfsync = off");
    let (old_port, new_port) = (db.port.to_string(), new.port.to_string());
    let mut upgrade = pg_command("pg_upgrade");
    upgrade.args(["-U", "admin", "-p", &old_port, "-P", &new_port, "-D", "data"]);
    new.run(
        upgrade.arg("-d").arg(db.cluster().data()).arg("-b").arg(std::env::var("PG_BIN").unwrap()),
    );
    new.ctl(&["start"]);
    let db = Db::open(new.port, &db.name, Some(new)).await;
    deliver(&db, &broker, 10).await;
    assert_stored_once(&broker, 40).await;
    assert_eq!(id(&db).await, first_id);
}
