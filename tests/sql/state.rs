//! Channel state and history: the behaviour that needs a real database or a sink to observe, and
//! so cannot be tested through the `Store` trait alone.

use futures_util::future::join_all;
use pgcourier::channels::{Data, Error, History, KeyMode, PgStore, Position, Put, Store};
use serde_json::{Value, json};

use crate::support::{Db, Mode, assert_in_order, eventually, in_both_modes};

in_both_modes!(every_change_of_state_reaches_the_sinks);

async fn every_change_of_state_reaches_the_sinks(mode: Mode) {
    let db = Db::alone("").await;
    let _relay = db.relay_in(mode).await;
    db.exec(
        "SELECT courier.put('c', 'a', '1');
         SELECT courier.put('c', 'a', '2', with_previous => true, type => 'T', headers => '{\"h\": \"v\"}');
         SELECT courier.put('c', 'b', '3', sequenced => false);
         SELECT courier.clear('c');
         SELECT courier.put('c', 'a', '4')",
    )
    .await;
    let seen = db.sees(6).await;
    assert_in_order(&seen);
    let envelopes: Vec<Value> = seen
        .iter()
        .map(|message| serde_json::from_slice(message.body.as_ref().unwrap()).unwrap())
        .collect();
    assert_eq!(envelopes[1]["previous"], 1);
    let removal = envelopes.iter().find(|envelope| envelope["offset"] == 3).unwrap();
    assert_eq!(
        json!([
            removal["removed"],
            removal["type"],
            removal["headers"],
            removal.get("data").is_none()
        ]),
        json!([true, "T", {"h": "v"}, true])
    );
    assert!(removal["epoch"] == envelopes[0]["epoch"] && envelopes[5]["epoch"] != removal["epoch"]);
}

#[tokio::test]
async fn history_fails_rather_than_skip_missing_offsets() {
    let db = Db::new().await;
    db.publish_many(9, 1).await;
    db.exec("DELETE FROM courier.stream WHERE channel_offset IN (1, 2, 6)").await;
    let (store, all) = (PgStore::on(&db.client), || History::new("c:0"));
    let backwards = || all().newest_first(true);
    for request in [
        all(),
        all().after_offset(1).max_rows(2),
        all().after_offset(5),
        backwards(),
        backwards().before_offset(3),
    ] {
        assert!(
            matches!(store.history(request.clone()).await, Err(Error::CannotResume(_))),
            "{request:?}"
        );
    }
    for request in [
        all().max_rows(3),
        all().after_offset(6),
        backwards().max_rows(3),
        backwards().before_offset(6),
    ] {
        assert_eq!(store.history(request).await.unwrap().len(), 3);
    }
    db.exec("DELETE FROM courier.stream").await;
    assert!(
        store.history(all().after_offset(8)).await.is_err()
            && store.history(all().after_offset(9)).await.is_ok()
    );
}

#[tokio::test]
async fn racing_compare_and_swaps_lose_no_increment() {
    let db = Db::new().await;
    let count = async |_| {
        let client = db.connect().await;
        let store = PgStore::on(&client);
        let created = store
            .put(Put::new("c", "n", json!(0)).key_mode(KeyMode::IfNew))
            .await
            .unwrap()
            .suppressed
            .is_none();
        let (mut value, mut position, mut done) = (0, Position::default(), 0);
        while done < 25 {
            let outcome =
                store.put(Put::new("c", "n", json!(value + 1)).expected(position)).await.unwrap();
            (value, position, done) = match outcome.current {
                Some((Data::Json(current), position)) => {
                    (current.parse::<i64>().unwrap(), position, done)
                }
                _ => (value + 1, outcome.position.unwrap(), done + 1),
            };
        }
        created
    };
    assert_eq!(join_all((0..4).map(count)).await.into_iter().filter(|created| *created).count(), 1);
    assert_eq!(db.value::<Value>("SELECT payload FROM courier.state('c')").await, 100);
}

#[tokio::test]
async fn a_channel_with_keys_or_timers_never_expires() {
    let db = Db::new().await;
    db.exec(
        "SELECT courier.put('keyed', 'k', '1'), courier.schedule('timed', '1', '2999-01-01'), courier.publish('idle', '1');
         DELETE FROM courier.stream; UPDATE courier.channels SET used_at = '2020-01-01';
         SELECT courier.prune_channels('1 day', NULL)",
    )
    .await;
    assert_eq!(
        db.value::<Vec<String>>("SELECT array_agg(channel ORDER BY channel) FROM courier.channels")
            .await,
        ["keyed", "timed"]
    );
}

/// Uses auto_explain to log the plans of the relay's statements and of those inside the functions.
#[tokio::test]
async fn with_a_million_rows_every_read_is_an_index_range_scan() {
    let db = Db::alone("autovacuum = off\nwal_level = replica\nmax_wal_size = 4GB").await;
    db.exec(
        "INSERT INTO courier.stream (shard, seq, id, channel, channel_offset, payload, created_at, size, async_commit)
         SELECT 0, n, md5(n::text)::uuid, 'c', n, '1', now(), 2, false FROM generate_series(1, 1000000) n;
         INSERT INTO courier.keys (channel, key, payload, channel_offset, score)
         SELECT 'c', (1000000 + n)::text, '1', n, n FROM generate_series(1, 1000000) n;
         INSERT INTO courier.channels (channel, top_offset) VALUES ('c', 1000000);
         SELECT setval(courier.sequence_of(0), 1000000), courier.register_sink('out', false, NULL, NULL, NULL);
         UPDATE courier.cursors SET highest = 999000, holes = '{[5,9)}' WHERE shard = 0",
    )
    .await;
    let explain = "SET session_preload_libraries = auto_explain; SET auto_explain.log_min_duration = 0; SET auto_explain.log_nested_statements = on; SET auto_explain.log_analyze = on";
    let admin = db.connect_as("admin").await;
    admin
        .batch_execute(&format!(
            "LOAD 'auto_explain'; {}",
            explain.replace("SET ", "ALTER ROLE app SET ")
        ))
        .await
        .unwrap();
    let relay = db.relay(&Mode::Polling.to_stdout());
    db.sees(1004).await;
    relay.stop().await;
    let reads = "SELECT courier.history('c', after_offset => 500000, max_rows => 10);
                 SELECT courier.history('c', newest_first => true, max_rows => 10);
                 SELECT courier.state('c', after => 'k:1500000', max_rows => 10);
                 SELECT courier.state('c', key => '1500000');
                 SELECT courier.state('c', order_by => 'score', after => '500000:1500000', max_rows => 10);
                 SELECT courier.state('c', order_by => 'score desc', max_rows => 10)";
    db.connect().await.batch_execute(reads).await.unwrap();
    eventually("the last plan is logged", async || {
        db.cluster().log().contains("Backward using keys_by_score")
    })
    .await;
    let log = db.cluster().log();
    for index in ["_shard_seq_idx", "_channel_channel_offset_idx", "keys_pkey", "keys_by_score"] {
        assert!(log.contains(index), "{index}");
    }
    for scan in
        log.lines().filter(|line| line.contains(" on stream_2") || line.contains(" on keys"))
    {
        let rows = scan
            .split("actual")
            .nth(1)
            .and_then(|actual| actual.split("rows=").nth(1)?.split([' ', '.']).next());
        assert!(
            scan.contains("Index") && rows.is_none_or(|rows| rows.parse::<u32>().unwrap() <= 2000),
            "{scan}"
        );
    }
    let mut filtered = log
        .split("Rows Removed by Filter: ")
        .skip(1)
        .map(|rest| rest.lines().next().unwrap().parse::<u32>().unwrap());
    assert!(filtered.all(|rows| rows < 2000));
}
