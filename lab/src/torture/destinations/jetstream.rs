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

pub struct JetStream {
    nats: Nats,
    /// Whether a full stream takes the retry of a message that it refused for a duplicate.
    remembers_refused_ids: bool,
    /// Whether a replica that restarts can store its own entries twice. See "Duplicates" in docs/nats.md.
    repeats_after_restart: bool,
    has_fast_ingest: bool,
}

impl JetStream {
    pub async fn start(directory: &Path, stage: &Stage) -> Result<Self> {
        let nats = match stage.topology {
            Topology::NatsCluster => Nats::cluster(&stage.nats.program, directory).await?,
            _ => Nats::single(&stage.nats.program, directory, "").await?,
        };
        let is_affected = ["2.10.", "2.11."].iter().any(|it| stage.nats.version.starts_with(it));
        let jetstream = Self {
            remembers_refused_ids: is_affected && nats.nodes.len() > 1,
            repeats_after_restart: stage.nats.version.starts_with("2.10.") && nats.nodes.len() > 1,
            has_fast_ingest: nats.client().await?.is_server_compatible(2, 14, 0),
            nats,
        };
        for stream in [MAIN, REFUSED] {
            jetstream
                .nats
                .api(&format!("STREAM.CREATE.{stream}"), jetstream.config(stream))
                .await?;
        }
        Ok(jetstream)
    }

    fn config(&self, stream: &str) -> Value {
        let (subjects, replicas) = match stream {
            MAIN => (json!(["jetstream.app", "jetstream.public.*"]), self.nats.nodes.len()),
            _ => (json!(["jetstream.refused"]), 1),
        };
        let mut config = json!({
            "name": stream,
            "subjects": subjects,
            "num_replicas": replicas,
            "storage": "file",
            "discard": "new",
            "duplicate_window": 600_000_000_000_u64,
        });
        if self.has_fast_ingest {
            config["allow_batched"] = true.into();
        }
        config
    }

    pub fn ports(&self) -> Vec<u16> {
        self.nats.nodes.iter().map(|node| node.port).collect()
    }

    pub fn is_cluster(&self) -> bool {
        self.nats.nodes.len() > 1
    }

    pub fn process(&self, pick: usize) -> &Process {
        &self.nats.nodes[pick % self.nats.nodes.len()].process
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
        self.nats.api(&format!("STREAM.UPDATE.{stream}"), config).await.map(drop)
    }

    /// Does what docs/nats.md advises when a full stream has room again. Otherwise its channels would
    /// wait out the duplicate window.
    pub async fn forget_refused_ids(&self) -> Result<()> {
        if self.remembers_refused_ids { self.change_leader().await } else { Ok(()) }
    }

    pub async fn change_leader(&self) -> Result<()> {
        self.nats.step_down(MAIN).await?;
        self.wait_for_replicas().await
    }

    /// Stops the leader cleanly, since NATS does not promise to keep what it acknowledged through
    /// a kill, and starts it again. Returns false if that would only show the server's own bug.
    pub async fn restart(&mut self) -> Result<bool> {
        if self.repeats_after_restart {
            return Ok(false);
        }
        let leader = self.nats.leader(MAIN).await?;
        self.nats.nodes[leader].restart(Signal::SIGINT).await?;
        self.wait_for_replicas().await.map(|()| true)
    }

    pub async fn wait_for_replicas(&self) -> Result<()> {
        retry("JetStream's replicas", || async {
            let cluster = &self.info(MAIN).await?["cluster"];
            let replicas = cluster["replicas"].as_array().into_iter().flatten();
            let current = replicas.filter(|replica| replica["current"] == true).count();
            ensure!(current + 1 == self.nats.nodes.len(), "some are behind: {cluster}");
            Ok(())
        })
        .await
    }

    async fn info(&self, stream: &str) -> Result<Value> {
        self.nats.api(&format!("STREAM.INFO.{stream}"), Value::Null).await
    }
}
