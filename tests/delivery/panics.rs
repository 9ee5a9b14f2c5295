//! A panic in any of the relay's tasks is reported, and delays only that task's work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pgcourier::Loader;
use pgcourier::sinks::{Failure, Message, Report, Sink, async_trait};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Db, Mode, assert_in_order};

/// The relay does not expect nulls from `run_timers`, and panics on them. Timers share a task with
/// the watcher, without which no feed would learn of a new message.
#[tokio::test]
async fn delivery_goes_on_while_the_timers_panic_and_they_recover() {
    let db = Db::new().await;
    let relay = db.relay_in(Mode::Polling).await;
    let original: String =
        db.value("SELECT pg_get_functiondef('courier.run_timers'::regproc)").await;
    db.exec(
        "CREATE OR REPLACE FUNCTION courier.run_timers(OUT more boolean, OUT expiry_lag float8, OUT schedule_lag float8)
         LANGUAGE sql AS 'SELECT NULL::boolean, NULL::float8, NULL::float8'",
    )
    .await;
    relay.logs("panicked").await;
    db.publish_many(10, 2).await;
    assert_in_order(&db.sees(10).await);
    relay.logs("the task panicked").await;
    db.exec(&original).await;
    db.exec("SELECT courier.schedule('later', '0', now())").await;
    assert_eq!(db.sees(11).await[10].channel, "later");
}

struct Panicking(Arc<AtomicBool>);

#[async_trait]
impl Sink for Panicking {
    async fn send(&self, _: &[Message], report: &mut Report) -> Result<(), Failure> {
        assert!(!self.0.load(Ordering::SeqCst), "a payload that must not be stored");
        report.acknowledge_all();
        Ok(())
    }
}

#[tokio::test]
async fn a_sink_that_panics_shows_in_the_status_and_disturbs_no_other_sink() {
    let (db, panics) = (Db::with_one_shard().await, Arc::new(AtomicBool::new(true)));
    let flag = panics.clone();
    let config = Loader::new()
        .file(db.file("sinks.bad.type = 'bad'\nsinks.good.type = 'good'"))
        .database(&db.url)
        .sink_type("bad", move |_| Ok(Panicking(flag.clone())))
        .sink_type("good", |_| Ok(Panicking(Arc::default())))
        .load()
        .unwrap();
    let _relay =
        AbortOnDropHandle::new(tokio::spawn(pgcourier::run(config, std::future::pending())));
    db.publish_many(3, 1).await;
    let status = db.status_says("panicked").await;
    assert!(!status.contains("a payload"), "{status}");
    db.until("SELECT term > 3 FROM courier.cursors WHERE sink = 'bad'").await;
    db.until("SELECT (term, delivered) = (1, 3) FROM courier.cursors WHERE sink = 'good'").await;
    panics.store(false, Ordering::SeqCst);
    db.until("SELECT delivered = 3 AND last_error IS NULL FROM courier.cursors WHERE sink = 'bad'")
        .await;
}
