//! NATS with JetStream, of any version: one server, or a cluster of three.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::{Client, ConnectOptions, ServerAddr};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::process::{Process, free_port, output, retry, setting};

/// The `nats-server` programs to test, oldest first: the system's, 2.10.29 and 2.15.
pub fn programs() -> Result<Vec<String>> {
    Ok(setting("PGCOURIER_TEST_NATS_SERVERS")?.split(':').map(Into::into).collect())
}

const CLUSTER_ATTEMPTS: usize = 6;
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(20);

/// Such as `2.10.29`.
pub async fn version(program: &str) -> Result<String> {
    let mut command = Command::new(program);
    command.arg("--version");
    let said = output(command).await.with_context(|| format!("cannot run {program}"))?;
    Ok(said.trim().trim_start_matches("nats-server: v").into())
}

/// The servers are killed when this is dropped.
pub struct Nats {
    pub nodes: Vec<Node>,
}

pub struct Node {
    /// The port for clients.
    pub port: u16,
    /// The directory in which JetStream keeps its files.
    pub store: PathBuf,
    pub process: Process,
    command: Command,
}

impl Nats {
    /// Starts one server. `settings` are more lines for its configuration file.
    pub async fn single(program: &str, directory: &Path, settings: &str) -> Result<Self> {
        Self::ready(vec![Node::spawn(program, directory, settings)?]).await
    }

    /// Starts three servers, and waits until they can hold a stream with three replicas.
    ///
    /// A new cluster of 2.10.29 sometimes elects a leader and yet never finds three "suitable peers
    /// for placement". Such a cluster is replaced.
    pub async fn cluster(program: &str, directory: &Path) -> Result<Self> {
        for _ in 0..CLUSTER_ATTEMPTS {
            let formed = async {
                let nats = Self::start_three(program, directory).await?;
                let probe = json!({"name": "probe", "subjects": ["probe"], "num_replicas": 3});
                nats.api("STREAM.CREATE.probe", probe).await?;
                // A request whose reply was lost may have deleted it already.
                let _ = nats.try_api("STREAM.DELETE.probe", &Value::Null).await;
                Ok(nats)
            };
            if let Ok(result) = tokio::time::timeout(CLUSTER_TIMEOUT, formed).await {
                return result;
            }
        }
        anyhow::bail!("no cluster of {program} formed; the logs are in {}", directory.display())
    }

    async fn start_three(program: &str, directory: &Path) -> Result<Self> {
        let ports = [(); 3].map(|()| free_port());
        let routes = ports.map(|port| format!("nats://127.0.0.1:{port}")).join(", ");
        let nodes = ports.iter().map(|port| {
            // Without `no_advertise`, a client behind a proxy would learn the servers' own ports.
            let cluster =
                format!("listen: 127.0.0.1:{port}, routes: [{routes}], no_advertise: true");
            Node::spawn(program, directory, &format!("cluster {{ name: lab, {cluster} }}"))
        });
        Self::ready(nodes.collect::<Result<_>>()?).await
    }

    async fn ready(nodes: Vec<Node>) -> Result<Self> {
        let nats = Self { nodes };
        for node in &nats.nodes {
            node.wait_until_ready().await?;
        }
        nats.api("STREAM.NAMES", json!({})).await?;
        Ok(nats)
    }

    pub fn urls(&self) -> Vec<String> {
        self.nodes.iter().map(|node| format!("nats://127.0.0.1:{}", node.port)).collect()
    }

    /// A client of any node that is up. It moves to another when that one stops.
    pub async fn client(&self) -> Result<Client> {
        let addresses: Result<Vec<ServerAddr>, _> =
            self.urls().iter().map(|url| url.parse()).collect();
        let options = ConnectOptions::new().request_timeout(Some(Duration::from_secs(2)));
        Ok(options.subscription_capacity(1 << 22).connect(addresses?).await?)
    }

    /// Calls `$JS.API.{call}` until it succeeds, and returns the reply.
    pub async fn api(&self, call: &str, body: Value) -> Result<Value> {
        retry(call, || self.try_api(call, &body)).await
    }

    async fn try_api(&self, call: &str, body: &Value) -> Result<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = self.client().await?.request(format!("$JS.API.{call}"), body.into()).await?;
        let reply: Value = serde_json::from_slice(&reply.payload)?;
        ensure!(reply["error"].is_null(), "{}", reply["error"]);
        Ok(reply)
    }

    /// The index in `nodes` of the stream's leader. Waits until there is one.
    pub async fn leader(&self, stream: &str) -> Result<usize> {
        if self.nodes.len() == 1 {
            return Ok(0);
        }
        retry("finding the stream's leader", || async {
            let info = self.try_api(&format!("STREAM.INFO.{stream}"), &Value::Null).await?;
            let leads = |node: &Node| info["cluster"]["leader"] == server_name(node.port);
            self.nodes.iter().position(leads).context("the stream has no leader")
        })
        .await
    }

    /// Asks the stream's leader to hand over to another replica. Does not wait for the election.
    pub async fn step_down(&self, stream: &str) -> Result<()> {
        self.api(&format!("STREAM.LEADER.STEPDOWN.{stream}"), Value::Null).await.map(drop)
    }
}

fn server_name(port: u16) -> String {
    format!("nats-{port}")
}

impl Node {
    fn spawn(program: &str, directory: &Path, settings: &str) -> Result<Self> {
        let port = free_port();
        let name = server_name(port);
        let store = directory.join(&name);
        let config = format!(
            "listen: 127.0.0.1:{port}\nserver_name: {name}\njetstream {{ store_dir: {store:?} }}\n{settings}\n"
        );
        std::fs::write(store.with_extension("conf"), config)?;
        let mut command = Command::new(program);
        command.arg("-c").arg(store.with_extension("conf"));
        let process = Process::spawn(&mut command, &store.with_extension("log"))?;
        Ok(Self { port, store, process, command })
    }

    async fn wait_until_ready(&self) -> Result<()> {
        retry(&self.process.log.to_string_lossy(), || async {
            let log = std::fs::read_to_string(&self.process.log)?;
            ensure!(log.contains("Server is ready"), "it has not started: {log}");
            Ok(())
        })
        .await
    }

    /// Sends `signal`, and waits for the server to exit.
    pub async fn stop(&mut self, signal: Signal) -> Result<()> {
        self.process.end(signal).await
    }

    /// Starts a stopped server again, with the same ports and files.
    pub async fn start(&mut self) -> Result<()> {
        std::fs::write(&self.process.log, "")?;
        self.process = Process::spawn(&mut self.command, &self.process.log)?;
        self.wait_until_ready().await
    }

    pub async fn restart(&mut self, signal: Signal) -> Result<()> {
        self.stop(signal).await?;
        self.start().await
    }
}
