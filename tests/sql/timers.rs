//! Key expiry and scheduled messages, with several relays and crashes.

use std::collections::HashSet;
use std::io::{Read, Write};

use uuid::Uuid;

use crate::support::{Db, Mode, assert_in_order, eventually, free_port};

#[tokio::test]
async fn keys_that_expire_together_are_removed_once_in_bounded_steps() {
    let db = Db::alone("").await;
    db.exec(
        "INSERT INTO courier.channels (channel, top_offset) SELECT 'c' || n, 0 FROM generate_series(0, 999) n;
         INSERT INTO courier.keys (channel, key, payload, channel_offset, expires_at)
         SELECT 'c' || least(n % 2000, 999), n, '1', 0, now() FROM generate_series(1, 100000) n",
    )
    .await;
    let config = format!("{}channels = 'c7'", Mode::Polling.to_stdout());
    let (killed, _survivor) = (db.relay(&config), db.relay(&config));
    db.until("EXISTS (SELECT FROM courier.stream)").await;
    drop(killed);
    db.until("NOT EXISTS (SELECT FROM courier.keys)").await;
    assert!(db.value::<bool>("SELECT count(*) = 100000 AND count(DISTINCT key) = 100000 AND bool_and(removed) FROM courier.stream").await);
    assert!(db.value::<i64>("SELECT max(n) FROM (SELECT count(*) AS n FROM courier.stream GROUP BY xmin::text) AS steps").await <= 400);
    let dense = "SELECT channel_offset = row_number() OVER (PARTITION BY channel ORDER BY seq) AS dense FROM courier.stream";
    assert!(db.value::<bool>(&format!("SELECT bool_and(dense) FROM ({dense}) AS rows")).await);
    assert_in_order(&db.sees(50).await);
}

/// Reads the metric that says how overdue the timers of this kind are.
fn lag(port: u16, kind: &str) -> f64 {
    let (mut socket, mut page) =
        (std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
    socket.read_to_string(&mut page).unwrap();
    page.lines()
        .find_map(|line| line.strip_prefix(&format!("pgcourier_{kind}_lag_seconds ")))
        .unwrap()
        .parse()
        .unwrap()
}

#[tokio::test]
async fn a_locked_channel_delays_only_its_own_timers_and_shows_as_lag() {
    let (db, port) = (Db::new().await, free_port());
    db.exec(
        "SELECT courier.put('slow', n::text, '1', ttl => '1 ms'), courier.schedule('slow', '1', now()) FROM generate_series(1, 500) n;
         SELECT courier.put('free', 'k', '1', ttl => '1 ms'), courier.schedule('free', '1', now())",
    )
    .await;
    let slow = db.begin("SELECT courier.publish('slow', '1')").await;
    let _relay =
        db.relay(&format!("http.listen = '127.0.0.1:{port}'\n{}", Mode::Polling.to_stdout()));
    db.until("SELECT channel_offset = 3 FROM courier.top('free')").await;
    eventually("the lag shows", async || lag(port, "expiry") > 0.0 && lag(port, "schedule") > 0.0)
        .await;
    slow.batch_execute("COMMIT").await.unwrap();
    eventually("the lag is gone", async || lag(port, "expiry") + lag(port, "schedule") == 0.0)
        .await;
    assert_in_order(&db.sees(1504).await);
}

#[tokio::test]
async fn a_timer_fires_exactly_once_or_is_cancelled_despite_crashes() {
    let mut db = Db::alone("").await;
    let mut relays: Vec<_> = (0..2).map(|_| db.relay(&Mode::Polling.to_stdout())).collect();
    let mut expected = HashSet::new();
    for round in 0..3 {
        // The relays fire these from first to last while the test cancels them from last to first,
        // so somewhere in the middle a cancellation races with a firing.
        let ids: Vec<Uuid> = db.value("SELECT array_agg(courier.schedule('c' || n % 7, '1', now() + n * interval '2 ms')) FROM generate_series(1, 400) n").await;
        db.until("SELECT count(*) < 400 FROM courier.scheduled").await;
        for id in ids.into_iter().rev() {
            if !db.value::<bool>(&format!("SELECT courier.cancel('{id}'::uuid)")).await {
                expected.insert(id);
            }
        }
        let left: Vec<Uuid> = db.value("SELECT array_agg(courier.schedule('c' || n % 7, '1', now())) FROM generate_series(1, 1000) n").await;
        expected.extend(left);
        db.until("SELECT count(*) < 1000 FROM courier.scheduled").await;
        if round == 1 {
            db.cluster().ctl(&["restart", "-m", "immediate"]);
            db.client = db.connect().await;
        }
        relays[round % 2] = db.relay(&Mode::Polling.to_stdout());
        db.until("NOT EXISTS (SELECT FROM courier.scheduled)").await;
    }
    let made: Vec<Uuid> = db.value("SELECT array_agg(id) FROM courier.stream").await;
    assert!(made.len() == expected.len() && HashSet::from_iter(made) == expected);
    assert_in_order(&db.sees(expected.len()).await);
}

#[tokio::test]
async fn a_channels_timers_fire_in_full_batches_and_in_order() {
    let db = Db::new().await;
    db.exec("SELECT courier.schedule('one', to_jsonb(n), now() - (2000 - n) * interval '1 ms') FROM generate_series(1, 2000) n").await;
    assert!(db.value::<bool>("SELECT more FROM courier.run_timers()").await);
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream").await, 100);
    let _relay = db.relay(&Mode::Polling.to_stdout());
    while db.value::<bool>("SELECT EXISTS (SELECT FROM courier.scheduled)").await {
        db.exec("SELECT courier.publish('one', '0'), pg_sleep(0.002)").await;
        db.exec("SELECT pg_sleep(0.002)").await;
    }
    db.drained().await;
    assert!(db.seen().iter().map(|seen| seen.n()).filter(|n| *n > 0).eq(1..=2000));
}
