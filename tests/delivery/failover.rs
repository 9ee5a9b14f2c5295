//! When the database goes back in time: promotion, crashes and restores.

use std::collections::HashSet;

use futures_util::future::join_all;

use crate::support::{
    Broker, Cluster, Db, Fault, Kind, Mode, Process, Seen, assert_in_order, eventually,
    in_both_modes, pg_command,
};

in_both_modes!(
    the_relay_follows_a_promotion_under_load,
    a_standby_that_was_behind_loses_nothing_that_it_has,
    an_asynchronous_commit_is_not_sent_before_it_is_durable,
    a_dump_restored_into_a_fresh_cluster_goes_on,
    nothing_is_sent_before_a_synchronous_standby_has_it,
);

async fn replicated(db: &Db) {
    let end: String = db.value("SELECT pg_current_wal_flush_lsn()::text").await;
    let (admin, sql) = (
        db.connect_as("admin").await,
        format!(
            "SELECT FROM pg_stat_replication WHERE application_name = 'standby' AND flush_lsn >= '{end}'"
        ),
    );
    eventually("the standby has it", async || !admin.query(&sql, &[]).await.unwrap().is_empty())
        .await;
}

/// Lists the standby first, so that the relay has to skip it.
fn name_both(db: &mut Db, standby: &Cluster) {
    db.url = format!(
        "postgres://app@127.0.0.1:{},127.0.0.1:{}/{}?target_session_attrs=read-write",
        standby.port, db.port, db.name
    );
}

/// Crashes the present cluster and makes `db` use `next`.
async fn move_to(db: &mut Db, next: Cluster) {
    db.port = next.port;
    db.cluster = Some(next);
    db.client = db.connect().await;
}

async fn assert_all_arrived(db: &Db, seen: &[Seen]) {
    let seen: HashSet<_> = seen.iter().map(|message| &message.id).collect();
    let stored: Vec<String> = db.value("SELECT array_agg(id::text) FROM courier.stream").await;
    assert!(stored.iter().all(|id| seen.contains(id)));
}

async fn the_relay_follows_a_promotion_under_load(mode: Mode) {
    let mut db = Db::alone("").await;
    let (standby, _link) = db.cluster().standby().await;
    name_both(&mut db, &standby);
    let relay = db.relay_in(mode).await;
    let writer = db.connect().await;
    let load = tokio::spawn(async move {
        let publish = "SELECT courier.publish('c' || (random() * 20)::int, '1'), pg_sleep(0.002)";
        while writer.batch_execute(publish).await.is_ok() {}
    });
    db.sees(200).await;
    replicated(&db).await;
    db.cluster = None;
    load.await.unwrap();
    standby.ctl(&["promote"]);
    move_to(&mut db, standby).await;
    db.publish_many(100, 10).await;
    relay.logs("failed over").await;
    db.drained().await;
    db.led_in(mode, &relay).await;
    assert_all_arrived(&db, &db.seen()).await;
    assert_in_order(&db.seen());
}

/// The new primary hands out the lost rows' `seq` and offsets again, and the brokers' cursors and
/// terms are ahead of it.
async fn a_standby_that_was_behind_loses_nothing_that_it_has(mode: Mode) {
    let mut db = Db::alone("").await;
    let brokers = join_all(
        [Kind::RedisStreams, Kind::JetStream, Kind::KafkaOnce].map(|kind| Broker::new(kind, &db)),
    )
    .await;
    let sinks: String =
        brokers.iter().map(|broker| broker.sink(&format!("{:?}", broker.kind))).collect();
    let config = mode.to_stdout() + &sinks;
    let (standby, link) = db.cluster().standby().await;
    name_both(&mut db, &standby);
    let relay = db.relay(&config);
    db.publish_many(100, 1).await;
    db.drained().await;
    replicated(&db).await;
    link.set(Fault::Down);
    relay.stop().await;
    let relay = db.relay(&config);
    db.led_in(mode, &relay).await;
    db.publish_many(200, 1).await;
    db.drained().await;
    relay.stop().await;
    standby.ctl(&["promote"]);
    move_to(&mut db, standby).await;
    db.publish_many(300, 1).await;
    let _relay = db.relay(&config);
    db.drained().await;
    for seen in
        join_all(brokers.iter().map(|broker| broker.sees(600))).await.into_iter().chain([db.seen()])
    {
        assert_eq!(seen.len(), 600);
        assert_all_arrived(&db, &seen).await;
        assert_eq!((seen[299].offset, seen[300].offset), (Some(300), Some(101)));
        assert!(
            seen[0].epoch == seen[299].epoch
                && seen[299].epoch != seen[300].epoch
                && seen[300].epoch == seen[599].epoch
        );
    }
}

async fn an_asynchronous_commit_is_not_sent_before_it_is_durable(mode: Mode) {
    let mut db =
        Db::alone("synchronous_commit = off\nwal_writer_delay = 10s\nbgwriter_delay = 10s").await;
    let mut broker = Broker::new(Kind::RedisPubSub, &db).await;
    let (proxy, _turn) = broker.behind_proxy().await;
    db.connect_as("admin").await.batch_execute("CHECKPOINT").await.unwrap();
    let relay = db.relay(&format!("source.mode = '{}'\n{}", mode.name(), broker.sink("s")));
    db.publish("a", 1).await;
    db.drained().await;
    db.led_in(mode, &relay).await;
    // With no acknowledgement there is no checkpoint, which would flush the WAL by itself.
    proxy.set(Fault::DropReplies);
    db.publish("a", 2).await;
    broker.sees(2).await;
    db.cluster().ctl(&["restart", "-m", "immediate"]);
    proxy.set(Fault::None);
    db.client = db.connect().await;
    db.publish("a", 3).await;
    assert_in_order(&broker.sees(3).await);
}

async fn a_dump_restored_into_a_fresh_cluster_goes_on(mode: Mode) {
    let mut db = Db::alone("").await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    let config = format!("source.mode = '{}'\n{}", mode.name(), broker.sink("s"));
    let relay = db.relay(&config);
    db.publish_many(10, 1).await;
    db.drained().await;
    db.led_in(mode, &relay).await;
    let dump = db.file(
        Process::spawn(pg_command("pg_dump").args(["--create", &db.url]))
            .ends_with(0)
            .await
            .output(),
    );
    db.publish_many(10, 1).await;
    db.drained().await;
    relay.stop().await;

    let fresh = Cluster::without_data();
    fresh.run(pg_command("initdb").args([
        "-D",
        "data",
        "-U",
        "admin",
        "-A",
        "trust",
        "-E",
        "UTF8",
        "--locale=C",
        "--no-sync",
    ]));
    fresh.configure("wal_level = logical\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\nfsync = off");
    fresh.ctl(&["start"]);
    let restore = [
        "-v",
        "ON_ERROR_STOP=1",
        "-c",
        "CREATE ROLE app LOGIN REPLICATION",
        "-f",
        &dump,
        &format!("postgres://admin@127.0.0.1:{}/postgres", fresh.port),
    ];
    Process::spawn(pg_command("psql").args(restore)).ends_with(0).await;
    db.url = db.url.replace(&db.port.to_string(), &fresh.port.to_string());
    move_to(&mut db, fresh).await;
    let relay = db.relay(&config);
    db.led_in(mode, &relay).await;
    db.publish_many(20, 1).await;
    let seen = broker.sees(40).await;
    assert_eq!((seen.len(), seen[20].offset), (40, Some(11)));
    assert_ne!(seen[19].epoch, seen[20].epoch);
}

async fn nothing_is_sent_before_a_synchronous_standby_has_it(mode: Mode) {
    let db = Db::alone("").await;
    let (_standby, link) = db.cluster().standby().await;
    let relay = db.relay_in(mode).await;
    let admin = db.connect_as("admin").await;
    for sql in ["ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()"] {
        admin.batch_execute(sql).await.unwrap();
    }
    db.until("NOT EXISTS (SELECT FROM pg_replication_slots)").await;
    db.until("pg_try_advisory_xact_lock_shared(courier.lock_key('bell'))").await;
    assert_eq!(relay.log().contains("synchronous_standby_names"), mode == Mode::Logical);
    db.publish("a", 1).await;
    link.set(Fault::Down);
    let waiting = db.connect().await;
    let commit =
        tokio::spawn(
            async move { waiting.batch_execute("SELECT courier.publish('a', '3')").await },
        );
    db.until("SELECT bool_or(wait_event = 'SyncRep') FROM pg_stat_activity").await;
    db.exec("SET synchronous_commit = local; SELECT courier.publish('b', '2')").await;
    db.drained().await;
    assert_eq!(db.seen().len(), 2);
    link.set(Fault::None);
    commit.await.unwrap().unwrap();
    assert_eq!(db.sees(3).await[2].n(), 3);
}

#[tokio::test]
async fn a_cursor_ahead_of_the_stream_stops_its_shard_until_it_is_reset() {
    let db = Db::new().await;
    db.exec("SELECT courier.register_sink('out', false, NULL, NULL, NULL); UPDATE courier.cursors SET highest = 2 WHERE shard = courier.shard_of('c:0')").await;
    // A finished replay, whose filter must not apply to the rows that now have those numbers.
    db.exec("INSERT INTO courier.replays VALUES ('out', courier.shard_of('c:0'), 'begun', '{[1,3)}', NULL, NULL, 'other')").await;
    let relay = db.relay(&Mode::Polling.to_stdout());
    relay.logs("is ahead of the stream").await;
    db.publish_many(5, 1).await;
    let term: i64 = db.value("SELECT max(term) FROM courier.cursors").await;
    db.until(&format!("SELECT max(term) > {term} + 1 FROM courier.cursors")).await;
    assert!(db.seen().is_empty());
    let manual = include_str!("../../docs/failover.md");
    db.exec(
        manual
            .split("## A stranded cursor")
            .nth(1)
            .unwrap()
            .split("```")
            .nth(1)
            .unwrap()
            .trim_start_matches("sql"),
    )
    .await;
    assert_in_order(&db.sees(5).await);
}

#[tokio::test]
async fn rotate_epoch_keeps_offsets_and_undelivered_rows() {
    let db = Db::new().await;
    db.exec("SELECT courier.put('a', 'kept', '1')").await;
    let old_snapshot = db
        .begin("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT courier.publish('b', '1')")
        .await;
    db.command(&["rotate-epoch"]).ends_with(0).await;
    old_snapshot.batch_execute("SELECT courier.publish('a', '2'); COMMIT").await.unwrap();
    db.publish("a", 3).await;
    let _relay = db.relay(&format!("{}channels = 'a'", Mode::Polling.to_stdout()));
    let seen = db.sees(3).await;
    assert_in_order(&seen);
    assert!(seen[0].epoch != seen[1].epoch && seen[1].epoch == seen[2].epoch);
    assert_eq!(
        db.value::<Option<String>>("SELECT epoch FROM courier.state('a')").await,
        seen[2].epoch
    );
    for _ in 0..20 {
        db.exec("SELECT courier.rotate_epoch(); SELECT courier.publish('turns', '1')").await;
    }
    assert_eq!(
        db.value::<i64>("SELECT count(DISTINCT epoch) FROM courier.stream WHERE channel = 'turns'")
            .await,
        20
    );
}

#[tokio::test]
async fn epochs_can_be_kept_through_a_failover() {
    let mut db = Db::alone("").await;
    db.command(&["migrate", "--config", &db.file("database.rotate_epoch_on_failover = false")])
        .ends_with(0)
        .await;
    db.publish("a", 1).await;
    let (standby, _link) = db.cluster().standby().await;
    standby.ctl(&["promote"]);
    move_to(&mut db, standby).await;
    db.publish("a", 2).await;
    assert_eq!(db.value::<i64>("SELECT count(DISTINCT epoch) FROM courier.stream").await, 1);
}

/// A plan holds the timeline as a constant, and a session outlives its server's promotion.
#[tokio::test]
async fn a_session_from_before_the_promotion_publishes_in_the_new_epoch() {
    let db = Db::alone("").await;
    db.publish("a", 1).await;
    let (standby, _link) = db.cluster().standby().await;
    let session = pgcourier_lab::postgres::connect_to(
        &db.url.replace(&db.port.to_string(), &standby.port.to_string()),
    )
    .await
    .unwrap();
    let publish = "SELECT courier.publish('a', '2')";
    for _ in 0..8 {
        assert_eq!(
            session.batch_execute(publish).await.unwrap_err().code().unwrap().code(),
            "25006"
        );
    }
    standby.ctl(&["promote"]);
    session.batch_execute(publish).await.unwrap();
    let current =
        "SELECT array_agg(epoch = (courier.top('a')).epoch ORDER BY seq) FROM courier.stream";
    assert_eq!(
        session.query_one(current, &[]).await.unwrap().get::<_, Vec<bool>>(0),
        [false, true]
    );
}
