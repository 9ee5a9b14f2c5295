//! A topic's partitions as a broker describes them, and which of them can take a record.

use std::sync::Arc;

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::metadata::MetadataTopic;

use crate::Rejection;

/// What a broker says about one topic. There is at least one partition.
pub(super) type Answer = Result<Arc<[Partition]>, Code>;

#[derive(Clone, Copy)]
pub(super) struct Partition {
    pub(super) has_leader: bool,
    pub(super) in_sync: usize,
    pub(super) replicas: usize,
}

#[derive(Clone)]
pub(super) struct Layout {
    pub(super) partitions: Arc<[Partition]>,
    /// The topic's `min.insync.replicas`, if it is known.
    pub(super) min_in_sync: Option<usize>,
}

/// Reads one topic of a metadata response.
pub(super) fn answer(topic: Option<&MetadataTopic>) -> Answer {
    let topic = topic.ok_or(Code::LeaderNotAvailable)?;
    if let Some(error) = topic.error() {
        return Err(error.into());
    }
    let mut partitions = Vec::from_iter(topic.partitions());
    partitions.sort_by_key(|partition| partition.id());
    let partitions = partitions.into_iter().map(|partition| Partition {
        has_leader: partition.leader() >= 0,
        in_sync: partition.isr().len(),
        replicas: partition.replicas().len(),
    });
    Some(Arc::from_iter(partitions))
        .filter(|partitions: &Arc<[Partition]>| !partitions.is_empty())
        .ok_or(Code::LeaderNotAvailable)
}

impl Partition {
    pub(super) fn lacks_replicas(&self) -> bool {
        self.in_sync < self.replicas
    }
}

impl Layout {
    /// Why partition `number` of topic `name` can take nothing for now, if that is so.
    pub(super) fn outage(&self, name: &str, number: usize) -> Option<Rejection> {
        let needed = self.min_in_sync.unwrap_or(0);
        let problem = match self.partitions.get(number) {
            None => "no longer exists".into(),
            Some(partition) if !partition.has_leader => "has no leader".into(),
            Some(partition) if partition.lacks_replicas() && partition.in_sync < needed => {
                let Partition { in_sync, replicas, .. } = partition;
                format!("has too few replicas in sync ({in_sync} of {replicas})")
            }
            Some(_) => return None,
        };
        Some(Rejection::unavailable(format!("partition {number} of topic {name:?} {problem}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_needs_a_leader_and_as_many_replicas_as_its_topic_asks_for() {
        let cases = [(false, 3, 3), (true, 1, 3), (true, 2, 3), (true, 1, 1)];
        let partitions = Arc::<[_]>::from(cases.map(|(has_leader, in_sync, replicas)| Partition {
            has_leader,
            in_sync,
            replicas,
        }));
        let are_out = |min_in_sync| {
            let layout = Layout { partitions: partitions.clone(), min_in_sync };
            [0, 1, 2, 3, 4].map(|number| layout.outage("t", number).is_some())
        };
        assert_eq!(are_out(Some(2)), [true, true, false, false, true]);
        assert_eq!(are_out(None), [true, false, false, false, true]);
    }
}
