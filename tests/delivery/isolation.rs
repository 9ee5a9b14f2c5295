//! A channel that is slow, or that the sink refuses for no clear reason, delays only itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgcourier::Loader;
use pgcourier::sinks::{Failure, InFlightWindow, Message, Rejection, Report, Sink, async_trait};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{
    Broker, Db, Fault, Kind, Mode, assert_in_order, eventually, first_deliveries, in_both_modes,
};

in_both_modes!(slow_channels_delay_no_other_channel_even_in_their_own_shards);

/// The three channels hold more than the sink's memory budget, and would take over two minutes.
async fn slow_channels_delay_no_other_channel_even_in_their_own_shards(mode: Mode) {
    const EACH: usize = 6000;
    let db = Db::alone("").await;
    let mut broker = Broker::new(Kind::JetStream, &db).await;
    let (proxy, _) = broker.behind_proxy().await;
    proxy.set(Fault::Delay(20));
    let relay = db.relay(&format!("source.mode = '{}'\n{}", mode.name(), broker.sink("s")));
    relay.logs("relaying").await;
    db.led_in(mode, &relay).await;
    db.publish_many(3 * EACH, 3).await;
    db.exec("SELECT courier.publish('other:' || n, '1') FROM generate_series(1, 64) AS n").await;
    let mut seen = Vec::new();
    eventually("the other channels have arrived", async || {
        seen = broker.seen().await;
        seen.iter().filter(|message| message.channel.starts_with("other:")).count() == 64
    })
    .await;
    assert!(seen.len() < EACH / 2, "they came after {} messages of the slow ones", seen.len());
    assert_in_order(&seen);
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 0);
}

#[tokio::test]
async fn a_deferred_channel_is_delivered_whole_and_once_across_a_restart() {
    let db = Db::with_one_shard().await;
    let mut broker = Broker::new(Kind::JetStream, &db).await;
    let (proxy, _) = broker.behind_proxy().await;
    proxy.set(Fault::Delay(20));
    db.publish_many(600, 2).await;
    db.exec("SELECT courier.publish('c:0', to_jsonb(repeat('x', 900000)))").await;
    db.publish("other", 1).await;
    let relay = db.relay(&format!("source.batch_size = 100\n{}", broker.sink("s")));
    db.until("SELECT highest = 602 AND NOT isempty(holes) FROM courier.cursors").await;
    relay.stop().await;
    let _relay = db.relay(&broker.sink("s"));
    db.publish("other", 2).await;
    db.until("SELECT highest = 603 FROM courier.cursors").await;
    proxy.set(Fault::None);
    let seen = broker.sees(603).await;
    assert_in_order(&seen);
    assert_eq!(seen.len(), first_deliveries(&seen).len());
    db.until("SELECT isempty(holes) FROM courier.cursors").await;
}

/// Refuses the channels that start with some text, and keeps the channel and offset of the rest.
#[derive(Clone, Default)]
struct Refusing(Arc<Mutex<RefusingState>>);

#[derive(Default)]
struct RefusingState {
    rule: Option<(&'static str, Rejection)>,
    refusals: usize,
    /// While this is set, a call with a message of over 1 MB does not end.
    is_link_slow: bool,
    stored: Vec<(String, i64)>,
}

#[async_trait]
impl Sink for Refusing {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let is_large = |it: &Message| it.payload.as_ref().unwrap().bytes().len() > 1 << 20;
        while messages.iter().any(is_large) && self.0.lock().unwrap().is_link_slow {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let (state, mut window) = (&mut *self.0.lock().unwrap(), InFlightWindow::default());
        for (index, message) in messages.iter().enumerate() {
            match &state.rule {
                _ if !window.admits(message) => {}
                Some((prefix, rejection)) if message.channel.starts_with(prefix) => {
                    state.refusals += 1;
                    report.reject(index, rejection.clone());
                    window.close(message);
                }
                _ => {
                    state.stored.push((message.channel.clone(), message.offset.unwrap()));
                    report.acknowledge(index);
                }
            }
        }
        Ok(())
    }
}

impl Refusing {
    fn start(
        db: &Db,
        keys: &str,
        prefix: &'static str,
        rejection: Rejection,
    ) -> (Self, impl Drop + use<>) {
        let sink = Self::default();
        sink.0.lock().unwrap().rule = Some((prefix, rejection));
        let built = sink.clone();
        let config = Loader::new()
            .file(db.file(format!("[sinks.s]\ntype = 'refusing'\n{keys}")))
            .database(&db.url)
            .sink_type("refusing", move |_| Ok(built.clone()))
            .load()
            .unwrap();
        (sink, AbortOnDropHandle::new(tokio::spawn(pgcourier::run(config, std::future::pending()))))
    }

    fn offsets(&self, channel: &str) -> Vec<i64> {
        let stored = &self.0.lock().unwrap().stored;
        stored.iter().filter(|(name, _)| name == channel).map(|(_, offset)| *offset).collect()
    }

    async fn stores(&self, channel: &str, count: i64) {
        let all = Vec::from_iter(1..=count);
        eventually(&format!("{count} are on {channel}"), async || self.offsets(channel) == all)
            .await;
    }

    async fn refuses_again(&self, times: usize) {
        let refusals = || self.0.lock().unwrap().refusals;
        let wanted = refusals() + times;
        eventually("it is tried again", async || refusals() >= wanted).await;
    }

    fn recover(&self) {
        self.0.lock().unwrap().rule = None;
    }
}

#[tokio::test]
async fn an_unexplained_refusal_is_parked_once_another_message_has_succeeded() {
    let db = Db::with_one_shard().await;
    let (sink, _relay) = Refusing::start(&db, "", "c:", Rejection::unexplained("error 4711"));
    db.publish_many(5000, 1).await;
    db.status_says("error 4711").await;
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 0);
    db.publish("other", 1).await;
    sink.stores("other", 1).await;
    db.until("SELECT (count(*), count(error)) = (5000, 1) FROM courier.dead_letters").await;
    db.until("SELECT last_error IS NULL FROM courier.cursors").await;
    sink.recover();
    sink.stores("c:0", 5000).await;
}

#[tokio::test]
async fn an_unexplained_refusal_of_everything_is_an_outage_and_skips_nothing() {
    let db = Db::with_one_shard().await;
    let (sink, _relay) =
        Refusing::start(&db, "on_reject = 'skip'", "", Rejection::unexplained("error 4711"));
    db.publish_many(3000, 3).await;
    db.status_says("error 4711").await;
    sink.refuses_again(3).await;
    sink.recover();
    for channel in ["c:0", "c:1", "c:2"] {
        sink.stores(channel, 1000).await;
    }
    db.status_says("nothing needs attention").await;
}

#[tokio::test]
async fn an_unavailable_topic_is_waited_for_while_others_are_delivered() {
    let db = Db::with_one_shard().await;
    let (sink, _relay) =
        Refusing::start(&db, "on_reject = 'skip'", "c:", Rejection::unavailable("it is full"));
    db.publish_many(5000, 1).await;
    for n in 1..=4 {
        db.publish("other", n).await;
        sink.stores("other", n).await;
        sink.refuses_again(1).await;
    }
    assert!(db.status_says("it is full").await.contains("c:0"));
    sink.recover();
    sink.stores("c:0", 5000).await;
    db.status_says("nothing needs attention").await;
}

/// Past the bound, the shard waits as in any outage.
#[tokio::test]
async fn more_unavailable_channels_than_can_be_deferred_lose_nothing() {
    let db = Db::with_one_shard().await;
    let (sink, _relay) = Refusing::start(&db, "", "c:", Rejection::unavailable("it is full"));
    db.publish_many(20_000, 10_000).await;
    db.status_says("it is full").await;
    assert!(db.value::<i64>("SELECT highest FROM courier.cursors").await < 10_000);
    sink.recover();
    db.drained().await;
    assert_eq!(sink.0.lock().unwrap().stored.len(), 20_000);
    for channel in ["c:0", "c:1", "c:9999"] {
        assert_eq!(sink.offsets(channel), [1, 2]);
    }
}

#[tokio::test]
async fn large_messages_on_a_slow_link_delay_only_their_own_channels() {
    let db = Db::with_one_shard().await;
    let (sink, _relay) = Refusing::start(&db, "", "refused", Rejection::permanent("too large"));
    sink.0.lock().unwrap().is_link_slow = true;
    for channel in ["a", "a", "b", "refused"] {
        db.exec(&format!("SELECT courier.publish('{channel}', to_jsonb(repeat('x', 3000000)))"))
            .await;
        db.publish(channel, 1).await;
        db.publish("other", 1).await;
    }
    sink.stores("other", 4).await;
    assert_eq!(sink.0.lock().unwrap().stored.len(), 4);
    sink.0.lock().unwrap().is_link_slow = false;
    sink.stores("a", 4).await;
    sink.stores("b", 2).await;
    db.until("SELECT (count(*), count(error)) = (2, 1) FROM courier.dead_letters").await;
    db.drained().await;
}
