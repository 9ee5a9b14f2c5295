//! Rows that the WAL has brought, but that queries do not see yet.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::{Broker, Db, Hook, Kind, Mode, Process};

/// Makes the first few queries that come to a row miss it. The real moment between a commit's WAL record and its
/// becoming visible is too short to hit on purpose.
async fn hide_rows_at_first(db: &Db) {
    db.exec(
        "CREATE SEQUENCE public.looks;
         CREATE POLICY late ON courier.stream USING (nextval('public.looks') > 6) WITH CHECK (true);
         ALTER TABLE courier.stream ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
    )
    .await;
}

async fn relay_that_gets_a_hidden_row(db: &Db, sink: &str) -> Process {
    let relay = db.relay(&format!("source.mode = 'logical'\n{sink}"));
    db.led_in(Mode::Logical, &relay).await;
    hide_rows_at_first(db).await;
    db.publish("a", 1).await;
    relay
}

#[tokio::test]
async fn a_rejected_message_is_parked_without_an_error() {
    let db = Db::alone("").await;
    let sink = "sinks.out = { type = 'stdout', transform = '.data.field_of_a_number' }";
    let relay = relay_that_gets_a_hidden_row(&db, sink).await;
    db.until("EXISTS (SELECT FROM courier.dead_letters)").await;
    assert!(!relay.log().contains("not in the stream"), "{}", relay.log());
}

#[tokio::test]
async fn a_deferred_message_is_not_taken_for_deleted() {
    let (db, hook) = (Db::alone("").await, Hook::start().await);
    let has_failed = AtomicBool::new(false);
    hook.answer(move |_| if has_failed.swap(true, Ordering::Relaxed) { 200 } else { 500 }.into());
    let relay = relay_that_gets_a_hidden_row(&db, &hook.sink("/")).await;
    hook.sees(1).await;
    assert!(!relay.log().contains("deleted from the stream"), "{}", relay.log());
}

#[tokio::test]
async fn the_next_leader_trusts_the_brokers_cursor() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::RedisStreams, &db).await;
    db.publish("a", 1).await;
    let relay = db.relay(&broker.sink("s"));
    db.drained().await;
    relay.stop().await;
    db.exec("UPDATE courier.cursors SET highest = 0, highest_id = NULL").await;
    hide_rows_at_first(&db).await;
    let _relay = db.relay(&broker.sink("s"));
    db.until("SELECT max(highest) > 0 FROM courier.cursors").await;
    assert_eq!(broker.seen().await.len(), 1);
}
