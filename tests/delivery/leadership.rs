//! Sharing shards, and replacing a leader.

use nix::sys::signal::Signal;

use crate::support::{
    Db, Fault, Mode, Process, Proxy, assert_in_order, eventually, in_both_modes, pgcourier,
};

in_both_modes!(
    shards_spread_evenly_and_move_without_repeats,
    a_frozen_leader_is_replaced_and_moves_no_cursor,
    a_cut_off_leader_is_replaced
);

async fn spread(db: &Db, shares: &str) {
    let counts =
        "SELECT count(*) AS n FROM courier.cursors WHERE leader IS NOT NULL GROUP BY leader";
    db.until(&format!("SELECT array_agg(n ORDER BY n) = '{shares}' FROM ({counts}) AS shares"))
        .await;
}

/// A handover needs the lock to be free after one unlock, however many heartbeats have passed.
async fn shards_spread_evenly_and_move_without_repeats(mode: Mode) {
    let db = Db::alone("").await;
    let mut relays = vec![db.relay_in(mode).await];
    for shares in ["{4,4}", "{2,3,3}"] {
        relays.push(db.relay(&mode.to_stdout()));
        db.publish_many(2000, 40).await;
        spread(&db, shares).await;
    }
    for shares in ["{4,4}", "{8}"] {
        db.publish_many(2000, 40).await;
        relays.remove(0).stop().await;
        spread(&db, shares).await;
    }
    db.drained().await;
    assert_eq!(db.seen().len(), 8000);
    assert_in_order(&db.seen());
}

async fn a_frozen_leader_is_replaced_and_moves_no_cursor(mode: Mode) {
    let db = Db::alone("").await;
    let frozen = db.relay_in(mode).await;
    db.publish_many(100, 20).await;
    db.drained().await;
    frozen.signal(Signal::SIGSTOP);
    db.publish_many(100, 20).await;
    let successor = db.relay(&mode.to_stdout());
    db.led_in(mode, &successor).await;
    db.drained().await;
    let positions = "SELECT array_agg(highest ORDER BY shard) FROM courier.cursors";
    let before: Vec<i64> = db.value(positions).await;
    frozen.signal(Signal::SIGCONT);
    spread(&db, "{4,4}").await;
    assert_eq!(db.value::<Vec<i64>>(positions).await, before);
    assert_eq!(db.seen().len(), 200);
}

async fn a_cut_off_leader_is_replaced(mode: Mode) {
    let db = Db::alone("").await;
    let proxy = Proxy::to(db.port).await;
    let url = db.url.replace(&db.port.to_string(), &proxy.port.to_string());
    let cut_off =
        db.relay(&format!("database.url = '{url}?connect_timeout=2'\n{}", mode.to_stdout()));
    db.led_in(mode, &cut_off).await;
    proxy.set(Fault::BlackHole);
    let _successor = db.relay(&mode.to_stdout());
    db.publish_many(100, 20).await;
    db.drained().await;
    assert!(cut_off.log().contains("the lease ran out"));
    proxy.set(Fault::None);
    spread(&db, "{4,4}").await;
    assert_eq!(db.seen().len(), 100);
}

#[tokio::test]
async fn a_checkpoint_of_an_old_term_changes_nothing() {
    let db = Db::new().await;
    let _relay = db.relay_in(Mode::Polling).await;
    db.publish("a", 1).await;
    db.drained().await;
    db.exec("UPDATE courier.cursors SET term = term + 1, highest = 0, highest_id = NULL").await;
    db.publish("a", 2).await;
    db.drained().await;
    // Had the checkpoint after 2 counted, the relay would not have gone back to 1.
    assert_eq!(db.seen().iter().map(|message| message.n()).collect::<Vec<_>>(), [1, 2, 1, 2]);
}

#[tokio::test]
async fn a_relay_waits_for_a_database_that_is_down() {
    let mut db = Db::new().await;
    let proxy = Proxy::to(db.port).await;
    proxy.set(Fault::Down);
    db.url = db.url.replace(&db.port.to_string(), &proxy.port.to_string());
    let relay = db.relay(&Mode::Polling.to_stdout());
    db.publish("a", 1).await;
    relay.logs("cannot connect to PostgreSQL at 127.0.0.1").await;
    proxy.set(Fault::None);
    db.sees(1).await;
    relay.logs("working again").await;
}

/// A relay whose standard output is a full pipe, so that it cannot drain.
async fn stuck_relay(db: &Db, drain_timeout: &str) -> (Process, std::fs::File) {
    let pipe = db.directory.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let reader = std::fs::File::options().read(true).write(true).open(&pipe).unwrap();
    db.publish_many(2000, 1).await;
    let config =
        db.file(format!("relay.drain_timeout = '{drain_timeout}'\n{}", Mode::Polling.to_stdout()));
    let relay = Process::spawn_into(
        pgcourier().args(["run", "--config", &config, "--database", &db.url]),
        Some(&pipe),
    );
    std::io::Read::read_exact(&mut &reader, &mut [0]).unwrap();
    (relay, reader)
}

#[tokio::test]
async fn a_second_signal_stops_at_once() {
    let db = Db::new().await;
    let (relay, _reader) = stuck_relay(&db, "1h").await;
    relay.signal(Signal::SIGTERM);
    relay.logs("stopping").await;
    relay.signal(Signal::SIGINT);
    assert!(relay.ends_with(1).await.log().contains("second signal"));
}

#[tokio::test]
async fn a_drain_has_a_deadline_and_checkpoints_nothing_unsent() {
    let db = Db::new().await;
    let (relay, _reader) = stuck_relay(&db, "100ms").await;
    assert!(relay.stop().await.log().contains("drain_timeout"));
    assert_eq!(db.value::<i64>("SELECT max(highest) FROM courier.cursors").await, 0);
}

#[tokio::test]
async fn a_closed_pipe_ends_the_relay() {
    let db = Db::new().await;
    let (mut relay, reader) = stuck_relay(&db, "1s").await;
    drop(reader);
    eventually("it has ended", async || !relay.is_running()).await;
    assert!(relay.ends_with(1).await.log().contains("standard output is closed"));
}
