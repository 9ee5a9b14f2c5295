//! Following a channel: from the library, from replicas, and through Redis.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::StreamExt;
use futures_util::future::join_all;
use pgcourier::Loader;
use pgcourier::channels::{
    Error, History, Order, PgStore, Position, Put, Remove, State, Store, Subscribe,
};
use serde_json::json;
use tokio::time::timeout;

use crate::support::{Broker, Db, Fault, Kind, Process, TIMEOUT, eventually};

const CONNECTIONS: &str =
    "FROM pg_stat_activity WHERE application_name = 'pgcourier' AND datname = current_database()";

#[tokio::test]
async fn subscribers_share_a_listener_and_outlive_its_connection() {
    let db = Db::new().await;
    db.publish_many(900, 3).await;
    let store = PgStore::connect(&db.url).await.unwrap();
    let mut subscribers: Vec<_> =
        (0..12).map(|n| store.subscribe(&format!("c:{}", n % 3), Position::default())).collect();
    for round in 0..3 {
        let read = join_all(subscribers.iter_mut().map(async |subscriber| {
            for offset in round * 300 + 1..=round * 300 + 300 {
                assert_eq!(subscriber.next().await.unwrap().unwrap().position.offset, offset);
            }
        }));
        let disturb = async {
            if round > 0 {
                db.until(&format!("SELECT count(*) = 2 {CONNECTIONS}")).await;
                db.exec(&format!("SELECT pg_terminate_backend(pid) {CONNECTIONS}")).await;
                db.publish_many(900, 3).await;
            }
        };
        tokio::join!(read, disturb);
    }
    db.until(&format!("SELECT count(*) = 2 {CONNECTIONS}")).await;
    drop(subscribers);
    db.until(&format!("SELECT count(*) = 1 {CONNECTIONS}")).await;
}

#[tokio::test]
async fn a_waiting_subscriber_learns_that_its_position_is_lost() {
    let db = Db::new().await;
    db.publish("c", 1).await;
    let store = PgStore::connect(&db.url).await.unwrap();
    let mut subscriber = store.subscribe("c", store.top("c").await.unwrap().position);
    let next = timeout(TIMEOUT, subscriber.next());
    let (lost, _) = tokio::join!(next, db.command(&["rotate-epoch"]).ends_with(0));
    let lost = lost.unwrap();
    assert!(matches!(lost, Some(Err(Error::CannotResume(_)))));
}

#[tokio::test]
async fn a_subscriber_gets_an_error_when_its_listener_stops_and_can_subscribe_again() {
    let db = Db::new().await;
    let store = PgStore::connect(&db.url).await.unwrap();
    // The listener's task runs on the runtime of the first subscriber, and ends with that runtime.
    let other = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut orphaned = {
        let _entered = other.enter();
        store.subscribe("c", Position::default())
    };
    other.shutdown_background();
    let mut fresh = store.subscribe("c", Position::default());

    let last = timeout(TIMEOUT, orphaned.next()).await.unwrap();
    assert!(
        matches!(&last, Some(Err(Error::Unreachable(text))) if text.contains("subscribe again")),
        "{last:?}"
    );
    assert!(orphaned.next().await.is_none());

    let publish = async {
        db.until(&format!("SELECT count(*) = 2 {CONNECTIONS}")).await;
        db.publish("c", 1).await;
    };
    let (message, ()) = tokio::join!(timeout(TIMEOUT, fresh.next()), publish);
    assert_eq!(message.unwrap().unwrap().unwrap().position.offset, 1);
}

#[tokio::test]
async fn state_and_then_changes_converge_under_concurrent_writers() {
    let db = Db::new().await;
    let (store, done) = (PgStore::connect(&db.url).await.unwrap(), AtomicBool::new(false));
    let write = async |seed| {
        let (client, mut random) = (db.connect().await, fastrand::Rng::with_seed(seed));
        while !done.load(Ordering::Relaxed) {
            let (store, key, n) =
                (PgStore::on(&client), random.u8(..60).to_string(), random.i64(0..1000));
            match random.u8(..4) {
                0 => store.remove(Remove::new("c", key)).await.unwrap(),
                _ => store.put(Put::new("c", key, json!(n)).score(n)).await.unwrap(),
            };
        }
    };
    let load = async |order| {
        let (mut request, mut copy, mut from) =
            (State::new("c").order_by(order).max_rows(2), BTreeMap::new(), None);
        loop {
            let page = store.state(request.clone()).await.unwrap();
            let from = from.get_or_insert(page.position);
            let Some(last) = page.entries.last() else { return (copy, from.clone()) };
            request = request.after(&last.cursor);
            copy.extend(page.entries.into_iter().map(|entry| (entry.key, entry.payload)));
        }
    };
    let loads = async {
        db.until("SELECT channel_offset > 200 FROM courier.top('c')").await;
        let loaded = join_all([Order::Key, Order::Score, Order::ScoreDescending].map(load)).await;
        done.store(true, Ordering::Relaxed);
        loaded
    };
    let (_, loaded) = tokio::join!(join_all((0..3).map(write)), loads);
    let (truth, end) = load(Order::Key).await;
    for (mut copy, from) in loaded {
        assert!(from.offset < end.offset);
        let mut changes = store
            .subscribe("c", from.clone())
            .take((end.offset - from.offset) as usize)
            .map(Result::unwrap);
        while let Some(change) = changes.next().await {
            match change.payload {
                Some(payload) => copy.insert(change.key.unwrap(), payload),
                None => copy.remove(&change.key.unwrap()),
            };
        }
        assert_eq!(copy, truth);
    }
}

#[tokio::test]
async fn reads_go_to_a_replica_unless_it_cannot_answer() {
    let db = Db::alone("").await;
    db.exec("SELECT courier.put('c', 'k', '1')").await;
    let (standby, link) = db.cluster().standby().await;
    link.set(Fault::Down);
    let hosts = format!("{},127.0.0.1:{}", crate::support::free_port(), standby.port);
    let replica = db.url.replace(&db.port.to_string(), &hosts) + "?target_session_attrs=standby";
    let config = Loader::new()
        .file(db.file(format!("database.replicas = ['{replica}']")))
        .database(&db.url)
        .load()
        .unwrap();
    let store = PgStore::configured(&config).await.unwrap();
    let written = store.put(Put::new("c", "k", json!(2))).await.unwrap().position.unwrap();
    assert_eq!(
        store.state(State::new("c")).await.unwrap().position,
        Position { offset: 1, ..written.clone() }
    );
    assert_eq!(store.history(History::new("c")).await.unwrap().len(), 1);
    assert_eq!(store.history(History::new("c").after(written)).await.unwrap(), []);

    // The replicas belong to the database named in the file, so overriding that drops them.
    let file = db.file(format!("[database]\nurl = '{}'\nreplicas = ['{replica}']", db.url));
    let overridden = Loader::new().file(file).database(&db.url).load().unwrap();
    let direct = PgStore::configured(&overridden).await.unwrap();
    assert_eq!(direct.history(History::new("c")).await.unwrap().len(), 2);

    drop(standby);
    assert_eq!(store.top("c").await.unwrap().position.offset, 2);
}

#[tokio::test]
async fn the_manuals_redis_subscriber_recovers_from_gaps() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::RedisPubSub, &db).await;
    let channel = format!("{}.c", broker.prefix);
    // Redis never receives a message of type `lost`, and receives each of the others twice.
    let sink = |name| {
        broker.sink(name).replace(&format!("{}.{{", broker.prefix), "{") + "types = 'kept'\n"
    };
    let _relay = db.relay(&(sink("once") + &sink("again")));
    let publish = async |kind| {
        db.exec(&format!("SELECT courier.publish('{channel}', '1', type => '{kind}')")).await
    };
    publish("lost").await;
    let example = crate::support::built("examples/redis_subscriber");
    let subscriber = Process::spawn(Command::new(example).args([
        &db.url,
        &format!("redis://127.0.0.1:{}", broker.port),
        &channel,
    ]));
    let mut count = 1;
    for kinds in [&[][..], &["kept"], &["lost", "kept"], &["kept"], &["kept"], &["lost"]] {
        for kind in kinds {
            publish(*kind).await;
            count += 1;
        }
        eventually("it has caught up", async || subscriber.output().lines().count() >= count).await;
    }
    let output = subscriber.output();
    assert!(
        output
            .lines()
            .map(|line| line.split(' ').next().unwrap().parse::<i32>().unwrap())
            .eq(1..=7),
        "{output}"
    );
    assert!(output.contains("live") && output.ends_with("7 history\n"), "{output}");
}
