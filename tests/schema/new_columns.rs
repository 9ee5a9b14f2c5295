//! A later migration must be able to add a column to any table, while relays and writers run.

use crate::support::{Broker, Db, Kind, Mode, in_both_modes};

in_both_modes!(everything_works_after_each_table_gains_a_column);

const ADD_COLUMNS: &str = "DO $$ DECLARE t regclass; BEGIN
    FOR t IN SELECT oid FROM pg_class
             WHERE relnamespace = 'courier'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition LOOP
        EXECUTE format('ALTER TABLE %s ADD COLUMN added_later integer NOT NULL DEFAULT 7', t);
        COMMIT;
    END LOOP; END $$";

/// Eleven messages, of which the one that is too large for the broker is parked.
const WRITES: &str = r#"
    SELECT courier.publish('a', '1'), courier.publish_bytes('a', 'x', idempotency_key => gen_random_uuid()::text);
    SELECT courier.publish_batch('[{"channel": "a", "payload": 2}]');
    SELECT courier.put('s', 'k', '1'), courier.put_bytes('s', 'b', 'x'), courier.remove('s', 'k'), courier.clear('s');
    SELECT courier.schedule('timer', '1', now()), courier.cancel(courier.schedule('timer', '2', now()));
    INSERT INTO by_trigger DEFAULT VALUES; INSERT INTO by_wal DEFAULT VALUES;
    SELECT courier.publish('large', to_jsonb(repeat('x', 2000000)));
    SELECT courier.top('a'), courier.history('a'), courier.state('s')"#;

async fn everything_works_after_each_table_gains_a_column(mode: Mode) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE by_trigger (id serial PRIMARY KEY); CREATE TABLE by_wal (id serial PRIMARY KEY)").await;
    db.run("capture add by_trigger --via trigger").await;
    db.run("capture add by_wal --via logical").await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    let config = format!("source.mode = '{}'\n{}", mode.name(), broker.sink("s"));
    let write_and_deliver = async |total| {
        db.exec(WRITES).await;
        db.until("EXISTS (SELECT FROM courier.dead_letters)").await;
        db.run("dead-letters discard --all").await;
        db.until("NOT EXISTS (SELECT FROM courier.dead_letters)").await;
        assert_eq!(broker.sees(total).await.len(), total);
    };
    // The first round leaves cached plans in the writer's session and in the relay's.
    let relay = db.relay(&config);
    db.led_in(mode, &relay).await;
    write_and_deliver(10).await;
    db.exec(ADD_COLUMNS).await;
    write_and_deliver(20).await;
    db.run("reshard 9").await;
    write_and_deliver(30).await;
    relay.stop().await;
    let _relay = db.relay(&config);
    write_and_deliver(40).await;
    db.run("replay s --from earliest --channel a").await;
    db.run("capture add by_trigger --backfill").await;
    db.run("capture remove by_wal").await;
    db.exec("SELECT courier.trim_default('0', NULL, NULL), courier.prune_channels('0', NULL)")
        .await;
    assert_eq!(db.status().await["sinks"][0]["dead_letters"], 0);
}
