//! Starting Redis, NATS and Kafka, and connecting to them. Each refuses a message of 1 MiB or more.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, anyhow, ensure};
use futures_util::future::try_join_all;
use nix::sys::signal::Signal;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use redis::aio::MultiplexedConnection;

use crate::process::{Process, free_port, output, retry, setting};

pub struct Broker {
    pub port: u16,
    /// The port of NATS's monitoring endpoint. 0 for the other brokers.
    pub monitor: u16,
    pub process: Process,
    command: Command,
    /// The text that it logs when it is ready for clients.
    ready_line: &'static str,
}

impl Broker {
    /// With `durable`, acknowledged writes survive a kill of the server.
    pub async fn redis(directory: &Path, durable: bool) -> Result<Self> {
        let (port, mut command) = (free_port(), Command::new("redis-server"));
        command.args([
            "--bind",
            "127.0.0.1",
            "--port",
            &port.to_string(),
            "--save",
            "",
            "--proto-max-bulk-len",
            "1mb",
        ]);
        command.args([
            "--appendonly",
            if durable { "yes" } else { "no" },
            "--appendfsync",
            "no",
            "--auto-aof-rewrite-percentage",
            "0",
        ]);
        command.args(["--repl-diskless-sync-delay", "0"]);
        command.args(["--client-output-buffer-limit", "pubsub 0 0 0", "--dir"]).arg(directory);
        Self::start(command, directory, port, "Ready to accept").await
    }

    pub async fn nats(directory: &Path) -> Result<Self> {
        let (port, mut command) = (free_port(), Command::new("nats-server"));
        command
            .args(["-a", "127.0.0.1", "-p", &port.to_string(), "-js", "-sd"])
            .arg(directory.join(format!("nats-{port}")));
        let monitor = free_port();
        command.args(["-m", &monitor.to_string()]);
        Ok(Self { monitor, ..Self::start(command, directory, port, "Server is ready").await? })
    }

    /// Also returns the port of a second listener, for a proxy to forward to. That listener
    /// advertises the port `proxy`, so its clients keep going through the proxy.
    pub async fn kafka(directory: &Path, proxy: u16, java_options: &[&str]) -> Result<(Self, u16)> {
        let java_options = [&["-Xmx1g"], java_options].concat();
        Ok(Self::kafka_nodes(directory, &[proxy], "", &java_options).await?.remove(0))
    }

    /// Like [`kafka`](Self::kafka), but starts faster and uses less memory. `properties` has one
    /// setting on each line, such as `auto.create.topics.enable=true`, and overrides the defaults.
    pub async fn small_kafka(
        directory: &Path,
        proxy: u16,
        properties: &str,
    ) -> Result<(Self, u16)> {
        Ok(Self::kafka_cluster(directory, &[proxy], properties).await?.remove(0))
    }

    /// A cluster with one [`small_kafka`](Self::small_kafka) node for each of `proxies`. Node ids
    /// start at 1. By default a topic is on every node, and a write needs a majority of them.
    pub async fn kafka_cluster(
        directory: &Path,
        proxies: &[u16],
        properties: &str,
    ) -> Result<Vec<(Self, u16)>> {
        let java_options = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"];
        let properties = format!("log.cleaner.dedupe.buffer.size=8388608\n{properties}");
        Self::kafka_nodes(directory, proxies, &properties, &java_options).await
    }

    async fn kafka_nodes(
        directory: &Path,
        proxies: &[u16],
        extra_properties: &str,
        java_options: &[&str],
    ) -> Result<Vec<(Self, u16)>> {
        let jars = &format!("{}/*", setting("PGCOURIER_TEST_KAFKA_JARS")?);
        let (replicas, majority) = (proxies.len(), proxies.len() / 2 + 1);
        let controllers = Vec::from_iter(proxies.iter().map(|_| free_port()));
        let voters = (1..).zip(&controllers).map(|(id, port)| format!("{id}@127.0.0.1:{port}"));
        let voters = &Vec::from_iter(voters).join(",");
        let nodes = (1..).zip(proxies.iter().zip(&controllers));
        try_join_all(nodes.map(|(id, (proxy, controller))| async move {
            let (port, proxied) = (free_port(), free_port());
            let data = directory.join(format!("kafka-{port}"));
            let properties = format!(
                "process.roles=broker,controller
                 node.id={id}
                 controller.quorum.voters={voters}
                 controller.listener.names=CONTROLLER
                 inter.broker.listener.name=DIRECT
                 listeners=DIRECT://127.0.0.1:{port},PROXIED://127.0.0.1:{proxied},CONTROLLER://127.0.0.1:{controller}
                 advertised.listeners=DIRECT://127.0.0.1:{port},PROXIED://127.0.0.1:{proxy}
                 listener.security.protocol.map=DIRECT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT
                 log.dirs={}
                 auto.create.topics.enable=false
                 default.replication.factor={replicas}
                 min.insync.replicas={majority}
                 offsets.topic.replication.factor={replicas}
                 offsets.topic.num.partitions=2
                 transaction.state.log.replication.factor={replicas}
                 transaction.state.log.min.isr={majority}
                 transaction.state.log.num.partitions=2
                 {extra_properties}",
                data.display()
            );
            let file = data.with_extension("properties");
            std::fs::write(&file, properties)?;
            let java = |arguments: &str| {
                let mut java = Command::new("java");
                java.args(java_options).args(["-cp", jars]).args(arguments.split(' ')).arg(&file);
                java
            };
            output(java("kafka.tools.StorageTool format -t pgcourier-lab-cluster -c")).await?;
            let node = Self::start(java("kafka.Kafka"), directory, port, "Kafka Server started");
            anyhow::Ok((node.await?, proxied))
        }))
        .await
    }

    async fn start(
        mut command: Command,
        directory: &Path,
        port: u16,
        ready_line: &'static str,
    ) -> Result<Self> {
        let process = Process::spawn(&mut command, &directory.join(format!("broker-{port}.log")))?;
        let broker = Self { port, monitor: 0, process, command, ready_line };
        broker.wait_until_ready().await?;
        Ok(broker)
    }

    async fn wait_until_ready(&self) -> Result<()> {
        let is_ready = || async {
            ensure!(
                std::fs::read_to_string(&self.process.log)?.contains(self.ready_line),
                "it has not started"
            );
            Ok(())
        };
        retry(&self.process.log.to_string_lossy(), is_ready).await
    }

    pub async fn restart(&mut self, signal: Signal) -> Result<()> {
        self.process.end(signal).await?;
        std::fs::write(&self.process.log, "")?;
        self.process = Process::spawn(&mut self.command, &self.process.log)?;
        self.wait_until_ready().await
    }
}

pub fn redis_client(port: u16) -> Result<redis::Client> {
    Ok(redis::Client::open(format!("redis://127.0.0.1:{port}"))?)
}

pub async fn redis(port: u16) -> Result<MultiplexedConnection> {
    let no_timeouts =
        redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    Ok(redis_client(port)?.get_multiplexed_async_connection_with_config(&no_timeouts).await?)
}

pub async fn nats(port: u16) -> Result<async_nats::Client> {
    Ok(async_nats::ConnectOptions::new()
        .subscription_capacity(1 << 22)
        .connect(format!("127.0.0.1:{port}"))
        .await?)
}

pub fn kafka(port: u16) -> ClientConfig {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", format!("127.0.0.1:{port}"))
        .set("reconnect.backoff.max.ms", "500");
    config
}

/// Creates a topic with the cluster's default number of replicas.
pub async fn create_topic(port: u16, name: &str, partitions: i32) -> Result<()> {
    let admin: AdminClient<_> = kafka(port).create()?;
    let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(-1));
    let created = admin.create_topics([&topic], &AdminOptions::new()).await?.remove(0);
    created.map(drop).map_err(|(name, code)| anyhow!("cannot create {name}: {code}"))
}

/// A `read_committed` consumer of a topic's first `partitions` partitions, from their beginning.
pub fn consumer(
    port: u16,
    topic: &str,
    partitions: i32,
) -> Result<rdkafka::consumer::StreamConsumer> {
    use rdkafka::consumer::{Consumer, StreamConsumer};

    let mut config = kafka(port);
    config
        .set("group.id", topic)
        .set("enable.auto.commit", "false")
        .set("isolation.level", "read_committed");
    let consumer: StreamConsumer =
        config.set("auto.offset.reset", "error").set("fetch.wait.max.ms", "100").create()?;
    let mut assigned = rdkafka::TopicPartitionList::new();
    (0..partitions).try_for_each(|partition| {
        assigned.add_partition_offset(topic, partition, rdkafka::Offset::Offset(0))
    })?;
    consumer.assign(&assigned)?;
    Ok(consumer)
}
