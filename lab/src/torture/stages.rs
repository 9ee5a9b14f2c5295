//! The stages of a run. Each has servers of its own, so that few of them run at once.

use std::fmt;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::kinds::name;
use crate::nats;

/// Which broker, if any, is a cluster of three nodes.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Topology {
    Single,
    NatsCluster,
    KafkaCluster,
}

pub struct Stage {
    pub topology: Topology,
    pub nats: NatsServer,
}

#[derive(Clone)]
pub struct NatsServer {
    pub program: String,
    pub version: String,
}

/// The stages that a run may have.
#[derive(clap::Args)]
#[group(skip)]
pub struct Selection {
    /// Run only the stages with these topologies
    #[arg(long, value_name = "TOPOLOGIES", value_delimiter = ',')]
    topology: Vec<Topology>,
    /// Use this version of NATS in every stage, such as 2.10; it must be in PGCOURIER_TEST_NATS_SERVERS
    #[arg(long, value_name = "VERSION")]
    nats: Option<String>,
}

impl Selection {
    /// The oldest NATS runs as a single server, and each later one as a cluster. The newest also
    /// runs as a single server, beside the Kafka cluster.
    pub async fn stages(&self) -> Result<Vec<Stage>> {
        let mut servers = Vec::new();
        for program in nats::programs()? {
            servers.push(NatsServer { version: nats::version(&program).await?, program });
        }
        let wanted = self.nats.as_deref().unwrap_or_default();
        servers.retain(|server| server.version.starts_with(wanted));
        let (oldest, newest) = servers
            .first()
            .zip(servers.last())
            .with_context(|| format!("PGCOURIER_TEST_NATS_SERVERS has no version {wanted}"))?;
        let clustered = servers.iter().skip(usize::from(servers.len() > 1));
        let stages = [(Topology::Single, oldest)]
            .into_iter()
            .chain(clustered.map(|server| (Topology::NatsCluster, server)))
            .chain([(Topology::KafkaCluster, newest)])
            .filter(|(topology, _)| self.topology.is_empty() || self.topology.contains(topology));
        Ok(stages.map(|(topology, nats)| Stage { topology, nats: nats.clone() }).collect())
    }
}

impl Stage {
    /// A cluster does each write three times, on the same processors.
    pub fn rate(&self, full: u64) -> u64 {
        if self.topology == Topology::Single { full } else { full.div_ceil(2) }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with NATS {}", name(&self.topology), self.nats.version)
    }
}
