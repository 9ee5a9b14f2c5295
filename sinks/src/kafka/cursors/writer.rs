//! Adding a cursor's records to a transaction, in sizes that the cursor topic accepts.
//!
//! Asking for the topic's `max.message.bytes` would need one more permission, so the limit is taken
//! to be Kafka's default until the broker refuses a record.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use super::format::{Encoded, PARTS_HEADER, Parts, part_key};
use crate::Failure;
use crate::kafka::producer::Producer;
use crate::kafka::reports::{PendingReports, code_of};

const DEFAULT_LIMIT: usize = 1 << 20;
/// How long new claims start with a limit that a refusal has lowered. A claim keeps its own.
const LOWERED_LIMIT_LASTS: Duration = Duration::from_secs(600);

/// When a refusal last lowered the limit on a record's size, and to what. A sink's claims share it.
#[derive(Clone, Default)]
pub(in crate::kafka) struct LoweredLimit(Arc<Mutex<Option<(Instant, usize)>>>);

/// Writes the cursors of one claim.
pub(in crate::kafka) struct Writer {
    key: String,
    term: i64,
    limit: usize,
    lowered: LoweredLimit,
    /// How many parts the last committed cursor has.
    stored_parts: usize,
}

/// A record's offset, or why the client or the broker refused it.
type Written = Result<i64, Code>;

impl Writer {
    pub(in crate::kafka) fn new(
        key: String,
        term: i64,
        stored_parts: usize,
        lowered: LoweredLimit,
    ) -> Self {
        let recent = lowered.0.lock().filter(|(since, _)| since.elapsed() < LOWERED_LIMIT_LASTS);
        let limit = recent.map_or(DEFAULT_LIMIT, |(_, limit)| limit);
        Self { key, term, limit, lowered, stored_parts }
    }

    pub(in crate::kafka) fn encode(&self, position: Option<&str>) -> Encoded {
        Encoded::new(&self.key, self.term, position, self.limit)
    }

    /// Queues `cursor` to be sent with a batch, if it is a single record.
    pub(in crate::kafka) fn enqueue_if_single(
        &self,
        producer: &Producer,
        cursor: &Encoded,
        index: usize,
        pending: &mut PendingReports,
    ) -> Result<(), Code> {
        if !cursor.parts.is_empty() || self.stored_parts > 0 {
            return Ok(());
        }
        self.head(cursor, None).enqueue(producer, index, pending)
    }

    /// Writes the parts, tombstones for the parts that are no longer needed, and the head, whose
    /// offset it returns.
    ///
    /// Each record waits for the one before it. Otherwise librdkafka would put them in one batch,
    /// and the topic's limit applies to the batch.
    pub(in crate::kafka) async fn write(
        &self,
        producer: &Producer,
        cursor: &Encoded,
    ) -> Result<Written, Failure> {
        let (count, mut parts) = (cursor.parts.len(), None);
        for index in 0..count.max(self.stored_parts) {
            let (key, value) = (part_key(&self.key, index), cursor.parts.get(index));
            let record = Record { key: &key, value: value.map(Vec::as_slice), parts: None };
            match record.write(producer).await? {
                Ok(first_offset) if index == 0 && count > 0 => {
                    parts = Some(Parts { count, first_offset });
                }
                Ok(_) => {}
                Err(code) => return Ok(Err(code)),
            }
        }
        self.head(cursor, parts).write(producer).await
    }

    fn head<'a>(&'a self, cursor: &'a Encoded, parts: Option<Parts>) -> Record<'a> {
        Record { key: &self.key, value: Some(cursor.head.as_bytes()), parts }
    }

    pub(in crate::kafka) fn committed(&mut self, cursor: &Encoded) {
        self.stored_parts = cursor.parts.len();
    }

    /// Lowers the limit if `code` says that a record of `cursor` was too large. Returns whether the
    /// records would be smaller in another attempt.
    pub(in crate::kafka) fn shrink_after(&mut self, cursor: &Encoded, code: Code) -> bool {
        let refused = cursor.largest(&self.key);
        // A record is over the limit only if the limit is too low to be kept.
        let can_shrink = refused <= self.limit
            && matches!(code, Code::MessageSizeTooLarge | Code::MessageBatchTooLarge);
        if can_shrink {
            self.limit = refused / 4;
            *self.lowered.0.lock() = Some((Instant::now(), self.limit));
        }
        can_shrink
    }
}

struct Record<'a> {
    key: &'a str,
    /// `None` for a tombstone.
    value: Option<&'a [u8]>,
    parts: Option<Parts>,
}

impl Record<'_> {
    fn enqueue(
        &self,
        producer: &Producer,
        index: usize,
        pending: &mut PendingReports,
    ) -> Result<(), Code> {
        let topic = &producer.cluster.settings.cursor_topic;
        let mut record =
            BaseRecord::with_opaque_to(topic, pending.opaque(index)).key(self.key).partition(0);
        record.payload = self.value;
        record.headers = self.parts.map(|parts| {
            OwnedHeaders::new()
                .insert(Header { key: PARTS_HEADER, value: Some(&parts.to_string()) })
        });
        producer.inner.send(record).map_err(|(error, _)| code_of(&error))?;
        pending.queued += 1;
        Ok(())
    }

    async fn write(&self, producer: &Producer) -> Result<Written, Failure> {
        let mut pending = PendingReports::with_capacity(1);
        if let Err(code) = self.enqueue(producer, 0, &mut pending) {
            return Ok(Err(code));
        }
        Ok(producer.collect(pending).await?.pop().map_or(Err(Code::Fail), |(_, written)| written))
    }
}
