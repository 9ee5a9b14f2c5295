//! Rejecting a record that is too large for its topic without sending it.
//!
//! A broker refuses a whole record batch, and does not say for which record. Each refusal also ends
//! the producer or its transaction, so finding 400 such records by trial would hold up other topics
//! for many seconds. So once a topic has refused a batch for its size, its `max.message.bytes` is read.
//! It is read again before any rejection, because the operator may have just raised it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::admin::ResourceSpecifier;

use super::admin::{Admin, setting};
use super::cluster::Cluster;

/// What a batch of one record takes at least, besides the record's key, value and headers.
const BATCH_OVERHEAD: usize = 68;
const TIMEOUT: Duration = Duration::from_secs(1);
/// A topic is forgotten this long after it last refused a batch, or had a record over its limit.
const REMEMBERED: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct SizeLimits {
    topics: Mutex<HashMap<String, (Instant, Limit)>>,
    admin: Mutex<Option<Arc<Admin>>>,
}

#[derive(Clone, Copy)]
enum Limit {
    Unread,
    /// The user may not read it, or the broker did not answer.
    Unreadable,
    /// The size of the largest record that may fit.
    Bytes(usize),
}

impl SizeLimits {
    /// Notes that `topic` has refused a batch for its size.
    pub(super) fn refused(&self, topic: &str) {
        let mut topics = self.topics.lock();
        if !matches!(topics.get(topic), Some((_, Limit::Unreadable))) {
            topics.insert(topic.into(), (Instant::now(), Limit::Unread));
        }
    }

    /// The topics whose records are worth measuring.
    pub(super) fn suspects(&self) -> Vec<String> {
        let mut topics = self.topics.lock();
        topics.retain(|_, (since, _)| since.elapsed() < REMEMBERED);
        let readable = topics.iter().filter(|(_, (_, limit))| !matches!(limit, Limit::Unreadable));
        readable.map(|(name, _)| name.clone()).collect()
    }

    /// The size of the largest record that `topic` may accept, unless one of size `largest` is known to
    /// fit, or the limit cannot be read.
    pub(super) async fn check(
        &self,
        cluster: &Cluster,
        topic: &str,
        largest: usize,
    ) -> Option<usize> {
        if matches!(self.topics.lock().get(topic), Some((_, Limit::Bytes(fits))) if largest <= *fits)
        {
            return None;
        }
        let batch_limit = self.read(cluster, topic).await;
        batch_limit.inspect(|bytes| cluster.limit_batches(*bytes));
        let limit = batch_limit.map(|bytes| bytes.saturating_sub(BATCH_OVERHEAD));
        let known = limit.map_or(Limit::Unreadable, Limit::Bytes);
        self.topics.lock().insert(topic.into(), (Instant::now(), known));
        // The limit is on the compressed size, which only the broker gets to see.
        limit.filter(|_| !cluster.compresses())
    }

    async fn read(&self, cluster: &Cluster, topic: &str) -> Option<usize> {
        let admin = match &mut *self.admin.lock() {
            Some(admin) => admin.clone(),
            none => none.insert(Admin::new(&cluster.config()).ok()?).clone(),
        };
        setting(
            &admin.settings(ResourceSpecifier::Topic(topic), TIMEOUT).await?,
            "max.message.bytes",
        )
    }
}
