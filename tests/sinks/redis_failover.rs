//! After a failover, the Redis sinks deliver to the new master.

use nix::sys::signal::Signal;

use super::redis::Redis;
use crate::support::{
    Broker, Db, Kind, Process, Proxy, assert_in_order, eventually, first_deliveries, setting,
};

/// A master and a replica, an address that leads to the master, and a consumer on the replica.
struct Pair {
    db: Db,
    old: Redis,
    new: Redis,
    address: Proxy,
    broker: Broker,
}

impl Pair {
    async fn start(program: &str, kind: Kind, settings: &str) -> Self {
        let (db, old) = (Db::new().await, Redis::run(program, &[], settings).await);
        let new = old.replica(program, settings).await;
        let address = Proxy::to(old.port).await;
        let mut broker = Broker::on(kind, &db, new.port);
        broker.listen().await;
        broker.port = address.port;
        Self { db, old, new, address, broker }
    }

    /// Starts a relay, delivers 20 messages, and then makes the replica the master.
    async fn fail_over_under(&self, config: &str) -> Process {
        let relay = self.db.relay(config);
        self.db.publish_many(20, 5).await;
        self.broker.sees(20).await;
        self.db.drained().await;
        self.old.call("FAILOVER").await;
        self.new.says("INFO replication", "role:master").await;
        self.old.says("INFO replication", "no-failover").await;
        relay
    }

    async fn the_new_master_gets(&self, count: usize) {
        self.address.redirect(self.new.port);
        assert_in_order(&self.broker.sees(count).await);
        self.db.drained().await;
    }

    /// A sink whose user may run only the commands that the sink cannot do without, and `also`.
    async fn restricted_sink(&self, also: &str) -> String {
        for server in [&self.old, &self.new] {
            server.call(&format!("ACL SETUSER relay on >pw &* +publish +multi +exec{also}")).await;
        }
        self.broker.sink("s").replace("redis://", "redis://relay:pw@")
    }
}

#[tokio::test]
async fn pubsub_waits_for_its_address_to_lead_to_the_new_master_even_after_a_restart() {
    for program in setting("REDIS_SERVERS").split(':') {
        let pair = Pair::start(program, Kind::RedisPubSub, "").await;
        let relay = pair.fail_over_under(&pair.broker.sink("s")).await;
        pair.db.publish_many(40, 5).await;
        pair.db.status_says("this is a replica").await;
        relay.stop().await;
        let relay = pair.db.relay(&pair.broker.sink("s"));
        relay.logs("this is a replica").await;
        pair.the_new_master_gets(60).await;
    }
}

#[tokio::test]
async fn pubsub_notices_a_failover_with_whichever_command_is_allowed() {
    for (settings, also) in [("", ""), ("rename-command HELLO \"\"", " +info")] {
        let pair = Pair::start("redis-server", Kind::RedisPubSub, settings).await;
        let relay = pair.fail_over_under(&pair.restricted_sink(also).await).await;
        pair.db.publish_many(40, 5).await;
        relay.logs("this is a replica").await;
        pair.the_new_master_gets(60).await;
    }
}

#[tokio::test]
async fn pubsub_that_cannot_ask_for_the_role_warns_and_follows_its_address() {
    let pair = Pair::start("redis-server", Kind::RedisPubSub, "rename-command HELLO \"\"").await;
    let relay = pair.fail_over_under(&pair.restricted_sink("").await).await;
    pair.address.redirect(pair.new.port);
    eventually("the new master gets messages", async || {
        pair.db.publish("later", 1).await;
        pair.broker.seen().await.iter().any(|message| message.channel == "later")
    })
    .await;
    assert_eq!(relay.log().matches("a failover can go unnoticed").count(), 1, "{}", relay.log());
}

#[tokio::test]
async fn pubsub_can_publish_to_a_replica_on_purpose() {
    let pair = Pair::start("redis-server", Kind::RedisPubSub, "").await;
    let with = |query: &str| {
        let address = format!(":{}", pair.address.port);
        pair.db.relay(&pair.broker.sink("s").replace(&address, &format!("{address}{query}")))
    };
    pair.address.redirect(pair.new.port);
    pair.db.publish_many(10, 5).await;
    let relay = with("?role=master");
    relay.logs("this is a replica").await;
    relay.stop().await;
    assert!(pair.broker.seen().await.is_empty());

    let relay = with("");
    pair.broker.sees(10).await;
    relay.logs("its master's clients get nothing").await;
    relay.stop().await;

    // A replica that has a replica of its own looks like a former master.
    let _chained = pair.new.replica("redis-server", "").await;
    let _relay = with("?role=any");
    pair.db.publish_many(10, 5).await;
    assert_in_order(&pair.broker.sees(20).await);
    assert!(with("?role=slave").ends_with(2).await.log().contains("role=master"));
}

#[tokio::test]
async fn streams_leave_a_former_master_that_still_takes_writes() {
    let pair = Pair::start("redis-server", Kind::RedisStreams, "replica-read-only no").await;
    let relay = pair.fail_over_under(&pair.broker.sink("s")).await;
    pair.db.publish_many(40, 5).await;
    relay.logs("this is a replica").await;
    pair.the_new_master_gets(60).await;
    assert_eq!(pair.broker.seen().await.len(), 60);
}

/// The old master goes on calling itself the master for some seconds, and at first only the sentinel
/// in charge knows of the failover.
#[tokio::test]
async fn pubsub_loses_nothing_during_a_sentinel_failover_and_outlives_the_sentinels() {
    let Pair { db, old, new, broker, .. } =
        Pair::start("redis-server", Kind::RedisPubSub, "").await;
    // Sentinel disconnects the subscribers of a server that it promotes, unless CLIENT is renamed.
    let monitor = format!(
        "sentinel monitor main 127.0.0.1 {} 2\nsentinel rename-command main CLIENT EXISTS",
        old.port
    );
    let mut sentinels = Vec::new();
    for _ in 0..2 {
        sentinels.push(Redis::run("redis-server", &["--sentinel"], &monitor).await);
    }
    let urls = Vec::from_iter(sentinels.iter().map(Redis::url));
    let url = format!("'redis://127.0.0.1:{}'", broker.port);
    let sink = broker.sink("s").replace(&url, &format!("{urls:?}"));
    let relay = db.relay(&format!("{sink}sentinel_master = 'main'"));
    db.publish_many(20, 5).await;
    broker.sees(20).await;
    sentinels[1].says("SENTINEL REPLICAS main", "\"ok\"").await;
    sentinels[1].call("SENTINEL FAILOVER main").await;
    let mut count = 20;
    eventually("the failover is over", async || {
        db.publish_many(5, 5).await;
        count += 5;
        let master = sentinels[0].call("SENTINEL GET-MASTER-ADDR-BY-NAME main").await;
        master.contains(&new.port.to_string())
    })
    .await;
    db.publish_many(20, 5).await;
    assert_in_order(&broker.sees(count + 20).await);

    sentinels.iter().for_each(|sentinel| sentinel.process.signal(Signal::SIGSTOP));
    db.publish_many(20, 5).await;
    assert_in_order(&broker.sees(count + 40).await);
    db.drained().await;
    relay.logs("no sentinel answers").await;
}

/// A cluster's replica takes SPUBLISH for its master's slots, and redirects nobody.
#[tokio::test]
async fn both_sinks_follow_a_cluster_failover() {
    let db = Db::new().await;
    let nodes = Redis::cluster(&["0 16383", ""], "repl-diskless-sync-delay 0").await;
    let (old, new) = (&nodes[0], &nodes[1]);
    new.call(&format!("CLUSTER REPLICATE {}", old.id().await)).await;
    new.says("INFO replication", "master_link_status:up").await;
    old.says("CLUSTER NODES", "slave").await;
    let sink = |kind: &str| {
        format!("[sinks.{kind}]\ntype = 'redis-{kind}'\nurl = '{}'\ncluster = true\n", old.url())
    };
    let _relay = db.relay(&(sink("pubsub") + &sink("streams") + "topic = '{{s}}:{channel}'"));
    let published = new.subscribe_sharded(&["c:0", "c:1"]).await;
    db.publish_many(20, 2).await;
    eventually("the replica has them", async || published().len() >= 20).await;
    db.drained().await;
    new.call("CLUSTER FAILOVER").await;
    old.says("ROLE", "slave").await;
    db.publish_many(40, 2).await;
    eventually("the new master has all", async || first_deliveries(&published()).len() == 60).await;
    assert_in_order(&published());
    db.drained().await;
    let stored = new.entries("{s}*").await;
    assert_eq!(stored.len(), 60);
    assert_in_order(&stored);
}
