//! What is particular to logical mode.

use nix::sys::signal::Signal;

use crate::support::{Broker, Db, Fault, Kind, Mode, assert_in_order, eventually};

const NO_SLOT: &str = "NOT EXISTS (SELECT FROM pg_replication_slots)";

#[tokio::test]
async fn in_steady_state_no_row_is_read_and_no_writer_notifies() {
    let db = Db::alone("").await;
    let _relay = db.relay_in(Mode::Logical).await;
    db.until("pg_try_advisory_xact_lock_shared(courier.lock_key('bell'))").await;
    // Publishing goes on with the owner's rights, but a poll would fail from here on.
    db.exec("REVOKE SELECT ON courier.stream FROM app; GRANT SELECT (shard, seq, id, created_at) ON courier.stream TO app").await;
    db.exec("DO $$ BEGIN EXECUTE 'DROP TABLE ' || (SELECT partition FROM courier.partitions WHERE starts <= now() AND ends > now()); END $$").await;
    db.publish("in the default partition", 1).await;
    db.exec("DELETE FROM courier.stream; SELECT courier.extend_partitions()").await;
    for n in 0..50 {
        db.publish("in a new partition", n).await;
    }
    assert_in_order(&db.sees(51).await);
}

#[tokio::test]
async fn a_killed_walsender_loses_and_repeats_nothing() {
    let db = Db::alone("").await;
    let relay = db.relay_in(Mode::Logical).await;
    for _ in 0..3 {
        let slot: String = db.value("SELECT slot_name::text FROM pg_replication_slots").await;
        db.publish_many(1000, 20).await;
        db.exec("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots").await;
        db.publish_many(1000, 20).await;
        db.until(&format!("SELECT bool_and(slot_name <> '{slot}') FROM pg_replication_slots"))
            .await;
        db.drained().await;
        db.led_in(Mode::Logical, &relay).await;
    }
    assert_eq!(db.seen().len(), 6000);
    assert_in_order(&db.seen());
}

#[tokio::test]
async fn an_invalidated_slot_loses_nothing() {
    let db = Db::alone("max_slot_wal_keep_size = 0").await;
    let relay = db.relay(&format!("relay.lease = '60s'\n{}", Mode::Logical.to_stdout()));
    db.led_in(Mode::Logical, &relay).await;
    let (admin, slot) = (
        db.connect_as("admin").await,
        db.value::<String>("SELECT slot_name::text FROM pg_replication_slots").await,
    );
    relay.signal(Signal::SIGSTOP);
    for _ in 0..3 {
        db.publish_many(100, 20).await;
        admin.batch_execute("SELECT pg_switch_wal(); CHECKPOINT").await.unwrap();
    }
    db.until(&format!("NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = '{slot}' AND wal_status <> 'lost')")).await;
    relay.signal(Signal::SIGCONT);
    assert_in_order(&db.sees(300).await);
}

#[tokio::test]
async fn a_stalled_sink_does_not_stall_the_slot() {
    let db = Db::alone("wal_sender_timeout = 1s").await;
    let mut broker = Broker::new(Kind::RedisStreams, &db).await;
    let (proxy, _turn) = broker.behind_proxy().await;
    let relay = db.relay(&format!("{}{}", Mode::Logical.to_stdout(), broker.sink("stalled")));
    db.led_in(Mode::Logical, &relay).await;
    let walsender = "SELECT active_pid FROM pg_replication_slots";
    let before: i32 = db.value(walsender).await;
    proxy.set(Fault::BlackHole);
    db.publish_many(40_000, 20).await;
    let end: String = db.value("SELECT pg_current_wal_lsn()::text").await;
    db.until(&format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots")).await;
    db.until("SELECT bool_or(last_error IS NOT NULL) FROM courier.cursors").await;
    assert_eq!(db.value::<i32>(walsender).await, before);
    proxy.set(Fault::None);
    db.drained().await;
    assert!(relay.peak_memory() < 128);
    for seen in [broker.seen().await, db.seen()] {
        assert_eq!(seen.len(), 40_000);
        assert_in_order(&seen);
    }
}

#[tokio::test]
async fn writes_elsewhere_retain_no_wal() {
    let db = Db::alone("").await;
    let _relay = db.relay_in(Mode::Logical).await;
    let other = Db::create(db.port, None).await;
    for busy in [&db, &other] {
        busy.exec("CREATE TABLE noise AS SELECT generate_series(1, 100000)").await;
    }
    let (admin, end) = (
        db.connect_as("admin").await,
        db.value::<String>("SELECT pg_current_wal_lsn()::text").await,
    );
    eventually("the slot has let go", async || {
        // A slot moves on at the records of running transactions, which a checkpoint writes.
        admin.batch_execute("CHECKPOINT").await.unwrap();
        db.value(&format!("SELECT restart_lsn >= '{end}' FROM pg_replication_slots")).await
    })
    .await;
}

#[tokio::test]
async fn no_slot_outlives_its_relay() {
    let db = Db::alone("").await;
    db.relay_in(Mode::Logical).await.stop().await;
    db.until(NO_SLOT).await;
    drop(db.relay_in(Mode::Logical).await);
    db.until(NO_SLOT).await;
    // While the slot waits for this transaction the relay polls, and its death is still noticed.
    let _long = db.begin("SELECT pg_current_xact_id()").await;
    let relay = db.relay(&Mode::Logical.to_stdout());
    db.until(&format!("NOT ({NO_SLOT})")).await;
    db.publish("a", 1).await;
    db.sees(1).await;
    drop(relay);
    db.until(NO_SLOT).await;
}

#[tokio::test]
async fn modes_can_be_changed_and_mixed() {
    let db = Db::alone("").await;
    for mode in [Mode::Polling, Mode::Logical, Mode::Polling, Mode::Logical] {
        let relay = db.relay_in(mode).await;
        db.publish_many(1000, 20).await;
        relay.stop().await;
    }
    let _relays = [Mode::Polling, Mode::Logical].map(|mode| db.relay(&mode.to_stdout()));
    db.until("SELECT count(DISTINCT leader) = 2 AND count(*) FILTER (WHERE feed = 'logical') = 4 FROM courier.cursors").await;
    db.publish_many(1000, 20).await;
    db.drained().await;
    assert_eq!(db.seen().len(), 5000);
    assert_in_order(&db.seen());
}

#[tokio::test]
async fn what_logical_mode_lacks_is_explained_with_its_fix() {
    let db = Db::alone("wal_level = replica").await;
    let refusal = async |db: &Db| db.relay(&Mode::Logical.to_stdout()).ends_with(1).await.log();
    assert!(
        refusal(&db)
            .await
            .contains("wal_level is \"replica\"\nhint: run ALTER SYSTEM SET wal_level = logical")
    );
    let db = Db::alone("").await;
    let admin = db.connect_as("admin").await;
    let taken =
        format!("ALTER ROLE app NOREPLICATION; REVOKE CREATE ON DATABASE {} FROM app", db.name);
    admin.batch_execute(&taken).await.unwrap();
    for _ in 0..2 {
        let log = refusal(&db).await;
        let fix = log.split("hint: run ").nth(1).unwrap().split([',', '(']).next().unwrap();
        admin.batch_execute(fix).await.unwrap();
    }
    db.relay_in(Mode::Logical).await;
}

#[tokio::test]
async fn with_no_free_slot_the_relay_warns_and_polls() {
    let db = Db::alone("max_replication_slots = 1").await;
    db.exec("SELECT pg_create_physical_replication_slot('taken')").await;
    let relay = db.relay(&Mode::Logical.to_stdout());
    relay.logs("all replication slots are in use").await;
    db.publish("a", 1).await;
    db.sees(1).await;
    db.exec("SELECT pg_drop_replication_slot('taken')").await;
    db.led_in(Mode::Logical, &relay).await;
}

#[tokio::test]
async fn a_walsender_that_hangs_delays_nothing_for_long() {
    let db = Db::alone("").await;
    let relay = db.relay_in(Mode::Logical).await;
    let walsender =
        nix::unistd::Pid::from_raw(db.value("SELECT active_pid FROM pg_replication_slots").await);
    nix::sys::signal::kill(walsender, Signal::SIGSTOP).unwrap();
    db.publish_many(100, 20).await;
    db.drained().await;
    assert!(!relay.log().contains("ERROR"), "the connection was given up before the rows came");
    nix::sys::signal::kill(walsender, Signal::SIGCONT).unwrap();
    db.led_in(Mode::Logical, &relay).await;
    assert_eq!(db.seen().len(), 100);
}

#[tokio::test]
async fn a_dropped_publication_reorders_nothing() {
    let db = Db::alone("").await;
    let _relay = db.relay_in(Mode::Logical).await;
    db.publish("a", 1).await;
    for sql in ["DROP PUBLICATION pgcourier_courier", "SELECT courier.ensure_publication()"] {
        db.exec(sql).await;
        db.publish("a", 2).await;
    }
    assert_in_order(&db.sees(3).await);
}
