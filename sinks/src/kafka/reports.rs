//! What librdkafka reports, from a thread of its own: each record's fate, and errors.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::DeliveryResult;
use rdkafka::producer::ProducerContext;
use tokio::sync::oneshot;

/// A record's index in its batch, and its offset or error.
pub(super) type Fate = (usize, Result<i64, Code>);

/// Collects the fates of a batch, and hands them over when the last record lets go of it.
pub(super) struct Tally {
    fates: Mutex<Vec<Fate>>,
    done: Option<oneshot::Sender<Vec<Fate>>>,
}

/// The receiving end of a [`Tally`].
pub(super) struct Fates {
    pub(super) all: oneshot::Receiver<Vec<Fate>>,
    tally: Weak<Tally>,
}

impl Tally {
    pub(super) fn new(records: usize) -> (Arc<Self>, Fates) {
        let (done, all) = oneshot::channel();
        let tally =
            Arc::new(Self { fates: Mutex::new(Vec::with_capacity(records)), done: Some(done) });
        (tally.clone(), Fates { all, tally: Arc::downgrade(&tally) })
    }
}

impl Fates {
    /// Whether a record has failed while others are outstanding.
    pub(super) fn is_failing(&self) -> bool {
        self.tally
            .upgrade()
            .is_some_and(|tally| tally.fates.lock().iter().any(|(_, fate)| fate.is_err()))
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        if let Some(done) = self.done.take() {
            let _ = done.send(std::mem::take(&mut self.fates.lock()));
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
    type DeliveryOpaque = Box<(Arc<Tally>, usize)>;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: Self::DeliveryOpaque) {
        let fate = match result {
            Ok(record) => Ok(rdkafka::Message::offset(record)),
            Err((error, _)) => Err(code_of(error)),
        };
        ticket.0.fates.lock().push((ticket.1, fate));
    }
}

pub(super) fn code_of(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Fail)
}
