//! One librdkafka producer: finding topics, queueing records and collecting their fates.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer as _, ProducerContext, ThreadedProducer};
use tokio::sync::oneshot;

use super::cluster::{Cluster, describe};
use super::topics::{self, Topics};
use crate::{Failure, Format, Message, Rejection, headers};

pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);
/// The pauses before asking again for a topic that the broker may be creating.
const CREATION_PAUSES: [u64; 5] = [50, 100, 200, 400, 800];

pub(super) struct Producer {
    pub(super) cluster: Arc<Cluster>,
    /// The `batch.size` that this producer was made with.
    pub(super) batch_size: usize,
    report_timeout: Duration,
    /// Present until dropped.
    inner: Option<Arc<ThreadedProducer<Context>>>,
    topics: Mutex<Topics>,
}

/// Where a queued record went.
pub(super) struct Record {
    pub(super) topic: String,
    pub(super) partition: usize,
    pub(super) size: usize,
}

/// A record's index in its batch, and its offset or error.
pub(super) type Fate = (usize, Result<i64, Code>);

/// Collects the fates of a batch, and hands them over when the last record lets go of it.
pub(super) struct Tally {
    fates: Mutex<Vec<Fate>>,
    done: Option<oneshot::Sender<Vec<Fate>>>,
}

impl Tally {
    pub(super) fn new() -> (Arc<Self>, oneshot::Receiver<Vec<Fate>>) {
        let (done, fates) = oneshot::channel();
        (Arc::new(Self { fates: Mutex::default(), done: Some(done) }), fates)
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        if let Some(done) = self.done.take() {
            let _ = done.send(std::mem::take(&mut lock(&self.fates)));
        }
    }
}

#[derive(Default)]
pub(super) struct Context {
    /// A call that times out does not say why; the cause comes here.
    last_error: Mutex<Option<String>>,
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *lock(&self.last_error) = Some(reason.into());
        }
    }
}

impl ProducerContext for Context {
    type DeliveryOpaque = Box<(Arc<Tally>, usize)>;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: Self::DeliveryOpaque) {
        let fate = match result {
            Ok(record) => Ok(rdkafka::Message::offset(record)),
            Err((error, _)) => Err(code_of(error)),
        };
        lock(&ticket.0.fates).push((ticket.1, fate));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn code_of(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Fail)
}

impl Producer {
    /// An idempotent producer with `extra` properties.
    pub(super) fn new(cluster: &Arc<Cluster>, extra: &[(&str, &str)]) -> Result<Self, Failure> {
        let batch_size = cluster.batch_size();
        let mut config = cluster.config();
        config.set("enable.idempotence", "true").set("batch.size", batch_size.to_string());
        config.extend(extra.iter().map(|(name, value)| ((*name).into(), (*value).into())));
        let inner = config.create_with_context(Context::default());
        let inner = inner.map_err(|error| cluster.failure(describe(&error)))?;
        Ok(Self {
            cluster: cluster.clone(),
            batch_size,
            report_timeout: cluster.report_timeout(),
            inner: Some(Arc::new(inner)),
            topics: Mutex::default(),
        })
    }

    fn inner(&self) -> &Arc<ThreadedProducer<Context>> {
        self.inner.as_ref().expect("taken only in drop")
    }

    pub(super) fn topics(&self) -> MutexGuard<'_, Topics> {
        lock(&self.topics)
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

    pub(super) fn failure(&self, error: impl std::fmt::Display) -> Failure {
        match lock(&self.inner().context().last_error).take() {
            Some(cause) => self.cluster.failure(format_args!("{error}: {cause}")),
            None => self.cluster.failure(error),
        }
    }

    /// Waits for a tally, but not for ever: a shard must not hang on a report that never comes.
    pub(super) async fn collect(
        &self,
        fates: oneshot::Receiver<Vec<Fate>>,
    ) -> Result<Vec<Fate>, Failure> {
        let fates = tokio::time::timeout(self.report_timeout, fates).await;
        fates
            .map(Result::unwrap_or_default)
            .map_err(|_| self.failure("the client did not report on every record"))
    }

    /// Connects and logs in.
    pub(super) async fn check(&self) -> Result<(), Failure> {
        let found =
            self.call(|inner| Ok(inner.client().fetch_cluster_id(METADATA_TIMEOUT))).await?;
        found.map(drop).ok_or_else(|| self.failure("no broker answers"))
    }

    /// Each message's topic, with the partitions of all of them looked up.
    pub(super) async fn route(
        &self,
        messages: &[Message],
    ) -> Result<Vec<Result<String, Rejection>>, Failure> {
        let names: Vec<_> = messages.iter().map(|message| self.topic_of(message)).collect();
        let distinct: HashSet<&String> = names.iter().flatten().collect();
        let stale = distinct.into_iter().filter(|name| !self.topics().is_fresh(name));
        let stale: Vec<String> = stale.cloned().collect();
        let lookups = futures_util::stream::iter(stale).map(|name| self.look_up(name));
        lookups.buffer_unordered(16).try_collect::<()>().await?;
        Ok(names)
    }

    fn topic_of(&self, message: &Message) -> Result<String, Rejection> {
        let name = self.cluster.settings.topic.render(message)?;
        if name == self.cluster.settings.cursor_topic {
            return Err(Rejection::lasting(format!("topic {name:?} is for the relay's cursors")));
        }
        if !topics::is_legal(&name) {
            return Err(Rejection::lasting(format!(
                "{name:?} is not a Kafka topic: {}",
                topics::NAME_RULE
            )));
        }
        Ok(name)
    }

    async fn look_up(&self, name: String) -> Result<(), Failure> {
        // Asking makes a broker create the topic, if it does that at all. Wait for it only once.
        let was_missing = matches!(self.topics().get(&name), Some(Err(_)));
        let mut pauses = CREATION_PAUSES.iter().filter(|_| !was_missing);
        let partitions = loop {
            let code = match self.partitions(&name).await? {
                Ok(count) => break Ok(count),
                Err(code) => code,
            };
            let being_created =
                matches!(code, Code::UnknownTopicOrPartition | Code::LeaderNotAvailable);
            match pauses.next().filter(|_| being_created) {
                Some(pause) => tokio::time::sleep(Duration::from_millis(*pause)).await,
                None => break Err(topic_rejection(&name, code).ok_or_else(|| self.failure(code))?),
            }
        };
        self.topics().learn(name, partitions);
        Ok(())
    }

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

    /// Fails where [`enqueue`](Self::enqueue) would for the topic or the key, but sends nothing.
    pub(super) fn foresee(&self, topic: &str, message: &Message) -> Result<(), Rejection> {
        self.cluster.settings.record_key.render(message)?;
        self.topics().get(topic).transpose().map(drop)
    }

    /// Queues `message`. The inner error means that the client could not take it just now.
    pub(super) fn enqueue(
        &self,
        topic: String,
        message: &Message,
        ticket: (Arc<Tally>, usize),
    ) -> Result<Result<Record, Code>, Rejection> {
        let settings = &self.cluster.settings;
        let key = settings.record_key.render(message)?;
        let partition = match self.topics().get(&topic) {
            Some(known) => topics::partition_for(key.as_bytes(), known?.written.len()),
            None => return Ok(Err(Code::UnknownTopic)),
        };
        let body = settings.format.body(message);
        let (mut size, mut list) =
            (key.len() + body.len(), Some(OwnedHeaders::new_with_capacity(8)));
        headers::each(
            settings.format,
            message,
            |name| headers::disarm(name, false),
            |key, value| {
                size += key.len() + value.len();
                list = list.take().map(|list| list.insert(Header { key, value: Some(value) }));
            },
        );
        let mut record = BaseRecord::with_opaque_to(&topic, Box::new(ticket))
            .key(&key)
            .partition(partition as i32);
        record.headers = list;
        // With any other key, compaction would erase the whole channel.
        let tombstone =
            message.removed && settings.format == Format::Raw && settings.record_key.uses_key();
        record.payload = (!tombstone).then_some(&body[..]);
        match self.inner().send(record).map_err(|(error, _)| code_of(&error)) {
            Ok(()) => Ok(Ok(Record { topic, partition, size })),
            Err(Code::MessageSizeTooLarge) => {
                Err(too_large(size, "the message.max.bytes property"))
            }
            Err(code) => Ok(Err(code)),
        }
    }

    /// Queues a cursor under `lane` in the first partition of the cursor topic.
    pub(super) fn enqueue_cursor(
        &self,
        lane: &str,
        value: &str,
        ticket: (Arc<Tally>, usize),
    ) -> Result<(), Failure> {
        let record =
            BaseRecord::with_opaque_to(&self.cluster.settings.cursor_topic, Box::new(ticket));
        let queued = self.inner().send(record.key(lane).payload(value).partition(0));
        queued.map_err(|(error, _)| self.failure(error))
    }

    /// Decides whether `code` is the record's own fault, and learns from it for the next try.
    pub(super) fn blame(&self, record: &Record, code: Code) -> Option<Rejection> {
        if !matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) {
            if topic_rejection(&record.topic, code).is_some() || code == Code::UnknownPartition {
                self.topics().forget(&record.topic);
            }
            let denied = code == Code::TopicAuthorizationFailed;
            return topic_rejection(&record.topic, code).filter(|_| denied);
        }
        // A record of a whole batch's size travelled alone. A smaller one may be innocent.
        if record.size >= self.batch_size {
            return Some(too_large(record.size, "the broker's or the topic's limit"));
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
    Rejection::lasting(format!("too large: {size} bytes with key and headers is over {limit}"))
}

fn topic_rejection(name: &str, code: Code) -> Option<Rejection> {
    match code {
        Code::UnknownTopicOrPartition | Code::UnknownTopic => {
            Some(Rejection::passing(format!("topic {name:?} does not exist")))
        }
        Code::TopicAuthorizationFailed => {
            Some(Rejection::passing(format!("the Kafka user may not write to topic {name:?}")))
        }
        Code::InvalidTopic => {
            Some(Rejection::lasting(format!("the broker refuses the topic name {name:?}")))
        }
        _ => None,
    }
}
