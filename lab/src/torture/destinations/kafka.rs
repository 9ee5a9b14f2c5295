//! Kafka, on one node or on three.
//!
//! ```text
//!   relays ──► link ──► request proxy ──► node ◄── the campaign's consumers
//! ```

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures_util::future::{select_all, try_join_all};
use nix::sys::signal::Signal;
use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, ResourceSpecifier};

use crate::brokers::{self, Broker};
use crate::kafka_proxy::{Api, KafkaProxy};
use crate::process::{Process, free_port, retry, sleep};
use crate::proxy::Proxy;
use crate::torture::links::Link;
use crate::torture::sinks::{KAFKA, NAMESPACES, SINKS};
use crate::torture::stages::Topology;

/// A node that is back gets its partitions back within seconds, which changes their leader again.
const PROPERTIES: &str = "leader.imbalance.check.interval.seconds=5";

pub struct Kafka {
    nodes: Vec<Broker>,
}

/// The relays' way to Kafka. A node advertises only one address, so they all share it.
pub struct Network {
    pub link: Link,
    requests: Vec<KafkaProxy>,
}

impl Kafka {
    pub async fn start(directory: &Path, topology: Topology) -> Result<(Self, Network)> {
        let size = if topology == Topology::KafkaCluster { 3 } else { 1 };
        let advertised = Vec::from_iter((0..size).map(|_| free_port()));
        let started = Broker::kafka_cluster(directory, &advertised, PROPERTIES).await?;
        let (mut nodes, mut proxies, mut requests) = (Vec::new(), Vec::new(), Vec::new());
        for ((node, proxied), advertised) in started.into_iter().zip(advertised) {
            let request_proxy = KafkaProxy::between(free_port(), proxied).await?;
            proxies.push(Proxy::between(advertised, request_proxy.port).await);
            requests.push(request_proxy);
            nodes.push(node);
        }
        let kafka = Self { nodes };
        let port = kafka.port();
        for (namespace, partitions) in NAMESPACES {
            try_join_all(topics(namespace).map(|topic| async move {
                retry("creating a topic", || brokers::create_topic(port, &topic, partitions)).await
            }))
            .await?;
        }
        Ok((kafka, Network { link: Link::new(proxies), requests }))
    }

    /// A port that bypasses the proxies.
    pub fn port(&self) -> u16 {
        self.nodes[0].port
    }

    pub fn process(&self, pick: usize) -> &Process {
        &self.nodes[pick % self.nodes.len()].process
    }

    /// Restarts one node. On SIGTERM, it first hands its partitions to the others.
    pub async fn restart(&mut self, pick: usize, signal: Signal) -> Result<()> {
        let node = pick % self.nodes.len();
        self.nodes[node].restart(signal).await?;
        self.wait_for_replicas().await
    }

    pub async fn wait_for_replicas(&self) -> Result<()> {
        let (port, size) = (self.port(), self.nodes.len());
        let check = move || {
            let admin: AdminClient<_> = brokers::kafka(port).create()?;
            let metadata = admin.inner().fetch_metadata(None, Duration::from_secs(5))?;
            let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            ensure!(partitions.all(|partition| partition.isr().len() == size), "some are behind");
            Ok(())
        };
        retry("Kafka's replicas", || async { tokio::task::spawn_blocking(check).await? }).await
    }

    /// Gives a namespace's topics one setting, or with `None` their defaults.
    pub async fn configure(&self, namespace: &str, setting: Option<(&str, &str)>) -> Result<()> {
        let topics = Vec::from_iter(topics(namespace));
        let changes = Vec::from_iter(topics.iter().map(|topic| {
            let defaults = AlterConfig::new(ResourceSpecifier::Topic(topic));
            setting.into_iter().fold(defaults, |config, (key, value)| config.set(key, value))
        }));
        retry("configuring a topic", || async {
            let admin: AdminClient<_> = brokers::kafka(self.port()).create()?;
            let results = admin.alter_configs(&changes, &AdminOptions::new()).await?;
            results
                .into_iter()
                .try_for_each(|result| result.map(drop).map_err(|(_, code)| anyhow!(code)))
        })
        .await
    }
}

impl Network {
    /// Makes a relay send its next request of this kind twice. The first copy arrives
    /// `milliseconds` late, after the second. Returns whether the broker answered it.
    pub async fn delay(&self, api: Api, milliseconds: u64) -> bool {
        let delay = async {
            let next = self.requests.iter().map(|proxy| Box::pin(proxy.intercept(api)));
            let (request, ..) = select_all(next).await;
            let delayed = request.disconnect().await?;
            sleep(milliseconds).await;
            delayed.deliver().await
        };
        let limit = Duration::from_millis(milliseconds + 2000);
        matches!(tokio::time::timeout(limit, delay).await, Ok(Ok(())))
    }
}

/// Each Kafka sink's topic for a namespace.
fn topics(namespace: &str) -> impl Iterator<Item = String> {
    SINKS.iter().filter(|sink| sink.broker == KAFKA).map(move |sink| sink.topic(namespace))
}
