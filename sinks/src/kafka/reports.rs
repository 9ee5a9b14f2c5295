//! What librdkafka reports, from a thread of its own: each record's result, and errors.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::DeliveryResult;
use rdkafka::producer::ProducerContext;
use tokio::sync::oneshot;

/// A record's index in its batch, and its offset or error.
pub(super) type DeliveryReport = (usize, Result<i64, Code>);

/// Collects the reports of a batch, and hands them over when the last record lets go of it.
pub(super) struct ReportCollector {
    reports: Mutex<Vec<DeliveryReport>>,
    done: Option<oneshot::Sender<Vec<DeliveryReport>>>,
}

/// The receiving end of a [`ReportCollector`].
pub(super) struct PendingReports {
    pub(super) all: oneshot::Receiver<Vec<DeliveryReport>>,
    collector: Weak<ReportCollector>,
}

impl ReportCollector {
    pub(super) fn new(records: usize) -> (Arc<Self>, PendingReports) {
        let (done, all) = oneshot::channel();
        let collector =
            Arc::new(Self { reports: Mutex::new(Vec::with_capacity(records)), done: Some(done) });
        (collector.clone(), PendingReports { all, collector: Arc::downgrade(&collector) })
    }
}

impl PendingReports {
    /// Whether a record has failed while others are outstanding.
    pub(super) fn is_failing(&self) -> bool {
        self.collector.upgrade().is_some_and(|collector| {
            collector.reports.lock().iter().any(|(_, result)| result.is_err())
        })
    }
}

impl Drop for ReportCollector {
    fn drop(&mut self) {
        if let Some(done) = self.done.take() {
            let _ = done.send(std::mem::take(&mut self.reports.lock()));
        }
    }
}

#[derive(Default)]
pub(super) struct Context {
    /// A call that times out does not say why; the cause comes here.
    pub(super) last_error: Mutex<Option<String>>,
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.last_error.lock() = Some(reason.into());
        }
    }
}

impl ProducerContext for Context {
    type DeliveryOpaque = Box<(Arc<ReportCollector>, usize)>;

    fn delivery(&self, result: &DeliveryResult<'_>, opaque: Self::DeliveryOpaque) {
        let result = match result {
            Ok(record) => Ok(rdkafka::Message::offset(record)),
            Err((error, _)) => Err(code_of(error)),
        };
        opaque.0.reports.lock().push((opaque.1, result));
    }
}

pub(super) fn code_of(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Fail)
}
