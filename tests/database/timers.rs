//! Timers and expiry on channels that the application keeps locked.

use super::load::Load;
use crate::support::{Db, Mode};

const NOTHING_DUE: &str = "SELECT expiry_lag + schedule_lag = 0 FROM courier.timer_lags";

async fn fire_between_turns(milliseconds: u64, settings: &str) {
    let db = Db::new().await;
    db.exec(
        "SELECT courier.put(c, 'k', '0', ttl => '1 ms'), courier.schedule(c, to_jsonb(n), now() + n * interval '1 us')
         FROM unnest('{stuck,busy:0,busy:1}'::text[]) c, generate_series(1, 150) n",
    )
    .await;
    let stuck = db.begin("SELECT courier.publish('stuck', '0')").await;
    let writers =
        Load::start(&db, 6, milliseconds, "SELECT courier.publish('busy:' || $n % 2, '0')").await;
    let _relay = db.relay(&format!("{settings}\n{}", Mode::Polling.to_stdout()));
    db.until("SELECT bool_and(channel = 'stuck') FROM (SELECT channel FROM courier.scheduled UNION SELECT channel FROM courier.keys) AS due").await;
    stuck.batch_execute("COMMIT").await.unwrap();
    db.until(NOTHING_DUE).await;
    writers.stop().await;
    db.drained().await;
    let fired = "SELECT array_agg(payload::bigint ORDER BY channel_offset) FROM courier.stream WHERE channel = 'busy:1' AND payload > '0'";
    assert_eq!(db.value::<Vec<i64>>(fired).await, Vec::from_iter(1..=150));
}

#[tokio::test]
async fn timers_and_expiries_get_a_turn_between_short_transactions() {
    fire_between_turns(20, "").await;
}

#[tokio::test]
async fn and_between_long_ones() {
    fire_between_turns(700, "").await;
}

#[tokio::test]
async fn and_with_the_fewest_connections() {
    fire_between_turns(20, "database.max_connections = 4").await;
}

#[tokio::test]
async fn an_unsequenced_key_expires_although_writers_keep_trying_to_take_it() {
    let db = Db::new().await;
    db.exec("SELECT courier.put('leases', 'k', '1', sequenced => false, ttl => '1 ms')").await;
    let take = "SELECT courier.put('leases', 'k', '2', sequenced => false, key_mode => 'if_new')";
    let writers = Load::start(&db, 3, 20, take).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.until("SELECT payload = '2' FROM courier.keys").await;
    writers.stop().await;
}

#[tokio::test]
async fn no_timer_passes_one_whose_cancellation_may_still_roll_back() {
    let db = Db::new().await;
    db.exec(
        "SELECT courier.schedule('c', to_jsonb(n), now() - (300 - n) * interval '1 ms', key => n::text) FROM generate_series(1, 250) n;
         SELECT courier.schedule('other', '1', now())",
    )
    .await;
    let cancelling = db.begin("SELECT courier.cancel('c', '2')").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.until("SELECT channel_offset = 1 FROM courier.top('other')").await;
    assert_eq!(db.value::<i64>("SELECT channel_offset FROM courier.top('c')").await, 1);
    cancelling.batch_execute("ROLLBACK").await.unwrap();
    let seen = db.sees(251).await;
    assert!(seen.iter().filter(|seen| seen.channel == "c").map(|seen| seen.n()).eq(1..=250));
}

#[tokio::test]
async fn large_timers_and_keys_go_a_few_bytes_at_a_time() {
    let db = Db::for_large_values().await;
    db.exec(
        "SELECT courier.schedule('c' || n % 3, payload, now()) FROM generate_series(1, 70) n, to_jsonb(repeat('x', 15 << 20)) payload;
         SELECT courier.put('keys', n::text, payload, ttl => '1 ms')
         FROM generate_series(1, 12) n, (SELECT to_jsonb(string_agg(md5(n::text), '')) FROM generate_series(1, 32000) n) AS p (payload);
         SELECT courier.schedule('small', '1', now())",
    )
    .await;
    while db.value::<bool>("SELECT more FROM courier.run_timers()").await {}
    assert!(db.value::<bool>(NOTHING_DUE).await);
    let most = |condition| {
        format!(
            "SELECT max(n) FROM (SELECT count(*) AS n FROM courier.stream WHERE {condition} GROUP BY xmin::text) AS steps"
        )
    };
    assert_eq!(db.value::<i64>(&most("size > 15 << 20")).await, 1);
    assert!(db.value::<i64>(&most("removed")).await <= 6);
}

#[tokio::test]
async fn channels_with_slow_turns_do_not_hold_up_one_with_quick_turns() {
    let db = Db::new().await;
    db.exec("SELECT courier.schedule('slow:' || n, '1', now()) FROM generate_series(0, 2) n").await;
    let mut holders = Vec::new();
    for n in 0..3 {
        holders.push(db.begin(&format!("SELECT courier.publish('slow:{n}', '0')")).await);
    }
    let _relay = db.relay(&Mode::Polling.to_stdout());
    // The relay sees each lock held for three seconds, and then taken by a transaction that stays.
    db.exec("SELECT pg_sleep(3)").await;
    for (n, holder) in holders.iter().enumerate() {
        holder
            .batch_execute(&format!("COMMIT; BEGIN; SELECT courier.publish('slow:{n}', '0')"))
            .await
            .unwrap();
    }
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
                   AND wait_event_type = 'Lock' AND query_start < now() - interval '1 s'";
    db.until(&format!("({waiting}) > 0")).await;
    let quick = Load::start(&db, 3, 20, "SELECT courier.publish('quick', '0')").await;
    db.exec("SELECT courier.schedule('quick', '1', now() + interval '0.5 s')").await;
    assert!(db.value::<i64>(waiting).await <= 1);
    db.until("NOT EXISTS (SELECT FROM courier.scheduled WHERE channel = 'quick')").await;
    quick.stop().await;
}

#[tokio::test]
async fn a_step_does_not_try_the_lock_of_a_stuck_channel_for_each_of_its_timers() {
    let db = Db::new().await;
    db.exec(
        "SELECT courier.publish('stuck', '0'), courier.schedule('free', '1', now());
         INSERT INTO courier.scheduled (id, channel, payload, deliver_at)
         SELECT gen_random_uuid(), 'stuck', '1', now() - interval '1 min' FROM generate_series(1, 20000);
         INSERT INTO courier.keys (channel, key, payload, channel_offset, expires_at)
         SELECT 'stuck', n, '1', 1, now() - interval '1 min' FROM generate_series(1, 20000) n",
    )
    .await;
    let _open = db.begin("SELECT courier.publish('stuck', '0')").await;
    let scans = "SELECT pg_stat_get_xact_numscans('courier.channels_pkey'::regclass)";
    db.exec("BEGIN; SELECT courier.run_timers()").await;
    assert!(db.value::<i64>(scans).await < 20);
    assert_eq!(db.value::<i64>("SELECT channel_offset FROM courier.top('free')").await, 1);
}
