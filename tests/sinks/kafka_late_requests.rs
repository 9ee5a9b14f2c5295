//! Requests of one Kafka transaction that reach the broker during the next.

use pgcourier_lab::kafka_proxy::{Api, Delayed, Intercepted, KafkaProxy};
use tokio::sync::MutexGuard;

use crate::support::{Broker, Db, Kind, Process, TIMEOUT, assert_in_order};

struct Setup {
    db: Db,
    broker: Broker,
    proxy: KafkaProxy,
    _turn: MutexGuard<'static, ()>,
}

impl Setup {
    /// Also returns a relay that has delivered one message. All messages are on one channel.
    async fn start() -> (Self, Process) {
        let db = Db::with_one_shard().await;
        let mut broker = Broker::new(Kind::KafkaOnce, &db).await;
        let (proxy, _turn) = broker.behind_kafka_proxy().await;
        let setup = Self { db, broker, proxy, _turn };
        let relay = setup.relay();
        setup.has_stored_once(0).await;
        (setup, relay)
    }

    fn relay(&self) -> Process {
        self.db.relay(&(self.broker.sink("s") + "properties = { 'message.max.bytes' = '5000' }"))
    }

    /// Publishes ten messages, and stops the first request of this kind that follows.
    async fn publish_until(&self, api: Api) -> Intercepted {
        let request = self.proxy.intercept(api);
        self.db.publish_many(10, 1).await;
        arrival(request).await
    }

    /// Has ten messages committed by a retry of this kind of request, and returns the first copy.
    async fn commit_by_retry(&self, api: Api) -> Delayed {
        let late = self.publish_until(api).await.disconnect().await.unwrap();
        self.db.drained().await;
        late
    }

    /// Publishes a last message, and checks that exactly `count` came before it.
    async fn has_stored_once(&self, count: usize) {
        self.db.publish("c:0", 0).await;
        self.db.drained().await;
        let seen = self.broker.sees(count + 1).await;
        assert_in_order(&seen);
        assert_eq!(seen.len(), count + 1);
    }
}

async fn arrival(request: impl Future<Output = Intercepted>) -> Intercepted {
    tokio::time::timeout(TIMEOUT, request).await.expect("the relay sends the request")
}

/// It would commit the next transaction's messages without their cursor.
#[tokio::test]
async fn a_late_commit_repeats_nothing() {
    let (setup, relay) = Setup::start().await;
    let late = setup.commit_by_retry(Api::EndTxn).await;
    let next = setup.publish_until(Api::AddOffsetsToTxn).await;
    late.deliver().await.unwrap();
    drop(relay);
    drop(next.disconnect().await);
    let _relay = setup.relay();
    setup.has_stored_once(21).await;
}

/// It would abort the next transaction's messages, and their cursor would still be committed.
#[tokio::test]
async fn a_late_abort_loses_nothing() {
    let (setup, _relay) = Setup::start().await;
    let (abort, next) =
        (setup.proxy.intercept(Api::EndTxn), setup.proxy.intercept(Api::AddOffsetsToTxn));
    let poisoned = "SELECT courier.publish('c:0', '0') FROM generate_series(1, 10);
                    SELECT courier.publish('poisoned', to_jsonb(repeat('x', 6000)))";
    setup.db.exec(poisoned).await;
    let late = arrival(abort).await.disconnect().await.unwrap();
    let next = arrival(next).await;
    late.deliver().await.unwrap();
    next.forward();
    setup.has_stored_once(11).await;
}

/// It would make the next transaction commit a pointer to the older cursor.
#[tokio::test]
async fn a_late_offset_commit_repeats_nothing() {
    let (setup, relay) = Setup::start().await;
    let late = setup.commit_by_retry(Api::TxnOffsetCommit).await;
    let next = setup.publish_until(Api::EndTxn).await;
    late.deliver().await.unwrap();
    next.forward();
    setup.db.drained().await;
    relay.stop().await;
    let _relay = setup.relay();
    setup.has_stored_once(21).await;
}

#[tokio::test]
async fn other_late_requests_change_nothing() {
    let (setup, _relay) = Setup::start().await;
    for api in [Api::Produce, Api::AddPartitionsToTxn, Api::AddOffsetsToTxn] {
        let late = setup.commit_by_retry(api).await;
        let next = setup.publish_until(Api::TxnOffsetCommit).await;
        late.deliver().await.unwrap();
        next.forward();
        setup.db.drained().await;
    }
    setup.has_stored_once(61).await;
}

/// The sink learns of retries from librdkafka's log. If a new version words it differently, every
/// commit looks like a retry and gets a new producer.
#[tokio::test]
async fn commits_without_a_retry_share_a_producer() {
    let (setup, _relay) = Setup::start().await;
    let before = setup.proxy.count(Api::InitProducerId);
    for count in 1..=10 {
        setup.has_stored_once(count).await;
    }
    let started = setup.proxy.count(Api::InitProducerId) - before;
    assert!(started < 5, "{started} new producers");
}
