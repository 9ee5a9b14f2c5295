//! JetStream, on one server or on three.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::nats::Nats;
use crate::process::{Process, retry};
use crate::torture::stages::{Stage, Topology};

/// The stream that has nearly all messages. It is on every node.
pub const MAIN: &str = "main";
/// The stream of the namespace `refused`. It is on one node.
pub const REFUSED: &str = "refused";

pub struct JetStream(Nats);

impl JetStream {
    pub async fn start(directory: &Path, stage: &Stage) -> Result<Self> {
        let jetstream = Self(match stage.topology {
            Topology::NatsCluster => Nats::cluster(&stage.nats.program, directory).await?,
            _ => Nats::single(&stage.nats.program, directory, "").await?,
        });
        for stream in [MAIN, REFUSED] {
            jetstream.0.api(&format!("STREAM.CREATE.{stream}"), jetstream.config(stream)).await?;
        }
        Ok(jetstream)
    }

    fn config(&self, stream: &str) -> Value {
        let (subjects, replicas) = match stream {
            MAIN => (json!(["jetstream.app", "jetstream.public.*"]), self.0.nodes.len()),
            _ => (json!(["jetstream.refused"]), 1),
        };
        json!({
            "name": stream,
            "subjects": subjects,
            "num_replicas": replicas,
            "storage": "file",
            "discard": "new",
            "duplicate_window": 600_000_000_000_u64,
        })
    }

    pub fn ports(&self) -> Vec<u16> {
        self.0.nodes.iter().map(|node| node.port).collect()
    }

    pub fn is_cluster(&self) -> bool {
        self.0.nodes.len() > 1
    }

    pub fn process(&self, pick: usize) -> &Process {
        &self.0.nodes[pick % self.0.nodes.len()].process
    }

    pub async fn count(&self, stream: &str) -> Result<u64> {
        self.info(stream).await?["state"]["messages"].as_u64().context("the stream has no state")
    }

    /// Replaces a stream's limits with `limits`, an object of its settings.
    ///
    /// Each replica applies a new limit in its own time. So nothing may be writing to a replicated
    /// stream meanwhile, or one replica could store a message that another refuses.
    pub async fn limit(&self, stream: &str, limits: Value) -> Result<()> {
        let mut config = self.config(stream);
        for (key, value) in limits.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        self.0.api(&format!("STREAM.UPDATE.{stream}"), config).await.map(drop)
    }

    pub async fn change_leader(&self) -> Result<()> {
        self.0.step_down(MAIN).await?;
        self.wait_for_replicas().await
    }

    /// Stops the leader cleanly, since NATS does not promise to keep what it acknowledged through
    /// a kill, and starts it again.
    pub async fn restart(&mut self) -> Result<()> {
        let leader = self.0.leader(MAIN).await?;
        self.0.nodes[leader].restart(Signal::SIGINT).await?;
        self.wait_for_replicas().await
    }

    pub async fn wait_for_replicas(&self) -> Result<()> {
        retry("JetStream's replicas", || async {
            let cluster = &self.info(MAIN).await?["cluster"];
            let replicas = cluster["replicas"].as_array().into_iter().flatten();
            let current = replicas.filter(|replica| replica["current"] == true).count();
            ensure!(current + 1 == self.0.nodes.len(), "some are behind: {cluster}");
            Ok(())
        })
        .await
    }

    async fn info(&self, stream: &str) -> Result<Value> {
        self.0.api(&format!("STREAM.INFO.{stream}"), Value::Null).await
    }
}
