//! The same tests on the PostgreSQL store and on the memory store.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use pgcourier::channels::*;
use serde_json::json;

use crate::support::{Db, Mode, eventually};

macro_rules! on_both_stores {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn memory() {
                super::$test(MemoryStore::new()).await;
            }

            #[tokio::test]
            async fn postgres() {
                let db = Db::new().await;
                let _relay = db.relay(&Mode::Polling.to_stdout());
                super::$test(PgStore::connect(&db.url).await.unwrap()).await;
            }
        }
    )+};
}

on_both_stores!(
    the_first_failing_check_is_the_reason,
    a_version_is_kept_until_its_epoch_changes,
    a_mismatch_returns_what_a_retry_needs,
    an_unsequenced_key_has_no_offset_and_no_history,
    state_pages_in_each_order,
    json_keeps_every_digit_and_level,
    cancel_refuses_a_bad_name,
    history_pages_both_ways,
    clear_removes_every_key_and_ends_subscriptions,
    keys_expire_unless_kept_alive,
    a_timer_fires_unless_cancelled,
);

pub const HOUR: Duration = Duration::from_secs(3600);

fn put(key: &str, n: i64) -> Put {
    Put::new("c", key, json!(n))
}

fn at(offset: i64) -> Position {
    Position { offset, epoch: None }
}

async fn reason(store: &impl Store, request: Put) -> Option<Suppressed> {
    store.put(request).await.unwrap().suppressed
}

async fn the_first_failing_check_is_the_reason(store: impl Subscribe) {
    let first = store.put(put("k", 1).version(5).idempotency_key("i")).await.unwrap();
    let stale = || put("k", 2).expected(at(9));
    let repeat =
        store.put(stale().key_mode(KeyMode::IfNew).version(5).idempotency_key("i")).await.unwrap();
    assert_eq!(
        (repeat.suppressed, repeat.id, repeat.position),
        (Some(Suppressed::Idempotency), first.id, first.position)
    );
    assert_eq!(
        reason(&store, stale().key_mode(KeyMode::IfNew).version(5).idempotency_key("j")).await,
        Some(Suppressed::Version)
    );
    assert_eq!(
        reason(&store, stale().key_mode(KeyMode::IfNew).version(6)).await,
        Some(Suppressed::KeyExists)
    );
    assert_eq!(reason(&store, stale()).await, Some(Suppressed::PositionMismatch));
    assert_eq!(
        reason(&store, put("x", 1).key_mode(KeyMode::IfExists)).await,
        Some(Suppressed::KeyNotFound)
    );
    assert!(matches!(
        store.put(stale().or_fail(true)).await,
        Err(Error::Suppressed(Suppressed::PositionMismatch))
    ));
    // None of that used an offset, a key or the idempotency key.
    assert_eq!(
        store.put(put("k", 2).idempotency_key("j")).await.unwrap().position.unwrap().offset,
        2
    );
    assert_eq!(store.top("c").await.unwrap().keys, 1);
}

async fn a_version_is_kept_until_its_epoch_changes(store: impl Subscribe) {
    let steps = [
        (put("k", 1).version(5).version_epoch("a"), false),
        (put("k", 2), false),
        (put("k", 3).version(5), true),
        (put("k", 4).version(4).version_epoch("a"), true),
        (put("k", 5).version(1).version_epoch("b"), false),
        (put("k", 6).version(2), false),
    ];
    for (request, suppressed) in steps {
        assert_eq!(reason(&store, request).await, suppressed.then_some(Suppressed::Version));
    }
}

async fn a_mismatch_returns_what_a_retry_needs(store: impl Subscribe) {
    store
        .put(Put::new("c", "k", vec![0, 1]).kind("T").headers([("h".into(), "v".into())]))
        .await
        .unwrap();
    store.put(put("other", 1)).await.unwrap();
    let other_epoch = Position { offset: 1, epoch: Some("x".into()) };
    let (payload, position) =
        store.put(put("k", 2).expected(other_epoch)).await.unwrap().current.unwrap();
    assert_eq!((&payload, position.offset), (&Data::Bytes(vec![0, 1]), 1));
    let changed =
        store.put(put("k", 2).kind("U").expected(position).with_previous(true)).await.unwrap();
    let remove = || Remove::new("c", "k").expected(changed.position.clone().unwrap());
    assert_eq!(store.remove(remove()).await.unwrap().suppressed, None);
    assert_eq!(
        store.remove(remove()).await.unwrap().suppressed,
        Some(Suppressed::PositionMismatch)
    );
    assert_eq!(
        store.remove(Remove::new("c", "k")).await.unwrap().suppressed,
        Some(Suppressed::KeyNotFound)
    );
    let history = store.history(History::new("c")).await.unwrap();
    assert_eq!(
        (&history[2].previous, &history[3].payload, history[3].kind.as_deref()),
        (&Some(payload), &None, Some("U"))
    );
}

async fn an_unsequenced_key_has_no_offset_and_no_history(store: impl Subscribe) {
    let ephemeral = || put("k", 1).sequenced(false);
    assert_eq!(store.put(ephemeral()).await.unwrap().position, None);
    for refused in [ephemeral().version(1), ephemeral().expected(at(1)), put("k", 1)] {
        assert!(matches!(store.put(refused).await, Err(Error::Invalid(_))));
    }
    assert_eq!(store.state(State::new("c")).await.unwrap().entries[0].offset, None);
    assert_eq!(store.remove(Remove::new("c", "k")).await.unwrap().position, None);
    let top = store.top("c").await.unwrap();
    assert_eq!((&top.position, top.keys), (&Position::default(), 0));
    assert_eq!(store.history(History::new("c").after(top.position)).await.unwrap(), []);
}

async fn state_pages_in_each_order(store: impl Subscribe) {
    for request in [
        put("b", 1).score(-1),
        put("a", 1).score(7),
        put("é:1", 1),
        put("B", 1).score(7),
        put("c", 1).score(0),
    ] {
        store.put(request).await.unwrap();
    }
    for (order, expected) in [
        (Order::Key, "B a b c é:1"),
        (Order::Score, "b c é:1 B a"),
        (Order::ScoreDescending, "a B é:1 c b"),
    ] {
        let (mut request, mut keys) = (State::new("c").order_by(order).max_rows(2), Vec::new());
        loop {
            let page = store.state(request.clone()).await.unwrap();
            assert_eq!(page.position.offset, 5);
            let Some(last) = page.entries.last() else { break };
            request = request.after(&last.cursor);
            keys.extend(page.entries.into_iter().map(|entry| entry.key));
        }
        assert_eq!(keys.join(" "), expected);
    }
    assert_eq!(store.state(State::new("c").key("a")).await.unwrap().entries.len(), 1);
}

async fn history_pages_both_ways(store: impl Subscribe) {
    store.publish_batch((1..=5).map(|n| Publish::new("c", json!(n))).collect()).await.unwrap();
    let all = || History::new("c");
    let cases: [(_, &[i64]); 5] = [
        (all().max_rows(2), &[1, 2]),
        (all().after_offset(2).before_offset(5), &[3, 4]),
        (all().newest_first(true).max_rows(2), &[5, 4]),
        (all().newest_first(true).before_offset(3), &[2, 1]),
        (all().after_offset(5), &[]),
    ];
    for (request, offsets) in cases {
        assert_eq!(
            store
                .history(request)
                .await
                .unwrap()
                .iter()
                .map(|row| row.position.offset)
                .collect::<Vec<_>>(),
            offsets
        );
    }
    for request in [all().after_offset(6), all().epoch("other")] {
        assert!(matches!(store.history(request).await, Err(Error::CannotResume(_))));
    }
}

async fn clear_removes_every_key_and_ends_subscriptions(store: impl Subscribe) {
    let mut changes = store.subscribe("c", Position::default());
    for key in ["a", "b"] {
        store.put(put(key, 1)).await.unwrap();
        assert_eq!(changes.next().await.unwrap().unwrap().key.unwrap(), key);
    }
    let epoch = store.clear("c").await.unwrap();
    assert!(
        matches!(changes.next().await, Some(Err(Error::CannotResume(_))))
            && changes.next().await.is_none()
    );
    let page = store.state(State::new("c")).await.unwrap();
    assert_eq!(
        (page.entries.len(), page.position),
        (0, Position { offset: 4, epoch: Some(epoch) })
    );
    let removals = store.history(History::new("c").after_offset(2)).await.unwrap();
    assert_eq!(
        removals.iter().map(|row| (row.key.as_deref().unwrap(), &row.payload)).collect::<Vec<_>>(),
        [("a", &None), ("b", &None)]
    );
}

async fn keys_expire_unless_kept_alive(store: impl Subscribe) {
    store.put(put("kept", 1).ttl(HOUR)).await.unwrap();
    let expiry = async || {
        store.state(State::new("c").key("kept")).await.unwrap().entries[0].expires_at.unwrap()
    };
    let (before, alive) = (expiry().await, put("kept", 2).ttl(2 * HOUR).key_mode(KeyMode::IfNew));
    store.put(alive.clone()).await.unwrap();
    assert_eq!(expiry().await, before);
    assert_eq!(reason(&store, alive.refresh_ttl(true)).await, Some(Suppressed::KeyExists));
    assert!(expiry().await >= before + HOUR);
    store.put(put("ephemeral", 1).sequenced(false).ttl(Duration::from_millis(1))).await.unwrap();
    store.put(put("brief", 1).ttl(Duration::from_millis(100))).await.unwrap();
    let removal = store.subscribe("c", at(2)).next().await.unwrap().unwrap();
    assert_eq!((removal.key.unwrap().as_str(), removal.payload), ("brief", None));
    eventually("only one is left", async || store.top("c").await.unwrap().keys == 1).await;
}

async fn a_timer_fires_unless_cancelled(store: impl Subscribe) {
    let (soon, later) = (Timestamp::now() + Duration::from_millis(200), Timestamp::now() + HOUR);
    let by_id = store.schedule(Schedule::new("c", json!(0), later)).await.unwrap();
    store.schedule(Schedule::new("c", json!(0), later).key("k")).await.unwrap();
    let first =
        store.schedule(Schedule::new("c", json!(1), soon).idempotency_key("i")).await.unwrap();
    assert_eq!(
        store.schedule(Schedule::new("c", json!(0), soon).idempotency_key("i")).await.unwrap(),
        first
    );
    let second = store.schedule(Schedule::new("c", json!(2), soon)).await.unwrap();
    let made: Vec<_> = store.subscribe("c", at(0)).take(2).try_collect().await.unwrap();
    assert!(made.iter().map(|row| row.id).eq([first, second]) && made[0].time >= soon);
    let cancelled = [
        store.cancel(by_id).await,
        store.cancel_key("c", "k").await,
        store.cancel(by_id).await,
        store.cancel(first).await,
    ];
    assert_eq!(cancelled.map(Result::unwrap), [true, true, false, false]);
}

#[tokio::test]
async fn calls_on_a_transaction_roll_back_with_it() {
    let db = Db::empty().await;
    db.command(&["migrate", "--config", &db.file("database.schema = 'mail'")]).ends_with(0).await;
    let mut client = db.connect().await;
    let transaction = client.transaction().await.unwrap();
    let store = PgStore::on(&transaction).in_schema("mail").unwrap();
    store.put(put("k", 1)).await.unwrap();
    assert_eq!(store.top("c").await.unwrap().keys, 1);
    transaction.rollback().await.unwrap();
    assert_eq!(PgStore::on(&client).in_schema("mail").unwrap().top("c").await.unwrap().keys, 0);
}

#[tokio::test]
async fn the_memory_stores_clock_can_be_moved() {
    let store = MemoryStore::new();
    store.put(put("k", 1).ttl(HOUR)).await.unwrap();
    store.advance(HOUR);
    assert_eq!(store.top("c").await.unwrap().keys, 0);
}

async fn json_keeps_every_digit_and_level(store: impl Store) {
    let (huge, deep) = (format!("1{}", "0".repeat(400)), "[".repeat(200) + &"]".repeat(200));
    for text in ["1.10000000000000000001".into(), huge, deep] {
        let payload = || serde_json::value::RawValue::from_string(text.clone()).unwrap();
        store.publish(Publish::new("c", payload())).await.unwrap();
        store.publish_batch(vec![Publish::new("c", payload())]).await.unwrap();
        let latest = History::new("c").newest_first(true).max_rows(2);
        let texts = store.history(latest).await.unwrap().into_iter().map(|row| match row.payload {
            Some(Data::Json(json)) => json.text().to_owned(),
            other => panic!("{other:?}"),
        });
        assert_eq!(Vec::from_iter(texts), [&*text, &*text]);
    }
}

async fn cancel_refuses_a_bad_name(store: impl Store) {
    for (channel, key, name) in [("", "k", "channel"), ("c", "", "key")] {
        let result = store.cancel_key(channel, key).await;
        assert!(matches!(result, Err(Error::Invalid(text)) if text.starts_with(name)));
    }
}
