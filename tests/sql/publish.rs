//! The SQL functions that publish messages, with their argument checks and privileges.

use serde_json::{Value, json};
use tokio_postgres::Client;

use crate::support::{Db, unique};

/// The rows of `query` as JSON objects.
async fn rows(db: &Db, query: &str) -> Vec<Value> {
    serde_json::from_value(db.value(&format!("SELECT jsonb_agg(q) FROM ({query}) q")).await)
        .unwrap()
}

/// The SQLSTATE and message with which `sql` fails.
async fn failure(client: &Client, sql: &str) -> String {
    let error = client.batch_execute(sql).await.expect_err(sql);
    let error = error.as_db_error().unwrap();
    format!("{} {}", error.code().code(), error.message())
}

#[tokio::test]
async fn rollbacks_leave_no_gaps_in_offsets() {
    let db = Db::new().await;
    db.exec(
        "BEGIN; SELECT courier.publish('a', '1');
         SAVEPOINT s; SELECT courier.publish('a', '0'); ROLLBACK TO s;
         SELECT courier.publish_bytes('a', '\\x00ff', key => 'k', type => 't', headers => '{\"h\": \"v\"}'); COMMIT;
         BEGIN; SELECT courier.publish('a', '0'); ROLLBACK;
         SELECT courier.publish('a' COLLATE \"POSIX\", 'null')",
    )
    .await;
    let stored = rows(&db, "SELECT channel_offset AS n, payload, payload_bytes AS bytes, key, headers FROM courier.stream ORDER BY seq").await;
    assert_eq!(
        stored[1],
        json!({"n": 2, "payload": null, "bytes": "\\x00ff", "key": "k", "headers": {"h": "v"}})
    );
    assert_eq!(stored.iter().map(|row| &row["n"]).collect::<Vec<_>>(), [1, 2, 3]);
    assert_eq!(db.value::<i64>("SELECT count(DISTINCT epoch) FROM courier.stream").await, 1);
}

#[tokio::test]
async fn a_repeated_idempotency_key_returns_the_original() {
    let db = Db::new().await;
    let publish = async |channel| {
        rows(
            &db,
            &format!("SELECT * FROM courier.publish('{channel}', '1', idempotency_key => 'k')"),
        )
        .await
        .remove(0)
    };
    let mut first = publish("a").await;
    assert_eq!((&first["channel_offset"], &first["suppressed"]), (&json!(1), &Value::Null));
    first["suppressed"] = "idempotency".into();
    assert_eq!(publish("a").await, first);
    assert_eq!(publish("b").await["suppressed"], Value::Null);
    assert_eq!(db.value::<i64>("SELECT channel_offset FROM courier.publish('a', '2')").await, 2);
}

#[tokio::test]
async fn concurrent_calls_with_one_idempotency_key_publish_once() {
    let db = Db::new().await;
    let publish = "SELECT suppressed FROM courier.publish('a', '1', idempotency_key => 'k', sequenced => false)";
    let (first, second) = (db.begin(publish).await, db.connect().await);
    let commit = async {
        db.until("SELECT bool_or(wait_event_type = 'Lock') FROM pg_stat_activity WHERE datname = current_database()").await;
        first.batch_execute("COMMIT").await.unwrap();
    };
    let (repeat, ()) = tokio::join!(second.query_one(publish, &[]), commit);
    assert_eq!(repeat.unwrap().get::<_, &str>(0), "idempotency");
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream").await, 1);
}

#[tokio::test]
async fn a_batch_returns_results_in_the_order_of_its_input() {
    let db = Db::new().await;
    db.publish("b", 0).await;
    let batch = json!([
        {"channel": "b", "payload": 1, "idempotency_key": "k"},
        {"channel": "a", "payload": 2, "key": "k", "headers": {"h": "v"}},
        {"channel": "b", "payload": 3, "idempotency_key": "k"},
        {"channel": "a", "payload": 4, "sequenced": false, "id": "00000000-0000-0000-0000-000000000004"},
        {"channel": "b", "payload": 5, "headers": null},
    ]);
    let results = rows(&db, &format!("SELECT * FROM courier.publish_batch('{batch}')")).await;
    assert_eq!(
        json!(results.iter().map(|row| &row["channel_offset"]).collect::<Vec<_>>()),
        json!([2, 1, 2, null, 3])
    );
    assert_eq!(
        (&results[2]["id"], &results[2]["suppressed"]),
        (&results[0]["id"], &json!("idempotency"))
    );
    assert_eq!(results[3]["id"], batch[3]["id"]);
    let stored = db
        .value::<Value>("SELECT jsonb_agg(payload ORDER BY channel, seq) FROM courier.stream")
        .await;
    assert_eq!(stored, json!([2, 4, 0, 1, 5]));
    assert_eq!(db.value::<i64>("SELECT channel_offset FROM courier.publish('b', '6')").await, 4);
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.publish_batch('[]')").await, 0);
}

#[tokio::test]
async fn a_batch_does_what_its_items_would_do_one_by_one() {
    let (batched, single, mut random) =
        (Db::new().await, Db::new().await, fastrand::Rng::with_seed(1));
    let outcome = |rows: Vec<Value>| {
        Vec::from_iter(rows.iter().map(|row| json!([row["channel_offset"], row["suppressed"]])))
    };
    for round in 0..20 {
        let item = |n| {
            let (channel, sequenced) = (format!("c{}", random.u8(..3)), random.u8(..4) > 0);
            let key =
                (round % 2 == 0 && random.bool()).then(|| format!("k{}", round + random.u8(..4)));
            json!({"channel": channel, "payload": n, "sequenced": sequenced, "idempotency_key": key})
        };
        let batch = Value::from_iter((0..15).map(item));
        let each = format!(
            "SELECT p.* FROM jsonb_to_recordset('{batch}') AS i (channel text, payload jsonb, sequenced boolean, idempotency_key text),
                 courier.publish(channel, payload, idempotency_key => idempotency_key, sequenced => sequenced) AS p"
        );
        let all = format!("SELECT * FROM courier.publish_batch('{batch}')");
        assert_eq!(
            outcome(rows(&batched, &all).await),
            outcome(rows(&single, &each).await),
            "{batch}"
        );
    }
    let stream = "SELECT channel, channel_offset, payload, size, (courier.top(channel)).channel_offset AS top FROM courier.stream ORDER BY channel, seq";
    assert_eq!(rows(&batched, stream).await, rows(&single, stream).await);
}

#[tokio::test]
async fn batches_in_opposite_orders_do_not_deadlock() {
    let db = Db::new().await;
    let writer = async |order: &str| {
        let client = db.connect().await;
        let batch = format!(
            "SELECT jsonb_agg(jsonb_build_object('channel', 'c' || n, 'payload', n) ORDER BY n {order}) FROM generate_series(1, 50) n"
        );
        for _ in 0..40 {
            client
                .batch_execute(&format!("SELECT courier.publish_batch(({batch}))"))
                .await
                .unwrap();
        }
    };
    tokio::join!(writer("ASC"), writer("DESC"));
    assert_eq!(db.value::<i64>("SELECT min(top_offset) FROM courier.channels").await, 80);
}

#[tokio::test]
async fn writers_on_other_channels_neither_wait_nor_abort() {
    let db = Db::new().await;
    let publish = |channel| {
        format!(
            "SELECT courier.publish('{channel}', '1', idempotency_key => 'k');
             SELECT courier.put('{channel}', 'k', '1'), courier.remove('{channel}', 'k');
             SELECT courier.publish_batch('[{{\"channel\": \"{channel}2\", \"payload\": 1, \"idempotency_key\": \"k\"}}]')"
        )
    };
    let serializable = |channel| {
        format!(
            "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SET lock_timeout = 1; {}",
            publish(channel)
        )
    };
    let (a, b) = (db.begin(&serializable("a")).await, db.begin(&serializable("b")).await);
    a.batch_execute(&format!("{}; COMMIT", publish("c"))).await.unwrap();
    b.batch_execute(&format!("{}; COMMIT", publish("d"))).await.unwrap();
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.stream").await, 16);
}

#[tokio::test]
async fn the_error_names_the_invalid_argument() {
    let db = Db::new().await;
    let cases = [
        ("publish('', '1')", "channel"),
        ("publish(NULL, '1')", "channel"),
        ("publish(repeat('é', 513), '1')", "channel"),
        ("publish('a', NULL)", "payload"),
        ("publish_bytes('a', repeat('x', 16777217)::bytea)", "payload is 16777217 bytes"),
        ("publish('a', to_jsonb(repeat('x', 16777215)))", "payload is 16777217 bytes"),
        ("publish('a', '1', key => '')", "key"),
        ("publish('a', '1', key => repeat('x', 1025))", "key"),
        ("publish('a', '1', idempotency_key => repeat('x', 1025))", "idempotency_key"),
        ("put('a', 'k', '1', ttl => '101 years')", "ttl"),
        ("put('a', 'k', '1', version => 1, version_epoch => repeat('x', 1025))", "version_epoch"),
        ("publish('a', '1', type => repeat('x', 1025))", "type"),
        ("publish('a', '1', idempotency_key => '')", "idempotency_key"),
        ("publish('a', '1', sequenced => NULL)", "sequenced"),
        ("publish('a', '1', headers => '[]')", "headers"),
        ("publish('a', '1', headers => '{\"a\": [\"b\"]}')", "headers"),
        ("publish('a', '1', headers => jsonb_build_object('a', repeat('x', 65536)))", "headers"),
        ("publish_batch('{}')", "publications must be an array"),
        ("publish_batch('[1]')", "publications[0]: not an object"),
        (
            "publish_batch('[{\"channel\": \"a\", \"payload\": 1}, {\"channel\": \"a\"}]')",
            "publications[1]: payload",
        ),
        ("publish_batch('[{\"chanel\": \"a\"}]')", "publications[0]: unknown argument \"chanel\""),
        ("publish_batch('[{\"id\": \"7\"}]')", "publications[0]: id"),
        ("publish_batch(to_jsonb(array_fill(1, '{100001}')))", "publications must hold at most"),
        ("put('a', NULL, '1')", "key"),
        ("put('a', 'k', '1', key_mode => 'new')", "key_mode"),
        ("put('a', 'k', '1', ttl => '0')", "ttl"),
        ("put('a', 'k', '1', expected_epoch => 'e')", "expected_epoch"),
        ("remove('a', '')", "key"),
        ("top(NULL)", "channel"),
        ("clear('')", "channel"),
        ("state('a', order_by => 'x')", "order_by"),
        ("state('a', after => '9999999999999999999:k', order_by => 'score')", "after"),
        ("history('a', max_rows => 100001)", "max_rows"),
        ("schedule('a', '1', 'infinity')", "deliver_at"),
        ("grant_access('app', 'write')", "access"),
        ("grant_access('public', 'read')", "role"),
    ];
    for (call, named) in cases {
        let failure = failure(&db.client, &format!("SELECT courier.{call}")).await;
        assert!(failure.starts_with(&format!("22023 {named}")), "{call}: {failure}");
    }
    db.exec("SELECT courier.publish(repeat('x', 1024), '1', key => repeat('k', 1024), idempotency_key => repeat('i', 1024))").await;
}

#[tokio::test]
async fn every_way_of_publishing_writes_the_same_row() {
    let db = Db::new().await;
    for (channel, more) in
        [("a", ""), ("b", ", key => 'k', type => 'T', headers => '{\"h\": \"v\"}'")]
    {
        db.exec(&format!(
            "SELECT courier.publish('{channel}', '[1]'{more}), courier.publish('{channel}', '[1]'{more}, idempotency_key => 'i')"
        ))
        .await;
    }
    let kinds = "SELECT count(DISTINCT to_jsonb(s) - '{seq,id,channel_offset,created_at}'::text[]) FROM courier.stream s
                 WHERE epoch = (courier.top(channel)).epoch GROUP BY epoch ~ '^[0-9a-f]{8}$' HAVING count(*) = 4";
    assert_eq!(db.value::<i64>(kinds).await, 2);
}

#[tokio::test]
async fn a_new_max_payload_applies_to_open_sessions() {
    let db = Db::new().await;
    db.publish("a", 12_345).await;
    db.command(&["migrate", "--config", &db.file("database.max_payload = 4")]).ends_with(0).await;
    assert!(
        failure(&db.client, "SELECT courier.publish('a', '12345')")
            .await
            .contains("max_payload is 4")
    );
}

#[tokio::test]
async fn a_role_gets_only_what_was_granted() {
    let db = Db::new().await;
    let role = unique();
    db.connect_as("admin").await.batch_execute(&format!("CREATE ROLE {role} LOGIN")).await.unwrap();
    let client = db.connect_as(&role).await;
    let publish = "SELECT courier.publish('a', '1'), courier.publish_bytes('a', ''), courier.publish_batch('[]')";
    assert!(failure(&client, publish).await.starts_with("42501"));
    db.exec(&format!("SELECT courier.grant_access('{role}', 'publish')")).await;
    client.batch_execute(publish).await.unwrap();
    let callable = format!(
        "SELECT string_agg(proname, ' ' ORDER BY proname) FROM pg_proc
         WHERE pronamespace = 'courier'::regnamespace AND has_function_privilege('{role}', oid, 'EXECUTE')"
    );
    assert_eq!(
        db.value::<String>(&callable).await,
        "cancel cancel clear publish publish_batch publish_bytes put put_bytes remove schedule"
    );
    assert!(failure(&client, "TABLE courier.stream").await.starts_with("42501"));
    let reachable = format!(
        "SELECT (SELECT count(*) FROM pg_class WHERE relnamespace = 'courier'::regnamespace AND CASE relkind
                     WHEN 'S' THEN has_sequence_privilege('{role}', oid, 'USAGE, SELECT, UPDATE')
                     WHEN 'c' THEN false ELSE has_table_privilege('{role}', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER') END)
              + (SELECT count(*) FROM pg_proc WHERE pronamespace = 'courier'::regnamespace AND prosecdef
                     AND ('search_path=pg_catalog, pg_temp' = ANY (proconfig)) IS NOT true)"
    );
    assert_eq!(db.value::<i64>(&reachable).await, 0);
    // The functions run with their owner's rights. They must not use an object of the caller's
    // that has the same name as one of theirs and comes first in the caller's search_path.
    db.connect_as("admin")
        .await
        .batch_execute(&format!("CREATE SCHEMA own AUTHORIZATION {role}"))
        .await
        .unwrap();
    let lookalikes = "
        CREATE FUNCTION own.octet_length(text) RETURNS integer LANGUAGE sql AS 'SELECT 1 / 0';
        CREATE FUNCTION own.gen_random_uuid() RETURNS uuid LANGUAGE sql AS 'SELECT (1 / 0)::text::uuid';
        CREATE TEMPORARY TABLE stream (); CREATE TEMPORARY TABLE pg_class (); CREATE DOMAIN pg_temp.text AS integer CHECK (false);
        SET search_path = pg_temp, own, pg_catalog";
    let client = db.connect_as(&role).await;
    client.batch_execute(lookalikes).await.unwrap();
    let others = "SELECT courier.put('a', 'k', '1'), courier.remove('a', 'k'), courier.clear('a'), courier.cancel(courier.schedule('a', '1', now()))";
    client.batch_execute(&format!("{publish}; {others}")).await.unwrap();
    db.exec(&format!("SELECT courier.grant_access('{role}', 'read')")).await;
    client.batch_execute("TABLE courier.stream; SELECT courier.top('a'), courier.state('a'), courier.history('a')").await.unwrap();
    assert!(failure(&client, "DELETE FROM courier.stream").await.starts_with("42501"));
}

#[tokio::test]
async fn text_that_is_not_utf8_is_refused() {
    let mut db = Db::empty().await;
    let (admin, name) = (db.connect_as("admin").await, unique());
    admin
        .batch_execute(&format!(
            "CREATE DATABASE {name} OWNER app TEMPLATE template0 ENCODING SQL_ASCII"
        ))
        .await
        .unwrap();
    (db.url, db.name) = (db.url.replace(&db.name, &name), name);
    let client = db.migrated().await.connect().await;
    client.batch_execute("SELECT courier.publish('é', '\"é\"')").await.unwrap();
    let latin = "SELECT courier.publish('a', to_jsonb(convert_from('\\xe9', 'SQL_ASCII')))";
    assert!(failure(&client, latin).await.starts_with("22023 payload"));
}
