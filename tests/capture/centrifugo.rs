//! Relaying Centrifugo's stream tables, which a real Centrifugo server creates and writes.

use pgcourier_lab::peers;
use serde_json::{Value, json};

use crate::support::{
    Broker, Db, Kind, Mode, Process, assert_in_order, example, free_port, http_client,
    in_both_modes, json_answer, on_sinks,
};

in_both_modes!(
    a_stream_table_is_relayed_without_being_changed,
    the_binary_map_table_is_relayed_under_any_prefix
);
on_sinks!(parked_rows_are_redelivered_even_after_centrifugo_deletes_them: redis_streams, jetstream, kafka_once);

struct Centrifugo {
    port: u16,
    _server: Process,
}

impl Centrifugo {
    async fn start(db: &Db, prefix: &str, binary: bool) -> Self {
        let port = free_port();
        let broker = json!({"dsn": db.url, "table_prefix": prefix, "binary_data": binary, "num_shards": 3, "pool_size": 4});
        let namespaces = [
            json!({"name": "chat", "history_size": 100, "history_ttl": "1h", "history_meta_ttl": "2h"}),
            json!({"name": "board", "subscription_type": "map", "map": {"mode": "persistent"}}),
        ];
        let mut command =
            peers::centrifugo(db.directory.path(), port, &broker, &namespaces).unwrap();
        Self { port, _server: Process::serve(&mut command, port).await }
    }

    async fn call(&self, method: &str, body: Value) {
        let request = http_client().post(format!("http://127.0.0.1:{}/api/{method}", self.port));
        let answer = json_answer(request.header("x-api-key", "key").json(&body)).await;
        assert!(answer.get("error").is_none(), "{answer}");
    }

    async fn publish(&self, count: usize) {
        for n in 0..count {
            self.call(
                "publish",
                json!({"channel": format!("chat:{}", n % 7), "data": n, "tags": {"tenant": "eu"}}),
            )
            .await;
        }
    }
}

fn source(table: &str) -> String {
    format!("source.layout = 'centrifugo'\nsource.table = '{table}'\n")
}

async fn a_stream_table_is_relayed_without_being_changed(mode: Mode) {
    let db = Db::alone("").await;
    let config = source("cf_stream") + &mode.to_stdout();
    let relay = db.relay(&config);
    relay.logs("there is no table cf_stream").await;
    let server = Centrifugo::start(&db, "cf", false).await;
    server.publish(20).await;
    relay.logs("relaying").await;
    db.led_in(mode, &relay).await;
    db.exec("BEGIN; SELECT cf_stream_publish('chat:0', '-1'); ROLLBACK").await;
    server.publish(20).await;
    db.exec(r#"SELECT cf_stream_publish_join('chat:0', 'c1', 'ann', '{"a": 1}'), cf_stream_publish_leave('chat:0', 'c1', 'ann')"#).await;
    let seen = db.sees(42).await;
    assert_in_order(&seen);
    let lines = std::fs::read_to_string(db.stdout_path()).unwrap();
    assert_eq!(
        ["\"publication\"", "\"join\"", "\"leave\""].map(|kind| lines.matches(kind).count()),
        [40, 1, 1]
    );
    let join = seen.iter().find(|seen| seen.headers.contains_key("centrifugo-conn-info")).unwrap();
    assert!(
        seen[0].headers["tenant"] == "eu"
            && join.headers["centrifugo-user-id"] == "ann"
            && join.offset.is_none()
    );
    relay.stop().await;
    assert!(
        db.value::<bool>("SELECT bool_and(isempty(holes)) AND count(*) = 3 FROM courier.cursors")
            .await
    );

    server.publish(5).await;
    db.status_says("backlog: 5 messages").await;
    let relay = db.relay(&config);
    db.sees(47).await;
    db.led_in(mode, &relay).await;
    // A replay reads the table by polling. It must give each message the id that it had the first
    // time, even if that was read from the WAL.
    db.run("replay out --from earliest").await;
    assert_eq!((db.seen().len(), crate::support::first_deliveries(&db.seen()).len()), (94, 47));
    assert_eq!(db.value::<i64>("SELECT count(*) FROM cf_stream").await, 47);
    assert!(!relay.stop().await.log().contains("overtaken"));
    assert!(
        db.relay(&mode.to_stdout())
            .ends_with(1)
            .await
            .log()
            .contains("has its cursor in public.cf_stream")
    );
}

async fn the_binary_map_table_is_relayed_under_any_prefix(mode: Mode) {
    let db = Db::alone("").await;
    let server = Centrifugo::start(&db, "shop", true).await;
    server.call("map_publish", json!({"channel": "board:1", "key": "old", "data": 0})).await;
    let relay = db.relay(&format!(
        "{}{}start = 'latest'",
        source("public.shop_binary_map_stream"),
        mode.to_stdout()
    ));
    db.led_in(mode, &relay).await;
    server.call("map_publish", json!({"channel": "board:1", "key": "ann", "data": 12})).await;
    server.call("map_remove", json!({"channel": "board:1", "key": "ann"})).await;
    let lines: Vec<Value> = db
        .sees(2)
        .await
        .iter()
        .map(|seen| serde_json::from_slice(seen.body.as_ref().unwrap()).unwrap())
        .collect();
    assert!(
        lines[0]["key"] == "ann" && lines[0]["data_base64"] == "MTI=" && lines[0]["offset"] == 2,
        "{lines:?}"
    );
    assert!(lines[1]["removed"] == true && lines[1].get("data_base64").is_none());
}

async fn parked_rows_are_redelivered_even_after_centrifugo_deletes_them(kind: Kind) {
    let db = Db::new().await;
    let (server, broker) =
        (Centrifugo::start(&db, "cf", false).await, Broker::new(kind, &db).await);
    for data in [json!(1), json!("x".repeat(1 << 20)), json!(null), json!(4)] {
        db.client
            .execute("SELECT cf_map_publish('board:1', 'k', $1, '{\"n\": 5}')", &[&data])
            .await
            .unwrap();
    }
    let relay = db.relay(&(source("cf_map_stream") + &broker.sink("s")));
    db.until(
        "SELECT count(*) = 3 AND max(length(payload::text)) > 1000000 FROM courier.dead_letters",
    )
    .await;
    db.exec("DELETE FROM cf_map_stream WHERE channel_offset < 4").await;
    db.run("dead-letters discard --all").await;
    broker.sees(3).await;
    drop(relay);
    let _relay = db.relay(&(source("cf_map_stream") + &broker.sink("s")));
    server.call("map_publish", json!({"channel": "board:1", "key": "k", "data": 5})).await;
    let seen = broker.sees(4).await;
    assert_eq!(Value::from_iter(seen.iter().map(|seen| seen.data.clone())), json!([1, null, 4, 5]));
    assert_eq!(seen[1].headers["n"], "5");
}

#[tokio::test]
async fn rows_deleted_by_retention_before_delivery_are_reported() {
    let db = Db::new().await;
    let (server, config) = (Centrifugo::start(&db, "cf", false).await, example("centrifugo.toml"));
    let relay = db.relay(&config);
    server.publish(10).await;
    db.sees(10).await;
    db.until("SELECT min(cleared) = 10 FROM courier.cursors").await;
    relay.stop().await;
    for (lost, alarmed) in [(0, false), (3, true)] {
        server.publish(lost).await;
        db.exec("TRUNCATE cf_stream").await;
        server.publish(1).await;
        let relay = db.relay(&config);
        db.sees(11 + usize::from(alarmed)).await;
        assert_eq!(relay.stop().await.log().contains("overtaken"), alarmed);
    }
    db.status_says("may have lost messages: Centrifugo's retention").await;
    db.exec("TRUNCATE cf_stream RESTART IDENTITY").await;
    db.relay(&config).logs("ahead of the stream").await;
}
