//! Noticing that a batch's records are getting nowhere.
//!
//! librdkafka retries a record for a deleted topic, or for a partition that lacks a leader or
//! replicas, without a word until it times out. The whole shard would wait for that. So when delivery
//! reports stop coming, the batch's topics are looked up again. If they are in order, the link may
//! only be slow, and the batch has for as long as reports keep coming.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;

use super::cluster::Cluster;
use super::reports::DeliveryReport;
use super::topics::{Address, Topic};

/// After this long without a report, the topics are in doubt.
const DOUBT_AFTER: Duration = Duration::from_millis(250);
/// After this long without a report, the records have timed out.
const TIMEOUT: Duration = Duration::from_secs(20);
/// In bytes a second. librdkafka does not say how much of a record it has sent, so the timeout grows
/// by the time that the largest would take at this rate.
const SLOWEST_LINK: f64 = 32_768.0;

/// Where a batch's records have gone.
#[derive(Default)]
pub(super) struct Sent {
    partitions: Vec<(Arc<Topic>, usize)>,
    largest: usize,
}

impl Sent {
    /// Notes a record of `size` bytes. Those of one partition mostly come together.
    pub(super) fn add(&mut self, to: &Address, size: usize) {
        self.largest = self.largest.max(size);
        let is_same = |(topic, partition): &(Arc<Topic>, usize)| {
            Arc::ptr_eq(topic, &to.topic) && *partition == to.partition
        };
        if !self.partitions.last().is_some_and(is_same) {
            self.partitions.push((to.topic.clone(), to.partition));
        }
    }
}

/// Why to stop waiting for a batch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stall {
    /// One of its partitions can take nothing.
    Outage,
    Timeout,
}

impl Stall {
    /// Puts the cause into the reports of the records that were purged for it.
    pub(super) fn explain(self, reports: &mut [DeliveryReport]) {
        for (_, result) in reports.iter_mut().filter(|_| self == Self::Timeout) {
            if matches!(result, Err(Code::PurgeQueue | Code::PurgeInflight)) {
                *result = Err(Code::MessageTimedOut);
            }
        }
    }
}

/// Follows the progress of one batch.
pub(super) struct Watch<'a> {
    cluster: &'a Cluster,
    sent: Sent,
    /// How many records have no report yet, and since when.
    waiting: usize,
    since: Instant,
}

impl<'a> Watch<'a> {
    pub(super) fn new(cluster: &'a Cluster, sent: Sent, waiting: usize) -> Self {
        Self { cluster, sent, waiting, since: Instant::now() }
    }

    /// Call often, with how many records have no report yet.
    pub(super) fn check(&mut self, waiting: usize) -> Option<Stall> {
        if waiting < self.waiting {
            (self.waiting, self.since) = (waiting, Instant::now());
        }
        let silence = self.since.elapsed();
        if silence < DOUBT_AFTER {
            return None;
        }
        let (lookups, mut partitions) = (&self.cluster.lookups, self.sent.partitions.iter());
        if partitions.any(|(topic, partition)| lookups.doubt(&topic.name, *partition).is_some()) {
            return Some(Stall::Outage);
        }
        let timeout = TIMEOUT + Duration::from_secs_f64(self.sent.largest as f64 / SLOWEST_LINK);
        (silence >= self.cluster.report_timeout().unwrap_or(timeout)).then_some(Stall::Timeout)
    }
}
