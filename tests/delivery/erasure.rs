//! Erasing a channel or a key. `tests/capture/erasure.rs` has captured rows.

use serde_json::{Value, json};

use crate::support::{
    Broker, Db, Fault, Hook, Kind, Listener, Mode, assert_in_order, eventually, in_both_modes,
    port_of, records_until, unique,
};

in_both_modes!(what_a_relay_has_in_memory_during_an_outage_goes_out_as_a_removal);

/// Whether any row of any of our tables has `ann@`.
pub async fn is_stored(db: &Db) -> bool {
    let sql = "SELECT bool_or(query_to_xml(format('SELECT t::text FROM courier.%I t', tablename), false, false, '')::text
                              ~ 'ann@|616e6e40') FROM pg_tables WHERE schemaname = 'courier'";
    db.value(sql).await
}

const ABOUT_ANN: &str = r#"
    SELECT courier.put('c', 'ann', '"ann@one"', type => 'Joined', headers => '{"to": "ann@"}');
    SELECT courier.put('c', 'bob', '"bob@"');
    SELECT courier.put('c', 'ann', '"ann@two"', type => 'Moved', with_previous => true);
    SELECT courier.publish_bytes('c', 'ann@', key => 'ann', type => 'Moved', sequenced => false);
    SELECT courier.schedule('c', '"ann@"', now() + '1 day', key => 'ann'), courier.schedule('c', '"bob@"', now() + '1 day', key => 'bob');
    SELECT courier.publish('other', '"carl@"', key => 'ann')"#;

async fn history(db: &Db) -> Value {
    db.value("SELECT jsonb_agg(jsonb_build_array(channel_offset, key, removed)) FROM courier.history('c')").await
}

#[tokio::test]
async fn a_key_goes_from_every_table_and_nothing_else_does() {
    let db = Db::new().await;
    db.exec(ABOUT_ANN).await;
    let relay = db.relay("[sinks.out]\ntype = 'stdout'\nchannels = 'c'\ntransform = '.data | if . == \"ann@one\" then error end'");
    db.until("SELECT count(*) = 4 FROM courier.dead_letters").await;
    let epoch: String = db.value("SELECT epoch FROM courier.top('c')").await;
    let said = db.run("erase c --key ann").await;
    assert!(
        said.starts_with("erased 3 messages, 1 state key, 1 timer and 3 dead letters"),
        "{said}"
    );
    assert!(!is_stored(&db).await);
    let expected = json!([
        [1, "ann", true],
        [2, "bob", false],
        [3, "ann", true],
        [4, "ann", true],
        [5, "ann", true]
    ]);
    assert_eq!(history(&db).await, expected, "there is a new removal for each of its two types");
    assert_eq!(db.value::<String>("SELECT epoch FROM courier.top('c')").await, epoch);
    let kept =
        "SELECT (SELECT count(*) FROM courier.keys) + (SELECT count(*) FROM courier.scheduled)
                       + (SELECT count(payload) FROM courier.stream)";
    assert_eq!(db.value::<i64>(kept).await, 4);

    // The held channel goes on by itself, and a replay has only the removals.
    assert_in_order(&db.sees(6).await);
    db.run("replay out --from earliest").await;
    assert!(
        !relay.output().contains("ann@")
            && relay.output().contains(r#""removed":true,"erased":true"#)
    );
    db.until("SELECT count(*) = 0 FROM courier.erasures").await;
}

#[tokio::test]
async fn a_whole_channel_goes_with_its_transaction_and_a_follower_is_told() {
    let db = Db::new().await;
    db.exec(ABOUT_ANN).await;
    let listener = crate::support::Listener::start(&db, &Mode::Polling.to_stdout()).await;
    let mut events = listener.get("/v1/channels/c/events").await.error_for_status().unwrap();
    db.exec("BEGIN; SELECT courier.erase('c'); ROLLBACK").await;
    assert!(is_stored(&db).await);
    let erased: Value = db.value("SELECT to_jsonb(e) - 'id' FROM courier.erase('c') e").await;
    assert_eq!(
        erased,
        json!({"is_finished": true, "messages": 4, "keys": 2, "timers": 2, "dead_letters": 0})
    );
    assert!(!is_stored(&db).await);
    let told = json!(history(&db).await.as_array().unwrap()[3..]);
    assert_eq!(
        told,
        json!([[4, "ann", true], [5, "bob", true], [6, "ann", true], [7, null, true]])
    );
    let mut text = String::new();
    while !text.contains(r#""offset": 7"#) && !text.contains(r#""offset":7"#) {
        text += str::from_utf8(&events.chunk().await.unwrap().unwrap()).unwrap();
    }
    assert_eq!(text.matches("removed").count(), 4, "{text}");
}

#[tokio::test]
async fn it_goes_in_steps_that_a_relay_finishes_and_spares_what_is_newer() {
    let db = Db::new().await;
    db.exec(
        r#"SELECT count(courier.put('c', 'k' || n, '"ann@"')) FROM generate_series(1, 1500) n;
           SELECT count(courier.publish('c', '"ann@"', sequenced => false)) FROM generate_series(1, 1500)"#,
    )
    .await;
    db.run("reshard 3").await;
    db.exec(
        r#"SELECT count(courier.schedule('c', '"ann@"', now())) FROM generate_series(1, 1500)"#,
    )
    .await;
    let first: Value =
        db.value("SELECT to_jsonb(e) FROM courier.erase('c', max_time => '0') e").await;
    assert_eq!([&first["is_finished"], &first["timers"]], [&json!(false), &json!(1000)]);
    db.exec("SELECT courier.put('c', 'k7', '7'); UPDATE courier.erasures SET requested_at = now() - interval '1 hour'").await;
    db.status_says("erasing is not finished (1 erasure").await;

    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.until("SELECT count(*) = 0 FROM courier.erasures").await;
    assert!(!is_stored(&db).await);
    assert_eq!(
        db.value::<Value>("SELECT jsonb_object_agg(key, payload) FROM courier.keys").await,
        json!({"k7": 7})
    );
    let announced =
        "SELECT ARRAY[count(*), count(DISTINCT key), count(*) FILTER (WHERE key = 'k7')]
                     FROM courier.history('c', after_offset => 1501, max_rows => 9999)";
    assert_eq!(db.value::<Vec<i64>>(announced).await, [1499, 1499, 0]);
}

#[tokio::test]
async fn a_row_that_its_snapshot_did_not_see_is_erased_by_a_relay() {
    let db = Db::new().await;
    let old = db.begin("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    db.exec(r#"SELECT courier.publish('c', '"ann@"', sequenced => false)"#).await;
    assert!(
        !old.query_one("SELECT is_finished FROM courier.erase('c')", &[])
            .await
            .unwrap()
            .get::<_, bool>(0)
    );
    old.batch_execute("COMMIT").await.unwrap();
    let _relay = db.relay(&Mode::Polling.to_stdout());
    eventually("it is gone", async || !is_stored(&db).await).await;
}

#[tokio::test]
async fn an_open_erasure_delays_no_other_channel_even_with_a_dead_letter_that_is_being_retried() {
    let (db, hook) = (Db::with_one_shard().await, Hook::start().await);
    hook.answer(|it| if it.envelopes()[0].data == -1 { 413 } else { 200 }.into());
    db.publish("c", -1).await;
    let _relay = db.relay(&hook.sink("/"));
    db.until("SELECT count(*) = 1 FROM courier.dead_letters").await;
    let open = db.begin("SELECT courier.erase('c')").await;
    db.until("SELECT retry_at < now() - interval '1 s' FROM courier.dead_letters").await;
    db.publish("other", 1).await;
    hook.sees(1).await;
    open.batch_execute("COMMIT").await.unwrap();
    assert_in_order(&hook.sees(3).await);
}

async fn what_a_relay_has_in_memory_during_an_outage_goes_out_as_a_removal(mode: Mode) {
    let db = Db::alone_with_one_shard().await;
    let mut broker = Broker::new(Kind::RedisPubSub, &db).await;
    let (proxy, _guard) = broker.behind_proxy().await;
    let config = format!("source.mode = '{}'\n{}", mode.name(), broker.sink("s"));
    let listener = Listener::start(&db, &config).await;
    listener.relay.logs("relaying").await;
    db.led_in(mode, &listener.relay).await;
    proxy.set(Fault::Down);
    for _ in 0..3 {
        db.exec(r#"SELECT courier.publish('c', '"ann@"')"#).await;
        db.status_says("is failing").await;
    }
    db.exec("SELECT courier.erase('c')").await;
    // An attempt that began before the erasure may still send the data, so the outage must outlast it.
    let retries = async || {
        let metrics = listener.metrics().await;
        metrics.lines().find(|line| line.starts_with("pgcourier_retries_total")).map(String::from)
    };
    let before = retries().await;
    eventually("another attempt has failed", async || retries().await != before).await;
    proxy.set(Fault::None);
    let seen = broker.sees(4).await;
    assert_in_order(&seen);
    assert!(seen.iter().all(|it| it.data.is_null()), "{seen:?}");
}

#[tokio::test]
async fn it_reaches_the_sinks_that_selected_the_data_by_what_is_now_gone() {
    let db = Db::new().await;
    db.exec(
        r#"SELECT courier.publish('c', '{"eu": true}', type => 'A', headers => '{"tenant": "x"}')"#,
    )
    .await;
    let keys = "types = 'A'\nmatch_headers = { tenant = 'x' }\nfilter = '.data.eu'\ntransform = '.data | keys'";
    let _relay = db.relay(&format!("[sinks.out]\ntype = 'stdout'\n{keys}"));
    db.drained().await;
    db.run("erase c").await;
    let seen = db.sees(2).await;
    assert_eq!(json!([seen[0].data, seen[1].data, seen[1].offset]), json!([["eu"], null, 2]));
}

#[tokio::test]
async fn a_compacted_topic_gets_a_tombstone_for_each_record_key_that_is_wholly_erased() {
    let (db, prefix) = (Db::new().await, unique());
    db.exec("SELECT courier.publish(channel, '1', key => key) FROM unnest('{c,d}'::text[]) channel, unnest('{a,b}'::text[]) key").await;
    let sinks = [
        ("key", "{channel}/{key}", "raw"),
        ("channel", "{channel}", "raw"),
        ("envelope", "{channel}", "envelope"),
    ];
    let config = sinks.map(|(name, record_key, format)| {
        format!(
            "[sinks.{name}]\ntype = 'kafka'\nbrokers = '127.0.0.1:{}'\ntopic = '{prefix}.{name}'\nrecord_key = '{record_key}'\n\
             format = '{format}'\ncreate_topics = {{ config = {{ 'cleanup.policy' = 'compact' }} }}\n",
            port_of("KAFKA")
        )
    });
    let _relay = db.relay(&config.concat());
    records_until(&prefix, 12).await;
    db.run("erase c").await;
    db.run("erase d --key a").await;
    db.drained().await;
    let records = records_until(&prefix, 12 + 3 + 4 + 5).await;
    let latest = records
        .iter()
        .map(|it| ((&it.topic[prefix.len() + 1..], it.key_text().unwrap()), it.value.is_none()));
    let latest = std::collections::BTreeMap::from_iter(latest);
    let deleted = Vec::from_iter(
        latest.into_iter().filter(|(_, is_tombstone)| *is_tombstone).map(|(key, _)| key),
    );
    assert_eq!(
        deleted,
        [("channel", "c"), ("envelope", "c"), ("key", "c/a"), ("key", "c/b"), ("key", "d/a")]
    );
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 0);
}

#[tokio::test]
async fn it_needs_an_access_level_of_its_own() {
    let (db, role) = (Db::new().await, unique());
    db.connect_as("admin").await.batch_execute(&format!("CREATE ROLE {role} LOGIN")).await.unwrap();
    db.exec(&format!(
        "SELECT courier.grant_access('{role}', 'publish'), courier.grant_access('{role}', 'read')"
    ))
    .await;
    let url = db.url.replace("app@", &format!("{role}@"));
    db.exec(ABOUT_ANN).await;
    let log = db.command(&["erase", "c", "--database", &url]).ends_with(1).await.log();
    assert!(log.contains("permission denied for function erase"), "{log}");
    db.exec(&format!("SELECT courier.grant_access('{role}', 'erase')")).await;
    db.command(&["erase", "c", "--database", &url]).ends_with(0).await;
    assert!(!is_stored(&db).await);
}

#[tokio::test]
async fn it_works_beside_a_publication_of_all_tables_on_the_first_releases_partitions_too() {
    let db = Db::new().await;
    db.connect_as("admin")
        .await
        .batch_execute("CREATE PUBLICATION theirs FOR ALL TABLES")
        .await
        .unwrap();
    db.exec(ABOUT_ANN).await;
    db.run("erase c --key bob").await;
    let partition: String =
        db.value("SELECT min(tableoid::regclass::text) FROM courier.stream").await;
    db.exec(&format!("ALTER TABLE {partition} REPLICA IDENTITY DEFAULT")).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.until(&format!(
        "SELECT relreplident = 'f' FROM pg_class WHERE oid = '{partition}'::regclass"
    ))
    .await;
    db.run("erase c").await;
    assert!(!is_stored(&db).await);
}

#[tokio::test]
async fn a_key_that_is_changed_before_its_turn_does_not_keep_its_old_data_that_way() {
    let db = Db::new().await;
    db.exec(
        r#"SELECT courier.put('c', key, '"ann@"', headers => '{"to": "ann@"}') FROM unnest('{a,b}'::text[]) key;
           SELECT courier.erase('c', max_time => '0');
           SELECT courier.put('c', 'a', '1', with_previous => true), courier.remove('c', 'b');
           SELECT courier.continue_erasure(erasure_id, '1 minute') FROM courier.erasures"#,
    )
    .await;
    assert!(!is_stored(&db).await);
    assert_eq!(
        db.value::<Value>("SELECT jsonb_object_agg(key, payload) FROM courier.keys").await,
        json!({"a": 1})
    );
}

#[tokio::test]
async fn it_holds_no_channel_whatever_a_template_needs() {
    for (placeholder, accepted, skipped) in [("type", 3, 0), ("key", 3, 0), ("header.h", 1, 3)] {
        let (db, hook) = (Db::new().await, Hook::start().await);
        let publish =
            r#"SELECT courier.publish('c', '1', key => 'k', type => 'T', headers => '{"h": "x"}')"#;
        db.exec(&format!("{publish}; SELECT courier.erase('c'); {publish}")).await;
        let _relay = db.relay(&hook.sink(&format!("/{{{placeholder}}}")));
        db.drained().await;
        let parked: Vec<i64> = db
            .value(
                "SELECT ARRAY[count(*), count(*) FILTER (WHERE holds)] FROM courier.dead_letters",
            )
            .await;
        assert_eq!((hook.accepted().len(), parked), (accepted, vec![skipped, 0]), "{placeholder}");
    }
}
