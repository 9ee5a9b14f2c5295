//! Which node of a Redis Cluster is the master of each slot.
//!
//! The `redis` crate's cluster client is not used, because it makes every request wait while it
//! reconnects to a node that hangs, and has one timeout for requests of all sizes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use parking_lot::Mutex;
use redis::cluster_routing::Slot;
use redis::{Value, from_redis_value_ref};

use super::endpoint::Endpoint;
use super::master::{Context, Master};
use super::refusal;
use crate::Failure;

/// How long one node gets to send its slot map before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);
/// How many masters, and how many replicas, are asked at most.
const MAX_ASKED: usize = 8;

pub(super) struct Cluster {
    seeds: Vec<Endpoint>,
    known: Mutex<Known>,
}

/// The nodes in the latest slot map.
#[derive(Default)]
struct Known {
    masters: Vec<Arc<Master>>,
    replicas: Vec<Endpoint>,
    refreshes: usize,
}

pub(super) struct SlotMap {
    /// The node that it came from.
    pub(super) source: Arc<Master>,
    pub(super) masters: Vec<Arc<Master>>,
    /// Indexes into `masters`. A slot that no node has is absent.
    pub(super) owners: HashMap<Slot, usize>,
}

impl Cluster {
    pub(super) fn new(seeds: Vec<Endpoint>) -> Self {
        Self { seeds, known: Mutex::default() }
    }

    /// Reads the slot map anew. Masters that are not in doubt keep their connections.
    pub(super) async fn slot_map(&self, context: &Arc<Context>) -> Result<SlotMap, Failure> {
        let attempts = (0..).zip(self.sources(context)).map(|(turn, source)| {
            Box::pin(async move {
                tokio::time::sleep(HEAD_START * turn).await;
                ranges(&source).await.map(|ranges| (source, ranges))
            })
        });
        let (source, ranges) = select_ok(Vec::from_iter(attempts)).await?.0;
        let mut known = self.known.lock();
        let mut map = SlotMap { source, masters: Vec::new(), owners: HashMap::new() };
        known.replicas.clear();
        for Range { first, last, master, replicas } in ranges {
            let index = map.masters.iter().position(|other| other.endpoint == master);
            let index = index.unwrap_or_else(|| {
                known.replicas.extend(replicas);
                let mut earlier = known.masters.iter().chain(std::slice::from_ref(&map.source));
                let kept = earlier.find(|it| it.endpoint == master && !it.is_doubted()).cloned();
                map.masters.push(kept.unwrap_or_else(|| Master::new(master, context)));
                map.masters.len() - 1
            });
            map.owners.extend((first..=last).filter_map(Slot::new).map(|slot| (slot, index)));
        }
        known.masters.clone_from(&map.masters);
        Ok(map)
    }

    /// The nodes to ask, with the working masters first. Those take turns at the front, so that one
    /// with an outdated map cannot mislead us for long.
    fn sources(&self, context: &Arc<Context>) -> Vec<Arc<Master>> {
        let mut known = self.known.lock();
        known.refreshes += 1;
        let (doubted, mut sources): (Vec<_>, Vec<_>) =
            known.masters.iter().cloned().partition(|master| master.is_doubted());
        let front = known.refreshes % sources.len().max(1);
        sources.rotate_left(front);
        sources.truncate(MAX_ASKED);
        let replicas = known.replicas.iter().take(MAX_ASKED);
        let doubted = doubted.iter().take(MAX_ASKED).map(|master| &master.endpoint);
        for endpoint in replicas.chain(&self.seeds).chain(doubted) {
            if !sources.iter().any(|source| source.endpoint == *endpoint) {
                sources.push(Master::new(endpoint.clone(), context));
            }
        }
        sources
    }
}

/// One entry of `CLUSTER SLOTS`.
struct Range {
    first: u16,
    last: u16,
    master: Endpoint,
    replicas: Vec<Endpoint>,
}

async fn ranges(source: &Master) -> Result<Vec<Range>, Failure> {
    let reply = source.ask(redis::cmd("CLUSTER").arg("SLOTS").clone()).await?;
    if let Value::ServerError(error) = &reply {
        return Err(source.failed(refusal::text(error)));
    }
    let node = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        // These stand for the host that we asked.
        let host = host.filter(|host| !["", "0.0.0.0", "::"].contains(&host.as_str()));
        let port = from_redis_value_ref(port).ok()?;
        (host.as_deref() != Some("?")).then(|| source.endpoint.peer(host.as_deref(), port))
    };
    let range = |range: &Value| {
        let [first, last, master, replicas @ ..] = range.as_sequence()? else { return None };
        Some(Range {
            first: from_redis_value_ref(first).ok()?,
            last: from_redis_value_ref(last).ok()?,
            master: node(master)?,
            replicas: replicas.iter().filter_map(node).collect(),
        })
    };
    let ranges = Vec::from_iter(reply.as_sequence().unwrap_or_default().iter().filter_map(range));
    if ranges.is_empty() {
        return Err(source.failed("no node of the cluster has any slots"));
    }
    Ok(ranges)
}
