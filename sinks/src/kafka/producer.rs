//! One librdkafka producer: queueing records and waiting for their delivery reports.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer as _, PurgeConfig, ThreadedProducer};

use super::cluster::{Cluster, Linger, describe};
use super::reports::{Context, DeliveryReport, PendingReports, ReportCollector, code_of};
use super::topics::{Address, Topics, topic_rejection};
use crate::{Failure, Format, Message, Rejection, headers};

pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);
const PURGE_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Producer {
    pub(super) cluster: Arc<Cluster>,
    /// The `batch.size` that this producer was made with.
    pub(super) batch_size: usize,
    report_timeout: Duration,
    is_transactional: bool,
    /// Present until dropped.
    inner: Option<Arc<ThreadedProducer<Context>>>,
    topics: Mutex<Topics>,
}

impl Producer {
    /// An idempotent producer with `extra` properties.
    pub(super) fn new(
        cluster: &Arc<Cluster>,
        linger: Linger,
        extra: &[(&str, &str)],
    ) -> Result<Self, Failure> {
        let batch_size = cluster.batch_size();
        let mut config = cluster.producer_config(batch_size, linger);
        config.extend(extra.iter().map(|(name, value)| ((*name).into(), (*value).into())));
        let inner = config.create_with_context(Context::default());
        let inner = inner.map_err(|error| cluster.failure(describe(&error)))?;
        Ok(Self {
            cluster: cluster.clone(),
            batch_size,
            report_timeout: cluster.report_timeout(),
            is_transactional: config.get("transactional.id").is_some(),
            inner: Some(Arc::new(inner)),
            topics: Mutex::default(),
        })
    }

    fn inner(&self) -> &Arc<ThreadedProducer<Context>> {
        self.inner.as_ref().expect("taken only in drop")
    }

    pub(super) fn topics(&self) -> MutexGuard<'_, Topics> {
        self.topics.lock()
    }

    /// Runs one of librdkafka's blocking calls.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&ThreadedProducer<Context>) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let inner = self.inner().clone();
        // `send_offsets_to_transaction` ignores its timeout while no broker is connected.
        let result = tokio::time::timeout(
            TIMEOUT * 6 / 5,
            tokio::task::spawn_blocking(move || call(&inner)),
        )
        .await;
        let result = result.map_err(|_| self.failure("the broker did not answer"))?;
        result.map_err(Failure::unavailable)?.map_err(|error| self.failure(error))
    }

    /// Tries to abort the in_transaction transaction, without waiting. Otherwise it ends at its timeout.
    pub(super) fn abandon_transaction(&self) {
        let inner = self.inner().clone();
        std::thread::spawn(move || inner.abort_transaction(TIMEOUT));
    }

    pub(super) fn failure(&self, error: impl std::fmt::Display) -> Failure {
        match self.inner().context().last_error.lock().take() {
            Some(cause) => self.cluster.failure(format_args!("{error}: {cause}")),
            None => self.cluster.failure(error),
        }
    }

    /// Waits for a collector, but not for ever: a shard must not hang on a report that never comes.
    pub(super) async fn collect(
        &self,
        mut reports: PendingReports,
    ) -> Result<Vec<DeliveryReport>, Failure> {
        let since = Instant::now();
        while since.elapsed() < self.report_timeout {
            if let Ok(all) = tokio::time::timeout(PURGE_INTERVAL, &mut reports.all).await {
                return Ok(all.unwrap_or_default());
            }
            // A producer that can no longer send purges its queue, but only once. Records that were
            // in flight and are refused afterwards go back into the queue. They would stay there
            // until they time out, and keep the transaction open, so purge them too.
            if (self.is_transactional && reports.is_failing())
                || self.inner().client().fatal_error().is_some()
            {
                self.inner().purge(PurgeConfig::default().queue().non_blocking());
            }
        }
        Err(self.failure("the client did not report on every record"))
    }

    /// Connects and logs in.
    pub(super) async fn check(&self) -> Result<(), Failure> {
        let found =
            self.call(|inner| Ok(inner.client().fetch_cluster_id(METADATA_TIMEOUT))).await?;
        found.map(drop).ok_or_else(|| self.failure("no broker answers"))
    }

    /// How many partitions topic `name` has. The inner error is the broker's answer about the topic.
    pub(super) async fn partitions(&self, name: &str) -> Result<Result<usize, Code>, Failure> {
        let name = name.to_owned();
        self.call(move |inner| {
            let metadata = inner.client().fetch_metadata(Some(&name), METADATA_TIMEOUT)?;
            Ok(
                match metadata
                    .topics()
                    .first()
                    .map(|topic| (topic.error(), topic.partitions().len()))
                {
                    Some((Some(error), _)) => Err(error.into()),
                    Some((None, count)) if count > 0 => Ok(count),
                    _ => Err(Code::LeaderNotAvailable),
                },
            )
        })
        .await
    }

    /// Queues `message` and returns its size. The inner error means that the client cannot take it
    /// right now, for example because its queue is full.
    pub(super) fn enqueue(
        &self,
        Address { topic, partition, key }: &Address,
        message: &Message,
        opaque: (Arc<ReportCollector>, usize),
    ) -> Result<Result<usize, Code>, Rejection> {
        let settings = &self.cluster.settings;
        let body = settings.format.body(message);
        let (mut size, mut list) =
            (key.len() + body.len(), Some(OwnedHeaders::new_with_capacity(8)));
        headers::for_each(
            settings.format,
            message,
            |name| headers::escape_reserved(name, false),
            |key, value| {
                size += key.len() + value.len();
                list = list.take().map(|list| list.insert(Header { key, value: Some(value) }));
            },
        );
        let mut record = BaseRecord::with_opaque_to(&topic.name, Box::new(opaque))
            .key(key)
            .partition(*partition as i32);
        record.headers = list;
        // Send a tombstone only if the record key includes the message's key. Otherwise compaction
        // would erase the whole channel.
        let tombstone =
            message.removed && settings.format == Format::Raw && settings.record_key.uses_key();
        record.payload = (!tombstone).then_some(&body[..]);
        match self.inner().send(record).map_err(|(error, _)| code_of(&error)) {
            Ok(()) => Ok(Ok(size)),
            Err(Code::MessageSizeTooLarge) => {
                Err(too_large(size, "the message.max.bytes property"))
            }
            Err(code) => Ok(Err(code)),
        }
    }

    /// Queues a cursor record, keyed by `checkpoint_key`, for partition 0 of the cursor topic.
    pub(super) fn enqueue_cursor(
        &self,
        checkpoint_key: &str,
        value: &str,
        opaque: (Arc<ReportCollector>, usize),
    ) -> Result<(), Failure> {
        let record =
            BaseRecord::with_opaque_to(&self.cluster.settings.cursor_topic, Box::new(opaque));
        let queued = self.inner().send(record.key(checkpoint_key).payload(value).partition(0));
        queued.map_err(|(error, _)| self.failure(error))
    }

    /// Returns a rejection if the error `code` is the fault of this record of `size` bytes. It also
    /// prepares for the retry, by dropping stale topic metadata or reducing the batch size.
    pub(super) fn classify_error(
        &self,
        to: &Address,
        size: usize,
        code: Code,
    ) -> Option<Rejection> {
        if !matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) {
            let rejection = topic_rejection(&to.topic.name, code);
            if rejection.is_some() || code == Code::UnknownPartition {
                self.topics().forget(&to.topic.name);
            }
            return rejection.filter(|_| code == Code::TopicAuthorizationFailed);
        }
        // A record that fills a whole batch was sent alone, so it is the one that is too large. A
        // smaller one may only have shared a batch that was too large: retry with smaller batches.
        if size >= self.batch_size {
            return Some(too_large(size, "the broker's or the topic's limit"));
        }
        self.cluster.shrink_batches(self.batch_size);
        None
    }
}

/// Destroying a producer joins its threads, which must not happen on the runtime's.
impl Drop for Producer {
    fn drop(&mut self) {
        let inner = self.inner.take();
        std::thread::spawn(move || drop(inner));
    }
}

fn too_large(size: usize, limit: &str) -> Rejection {
    Rejection::permanent(format!("too large: {size} bytes with key and headers is over {limit}"))
}
