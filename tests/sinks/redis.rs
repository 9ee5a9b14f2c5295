//! Redis as it is deployed in practice: several versions, with TLS, ACLs, Sentinel and Cluster.

use std::process::Command;
use std::sync::{Arc, Mutex};

use redis::aio::MultiplexedConnection;
use tempfile::TempDir;

use crate::support::{
    Broker, Db, Fault, Kind, Process, Seen, assert_in_order, eventually, free_port, scratch,
    setting, tls_file,
};

pub struct Redis {
    pub port: u16,
    pub(super) process: Process,
    _directory: TempDir,
}

impl Redis {
    pub async fn start(settings: &str) -> Self {
        Self::run("redis-server", &[], settings).await
    }

    pub(super) async fn run(program: &str, flags: &[&str], settings: &str) -> Self {
        let (port, directory) = (free_port(), scratch());
        let file = directory.path().join("redis.conf");
        std::fs::write(&file, format!("bind 127.0.0.1\nport {port}\n{settings}\n")).unwrap();
        let process = Process::serve(
            Command::new(program).arg(file).args(flags).current_dir(&directory),
            port,
        )
        .await;
        Self { port, process, _directory: directory }
    }

    /// Starts a replica of this server, and waits until it has caught up.
    pub(super) async fn replica(&self, program: &str, settings: &str) -> Self {
        self.call("CONFIG SET repl-diskless-sync-delay 0").await;
        let settings = format!("replicaof 127.0.0.1 {}\n{settings}", self.port);
        let replica = Self::run(program, &[], &settings).await;
        self.says("INFO replication", "state=online").await;
        replica.says("INFO replication", "master_link_status:up").await;
        replica
    }

    /// Starts a cluster with one node for each range of slots, such as "0 5000", or "" for none.
    pub(super) async fn cluster(ranges: &[&str], settings: &str) -> Vec<Self> {
        let (mut nodes, first_bus) = (Vec::<Self>::new(), free_port());
        for slots in ranges {
            let bus = if nodes.is_empty() { first_bus } else { free_port() };
            let node =
                Self::start(&format!("cluster-enabled yes\ncluster-port {bus}\n{settings}")).await;
            if !slots.is_empty() {
                node.call(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
            }
            if let Some(first) = nodes.first() {
                node.call(&format!("CLUSTER MEET 127.0.0.1 {} {first_bus}", first.port)).await;
            }
            nodes.push(node);
        }
        for node in &nodes {
            for other in &nodes {
                node.says("CLUSTER NODES", &other.id().await).await;
            }
            node.says("CLUSTER INFO", "cluster_state:ok").await;
        }
        nodes
    }

    pub(super) async fn id(&self) -> String {
        redis::cmd("CLUSTER").arg("MYID").query_async(&mut self.connect().await).await.unwrap()
    }

    /// Subscribes to sharded `channels` on this very node. The function returns what has arrived.
    pub(super) async fn subscribe_sharded(
        &self,
        channels: &[&str],
    ) -> impl Fn() -> Vec<Seen> + use<> {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let inbox = seen.clone();
        let config = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(move |push: redis::PushInfo| {
                if let Some(message) = redis::Msg::from_push_info(push) {
                    let body = Some(message.get_payload_bytes());
                    inbox.lock().unwrap().push(Seen::new("", [].into(), body));
                }
                Ok::<(), ()>(())
            });
        let client = redis::Client::open(self.url() + "?protocol=3").unwrap();
        let mut connection =
            client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
        for channel in channels {
            redis::cmd("SSUBSCRIBE").arg(channel).exec_async(&mut connection).await.unwrap();
        }
        move || {
            let _keep_open = &connection;
            seen.lock().unwrap().clone()
        }
    }

    pub(super) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    async fn connect(&self) -> MultiplexedConnection {
        self.try_connect().await.unwrap()
    }

    async fn try_connect(&self) -> redis::RedisResult<MultiplexedConnection> {
        let no_timeouts = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        redis::Client::open(self.url())?
            .get_multiplexed_async_connection_with_config(&no_timeouts)
            .await
    }

    /// Runs a command whose words hold no spaces, and returns the reply as debug text.
    pub(super) async fn call(&self, command: &str) -> String {
        self.try_call(command).await.unwrap()
    }

    async fn try_call(&self, command: &str) -> redis::RedisResult<String> {
        let reply: redis::Value = redis::Cmd::new()
            .arg(Vec::from_iter(command.split(' ')))
            .query_async(&mut self.try_connect().await?)
            .await?;
        Ok(format!("{reply:?}"))
    }

    /// A call may fail meanwhile, since Sentinel closes a server's connections when it changes its role.
    pub(super) async fn says(&self, command: &str, text: &str) {
        eventually(&format!("{command} says {text}"), async || {
            self.try_call(command).await.is_ok_and(|reply| reply.contains(text))
        })
        .await;
    }

    pub(super) async fn entries(&self, pattern: &str) -> Vec<Seen> {
        Broker::read_streams(&mut self.connect().await, pattern).await
    }
}

#[tokio::test]
async fn streams_store_once_on_every_version() {
    for program in setting("REDIS_SERVERS").split(':') {
        let (db, redis) = (Db::new().await, Redis::run(program, &[], "").await);
        let mut broker = Broker::on(Kind::RedisStreams, &db, redis.port);
        let (proxy, _guard) = broker.behind_proxy().await;
        let mut relay = db.relay(&broker.sink("s"));
        for (round, kill) in [(0, false), (1, true)] {
            db.publish_many(100, 1).await;
            db.drained().await;
            proxy.set(Fault::DropReplies);
            db.publish_many(100, 1).await;
            broker.sees(round * 200 + 200).await;
            if kill {
                drop(relay);
                relay = db.relay(&broker.sink("s"));
            }
            proxy.set(Fault::None);
        }
        db.drained().await;
        assert_eq!(broker.seen().await.len(), 400, "{program}");
        assert_in_order(&broker.seen().await);
    }
}

#[tokio::test]
async fn streams_are_trimmed() {
    let (db, redis) = (Db::new().await, Redis::start("").await);
    redis.call("CONFIG SET stream-node-max-entries 1").await;
    redis.call("XADD by-age 1-1 message old").await;
    db.publish_many(50, 1).await;
    let sink = |name: &str, trim| {
        format!(
            "[sinks.{name}]\ntype = 'redis-streams'\nurl = '{}'\ntopic = '{name}'\n{trim}\n",
            redis.url()
        )
    };
    let _relay = db.relay(&(sink("by-length", "max_len = 10") + &sink("by-age", "max_age = '1h'")));
    db.drained().await;
    assert_eq!(
        (redis.entries("by-length").await.len(), redis.entries("by-age").await.len()),
        (10, 50)
    );
}

#[tokio::test]
async fn doctor_runs_its_script_with_a_key_and_stores_nothing() {
    let (db, redis) = (Db::new().await, Redis::start("").await);
    let config = db.file(Broker::on(Kind::RedisStreams, &db, redis.port).sink("s"));
    let doctor = async |code| db.command(&["doctor", "--config", &config]).ends_with(code).await;
    doctor(0).await;
    assert!(!redis.call("INFO keyspace").await.contains("keys="));
    redis.call("ACL SETUSER default resetkeys ~other.*").await;
    assert!(doctor(1).await.output().contains("NOPERM"));
}

#[tokio::test]
async fn a_full_redis_is_an_outage() {
    let (db, redis) = (Db::new().await, Redis::start("maxmemory 1").await);
    let broker = Broker::on(Kind::RedisStreams, &db, redis.port);
    db.publish_many(10, 1).await;
    let relay = db.relay(&broker.sink("s"));
    relay.logs("OOM").await;
    redis.call("CONFIG SET maxmemory 0").await;
    assert_eq!(broker.sees(10).await.len(), 10);
    assert!(!relay.log().contains("parked"));
}

#[tokio::test]
async fn tls_and_acl_users_work_and_a_wrong_password_parks_nothing() {
    for (program, kind) in setting("REDIS_SERVERS")
        .split(':')
        .flat_map(|program| [(program, Kind::RedisPubSub), (program, Kind::RedisStreams)])
    {
        let (db, tls_port) = (Db::new().await, free_port());
        let [cert, key, ca] = ["server.crt", "server.key", "ca.crt"].map(tls_file);
        let redis = Redis::run(program, &[], &format!("tls-port {tls_port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}")).await;
        let broker = Broker::on(kind, &db, redis.port);
        broker.listen().await;
        let allowed = format!("{}.c:*", broker.prefix);
        let commands = "+publish +multi +exec +eval +evalsha +script|load +xadd +type +hset +hmget";
        redis
            .call(&format!(
                "ACL SETUSER relay on >other &{allowed} ~{allowed} ~pgcourier.* {commands}"
            ))
            .await;
        db.publish("denied", 1).await;
        db.publish_many(100, 20).await;
        let sink = broker
            .sink("s")
            .replace(&redis.url(), &format!("rediss://relay:SECRET@localhost:{tls_port}"));
        let relay = db.relay(&format!(
            "{sink}ca_file = '{ca}'\ncert_file = '{}'\nkey_file = '{}'",
            tls_file("client.crt"),
            tls_file("client.key")
        ));
        db.until("SELECT count(last_error) > 1 FROM courier.cursors").await;
        let log = relay.log();
        assert!(
            log.matches("ERROR").count() == 1
                && log.contains("WRONGPASS")
                && !log.contains("SECRET")
                && !log.contains("parked"),
            "{log}"
        );
        redis.call("ACL SETUSER relay >SECRET").await;
        assert_in_order(&broker.sees(100).await);
        db.until("SELECT array_agg(channel) = '{denied}' FROM courier.dead_letters").await;
        redis.call("ACL SETUSER relay allchannels allkeys").await;
        broker.sees(101).await;
    }
}

/// The old master accepts writes until Sentinel demotes it. Those writes are lost, and the relay
/// must send them again.
#[tokio::test]
async fn a_sentinel_failover_loses_and_repeats_nothing() {
    let (db, master) = (Db::new().await, Redis::start("repl-diskless-sync-delay 0").await);
    let replica =
        Redis::start(&format!("replicaof 127.0.0.1 {}\nrepl-diskless-sync-delay 0", master.port))
            .await;
    replica.says("INFO replication", "master_link_status:up").await;
    let sentinel = Redis::run(
        "redis-server",
        &["--sentinel"],
        &format!("sentinel monitor main 127.0.0.1 {} 1", master.port),
    )
    .await;
    let urls = format!("['redis://127.0.0.1:{}', '{}']", free_port(), sentinel.url());
    let _relay = db.relay(&format!(
        "[sinks.s]\ntype = 'redis-streams'\nurl = {urls}\nsentinel_master = 'main'"
    ));
    db.publish_many(100, 20).await;
    db.drained().await;
    eventually("the replica has it", async || replica.entries("c:*").await.len() == 100).await;
    sentinel.says("SENTINEL REPLICAS main", "\"ok\"").await;
    sentinel.call("SENTINEL FAILOVER main").await;
    replica.says("ROLE", "master").await;
    db.publish_many(100, 20).await;
    eventually("the new master has it all", async || replica.entries("c:*").await.len() >= 200)
        .await;
    db.publish_many(100, 20).await;
    db.drained().await;
    assert_eq!(replica.entries("c:*").await.len(), 300);
    assert_in_order(&replica.entries("c:*").await);
}

#[tokio::test]
async fn a_cluster_takes_streams_and_sharded_pubsub() {
    let db = Db::new().await;
    let nodes = Redis::cluster(&["0 5000", "5001 10000", "10001 16383"], "").await;
    let (pushes, mut pushed) = tokio::sync::mpsc::unbounded_channel();
    let client = redis::cluster::ClusterClientBuilder::new([nodes[0].url()])
        .use_protocol(redis::ProtocolVersion::RESP3)
        .push_sender(pushes);
    let mut subscriber = client.build().unwrap().get_async_connection().await.unwrap();
    for channel in 0..20 {
        subscriber.ssubscribe(format!("c:{channel}")).await.unwrap();
    }
    let sink = |kind: &str| {
        format!(
            "[sinks.{kind}]\ntype = 'redis-{kind}'\nurl = '{}'\ncluster = true\n",
            nodes[0].url()
        )
    };
    assert!(db.relay(&sink("streams")).ends_with(2).await.log().contains("hash tag"));
    let config = sink("pubsub") + &sink("streams") + "topic = '{{courier-{shard}}}:{channel}'";
    db.run(&format!("doctor --config {}", db.file(&config))).await;
    for _ in 0..2 {
        let _relay = db.relay(&config);
        db.publish_many(200, 20).await;
        db.drained().await;
    }
    let mut stored = Vec::new();
    for node in &nodes {
        let entries = node.entries("{courier*").await;
        assert!(!entries.is_empty());
        stored.extend(entries);
    }
    let mut published = Vec::new();
    while published.len() < 400 {
        let push: redis::PushInfo =
            tokio::time::timeout(crate::support::TIMEOUT, pushed.recv()).await.unwrap().unwrap();
        published.extend(
            redis::Msg::from_push_info(push)
                .map(|message| Seen::new("", [].into(), Some(message.get_payload_bytes()))),
        );
    }
    assert_eq!(stored.len(), 400);
    assert_in_order(&stored);
    assert_in_order(&published);
}

#[tokio::test]
async fn a_channel_cannot_reach_what_redis_or_the_relay_own() {
    let (db, redis) = (Db::new().await, Redis::start("").await);
    db.exec("SELECT courier.publish('__sentinel__:hello', '1'), courier.publish('pgcourier.' || replace(id::text, '-', '') || '.streams.0', '1') FROM courier.installation").await;
    let sink =
        |kind: &str| format!("[sinks.{kind}]\ntype = 'redis-{kind}'\nurl = '{}'\n", redis.url());
    let _relay = db.relay(&(sink("pubsub") + &sink("streams")));
    db.drained().await;
    let parked: Vec<String> = db.value("SELECT array_agg(sink || ' ' || left(channel, 9) ORDER BY sink) FROM courier.dead_letters").await;
    assert_eq!(parked, ["pubsub __sentine", "streams pgcourier"]);
}

#[tokio::test]
async fn writes_that_redis_lost_are_repeated_including_redelivered_dead_letters() {
    let (db, redis) = (Db::new().await, Redis::start("enable-debug-command local").await);
    redis.call("SET c:0 taken").await;
    let _relay = db.relay(&format!("[sinks.s]\ntype = 'redis-streams'\nurl = '{}'", redis.url()));
    db.publish_many(2, 1).await;
    db.drained().await;
    redis.call("SAVE").await;
    redis.call("DEL c:0").await;
    db.until("NOT EXISTS (SELECT FROM courier.dead_letters)").await;
    db.publish_many(1, 1).await;
    db.drained().await;
    redis.call("DEBUG RELOAD NOSAVE").await;
    redis.call("DEL c:0").await;
    eventually("they are back", async || redis.entries("c:0").await.len() == 3).await;
    assert_in_order(&redis.entries("c:0").await);
}
