//! Exceeding a documented limit gives an error that names the limit. The limits of the SQL
//! functions are tested in `tests/sql/publish.rs`, and those on pages, subscribers and connections
//! in `http.rs`.

use std::io::{Read, Write};
use std::net::TcpStream;

use futures_util::stream::{FuturesUnordered, StreamExt};
use pgcourier::channels::{Error, History, MemoryStore, PgStore, Put, Store};
use serde_json::json;

use crate::support::{Broker, Db, Kind, Listener, Mode, TIMEOUT, eventually};

#[tokio::test]
async fn a_setting_outside_its_range_is_refused() {
    let db = Db::empty().await;
    let sinks =
        |count| String::from_iter((0..count).map(|n| format!("sinks.s{n}.type = 'stdout'\n")));
    let cases = [
        ("#".repeat((1 << 20) + 1), "over 1 MiB"),
        (format!("database.schema = '{}'", "a".repeat(41)), "use 1 to 40"),
        ("database.shards = 257".into(), "use 1 to 256"),
        ("database.max_connections = 3".into(), "use 4 to 100"),
        ("database.max_connections = 101".into(), "use 4 to 100"),
        ("database.max_payload = 268435457".into(), "to 268435456 B"),
        ("source.batch_size = 100001".into(), "use 1 to 100000"),
        ("source.poll_interval = '3601s'".into(), "use 1ms to 1h"),
        ("relay.lease = '999ms'".into(), "use 1s to 10m"),
        ("relay.lease = '601s'".into(), "use 1s to 10m"),
        ("relay.drain_timeout = '3601s'".into(), "to 1h"),
        ("retention.keep = '999ms'".into(), "use 1s to 100years"),
        (sinks(101), "more than 100 sinks"),
        (format!("sinks.{}.type = 'stdout'", "a".repeat(65)), "use 1 to 64"),
        (format!("{}sinks.s0.start = '2999-01-01T00:00:00Z'", sinks(1)), "in the future"),
        (
            format!(
                "sinks.k = {{ type = 'kafka', brokers = '127.0.0.1:1', topic = '{}' }}",
                "t".repeat(250)
            ),
            "1 to 249",
        ),
    ];
    for (text, says) in cases {
        let log = db.relay(&text).ends_with(2).await.log();
        assert!(log.contains(says), "{says}: {log}");
    }
    let one_more = db.command(&["run", "--config", &db.file(sinks(100)), "--sink", "stdout"]);
    assert!(one_more.ends_with(2).await.log().contains("more than 100 sinks"));
}

async fn assert_enforces_limits(store: impl Store) {
    let long = "x".repeat(1025);
    let puts = [
        ("channel", Put::new(&long, "k", json!(1))),
        ("key", Put::new("c", &long, json!(1))),
        ("type", Put::new("c", "k", json!(1)).kind(&long)),
        ("idempotency_key", Put::new("c", "k", json!(1)).idempotency_key(&long)),
        ("payload", Put::new("c", "k", json!("x".repeat((16 << 20) - 1)))),
    ];
    for (name, put) in puts {
        let refusal = store.put(put).await;
        assert!(matches!(&refusal, Err(Error::Invalid(text)) if text.starts_with(name)), "{name}");
    }
    let refusal = store.history(History::new("c").max_rows(100_001)).await;
    assert!(matches!(refusal, Err(Error::Invalid(text)) if text.contains("1 to 100000")));
}

#[tokio::test]
async fn both_stores_enforce_the_limits_of_the_sql_functions() {
    let db = Db::new().await;
    assert_enforces_limits(PgStore::connect(&db.url).await.unwrap()).await;
    assert_enforces_limits(MemoryStore::new()).await;
}

#[tokio::test]
async fn a_message_over_a_brokers_limit_is_parked() {
    let db = Db::new().await;
    let (nats, redis) =
        (Broker::new(Kind::Nats, &db).await, Broker::new(Kind::RedisStreams, &db).await);
    db.exec(
        "SELECT courier.publish('long', '1', headers => jsonb_build_object('h', repeat('x', 3901)));
         SELECT courier.publish('many:' || count, '1', headers => (SELECT jsonb_object_agg(n, '') FROM generate_series(1, count) n))
         FROM generate_series(3900, 3901) AS count",
    )
    .await;
    let _relay = db.relay(&format!(
        "{}\nchannels = 'long'\n{}\nchannels = 'many:*'\nformat = 'raw'",
        nats.sink("n").replace("{channel}", "{header.h}"),
        redis.sink("r")
    ));
    db.drained().await;
    let letters: Vec<String> = db
        .value(
            "SELECT array_agg(channel || ' ' || error ORDER BY channel) FROM courier.dead_letters",
        )
        .await;
    assert_eq!(
        letters,
        ["long the subject is over 3900 bytes", "many:3901 more than 3900 headers"]
    );
    let list = db.command(&["dead-letters", "list", "--limit", "1"]).ends_with(0).await;
    assert!(list.log().contains("raise --limit"));
}

#[tokio::test]
async fn http_reads_are_bounded_and_idle_clients_are_cut_off() {
    let db = Db::new().await;
    let listener =
        Listener::start(&db, &format!("{}channels = 'none'", Mode::Polling.to_stdout())).await;
    db.exec("SELECT courier.publish('large', to_jsonb(repeat('x', 16000000)))").await;
    let (small, large) = ("/v1/channels/c/history", "/v1/channels/large/history");

    let blocker = db.begin("LOCK courier.channels").await;
    let mut reads = FuturesUnordered::from_iter((0..33).map(|_| listener.get(small)));
    let first = reads.next().await.unwrap();
    assert_eq!(first.status(), 503);
    assert!(first.text().await.unwrap().contains("too many requests"));
    drop(blocker);
    assert!(reads.all(async |response| response.status() == 200).await);

    let connect = || TcpStream::connect(("127.0.0.1", listener.port)).unwrap();
    let mut silent = connect();
    let _stalled = [connect(), connect()].map(|mut socket| {
        write!(socket, "GET {large} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut start = [0; 12];
        socket.read_exact(&mut start).unwrap();
        assert_eq!(&start, b"HTTP/1.1 200");
        socket
    });
    assert!(listener.get(large).await.text().await.unwrap().contains("too many large rows"));
    eventually("a stalled client is cut off", async || listener.get(large).await.status() == 200)
        .await;
    silent.set_read_timeout(Some(TIMEOUT)).unwrap();
    silent.read_to_end(&mut Vec::new()).expect("a silent client is cut off");
}

#[tokio::test]
async fn operations_that_block_writers_time_out_behind_a_long_transaction() {
    let db = Db::new().await;
    db.exec("CREATE TABLE orders (id integer PRIMARY KEY)").await;
    let _open = db.begin("INSERT INTO orders VALUES (1); SELECT courier.publish('a', '1')").await;
    let partition = db.client.batch_execute("SELECT courier.pause_writers()").await.unwrap_err();
    assert_eq!(partition.code().unwrap().code(), "55P03");
    assert!(
        db.refusal("capture add orders").await.contains("unlock the table; nothing was changed")
    );
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.captures").await, 0);
}
