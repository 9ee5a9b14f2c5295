//! The contract between the relay and a sink that delivers at least once.

use std::collections::{HashMap, HashSet};

use async_trait::async_trait;

use crate::Message;

/// A destination for messages.
///
/// The relay calls [`send`](Sink::send) with a batch in delivery order. Calls for different shards
/// run concurrently, but a channel is in one call at a time.
///
/// # What a sink promises
///
/// - It acknowledges a message only once the destination has it.
/// - It rejects a message only if the destination does not have it and the cause lies with that
///   message or its topic. An outage or wrong credentials are a [`Failure`].
/// - It does not let a message be stored while an earlier one of the same channel may still fail.
///   [`InFlightWindow`] helps with that.
/// - It gives up on a silent destination after a bounded time.
///
/// # What the relay promises
///
/// - Whatever has no outcome is offered again, followed by the rest of its channel: at once if the
///   call returned `Ok` and settled something, otherwise after a backoff. So a sink may send a
///   part of the batch and leave the rest.
/// - It drops the future when it loses the shard, at any await point.
#[async_trait]
pub trait Sink: Send + Sync + 'static {
    /// Sends `messages` and records in `report` what became of each, by index.
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure>;

    /// Reaches the destination without sending, so that a fault shows before the first message.
    async fn check(&self) -> Result<(), Failure> {
        Ok(())
    }
}

/// Why a sink cannot work at present. The text is logged, so it holds no secret and no payload.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The relay retries for ever.
    #[error("{0}")]
    Unavailable(String),
    /// Nothing can bring the destination back, as with a closed pipe. The relay stops.
    #[error("{0}")]
    Closed(String),
}

impl Failure {
    /// An [`Unavailable`](Self::Unavailable) with the text of `cause`.
    pub fn unavailable(cause: impl std::fmt::Display) -> Self {
        Self::Unavailable(cause.to_string())
    }
}

/// Why the destination will not take one message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// For the operator; it is logged and stored with the dead letter.
    pub reason: String,
    /// Whether the cause may pass with no change to the message, so that a timer should retry it.
    pub may_mend: bool,
}

impl Rejection {
    /// A cause that stays until someone acts, such as a message that is too large.
    pub fn permanent(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), may_mend: false }
    }

    /// A cause that often passes, such as a topic that does not exist yet.
    pub fn transient(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), may_mend: true }
    }

    /// Whether the relay should try the message again by itself.
    pub fn is_transient(&self) -> bool {
        self.may_mend
    }

    /// The earlier name of [`permanent`](Self::permanent).
    #[deprecated = "renamed to `permanent`"]
    pub fn lasting(reason: impl Into<String>) -> Self {
        Self::permanent(reason)
    }

    /// The earlier name of [`transient`](Self::transient).
    #[deprecated = "renamed to `transient`"]
    pub fn passing(reason: impl Into<String>) -> Self {
        Self::transient(reason)
    }
}

/// What became of one message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    /// Not sent, or sent with no answer.
    #[default]
    Unknown,
    /// The destination has it.
    Acknowledged,
    /// The destination does not have it and will not take it.
    Rejected(Rejection),
}

/// The outcome of each message of a batch. Every one starts as [`Outcome::Unknown`].
#[derive(Debug)]
pub struct Report(Vec<Outcome>);

impl Report {
    /// A report on `messages` messages.
    pub fn new(messages: usize) -> Self {
        Self(vec![Outcome::Unknown; messages])
    }

    /// Records that the destination has the message at `index`.
    pub fn acknowledge(&mut self, index: usize) {
        self.0[index] = Outcome::Acknowledged;
    }

    /// Records that the destination has the whole batch.
    pub fn acknowledge_all(&mut self) {
        self.0.fill(Outcome::Acknowledged);
    }

    /// Records that the destination will not take the message at `index`.
    pub fn reject(&mut self, index: usize, rejection: Rejection) {
        self.0[index] = Outcome::Rejected(rejection);
    }

    /// The outcomes, in the batch's order.
    pub fn into_outcomes(self) -> Vec<Outcome> {
        self.0
    }
}

/// The part of a batch that may be in flight together.
///
/// Walk the batch in order, leave out what the wave no longer [`admits`](InFlightWindow::admits), and
/// [`close`](InFlightWindow::close) a channel at a message that was rejected or that may fail by itself.
#[derive(Debug, Default)]
pub struct InFlightWindow<'a> {
    closed: HashSet<&'a str>,
    topics: HashMap<&'a str, String>,
}

impl<'a> InFlightWindow<'a> {
    /// Whether `message` may still be sent in this wave.
    pub fn admits(&self, message: &Message) -> bool {
        !self.closed.contains(message.channel.as_str())
    }

    /// Keeps the rest of this message's channel for a later wave.
    pub fn close(&mut self, message: &'a Message) {
        self.closed.insert(&message.channel);
    }

    /// Whether `message` goes to the same topic as those before it on its channel. If not, the
    /// channel is closed. For a destination where a whole topic can fail while another works.
    pub fn stays_on(&mut self, topic: &str, message: &'a Message) -> bool {
        let stays = self.topics.entry(&message.channel).or_insert_with(|| topic.into()) == topic;
        if !stays {
            self.close(message);
        }
        stays
    }
}

/// A setting that a sink cannot be built with. The text never holds a secret.
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
#[non_exhaustive]
pub struct InvalidSetting {
    /// The setting's name in the configuration file.
    pub key: &'static str,
    /// What is wrong with it.
    pub problem: String,
    /// What to write instead.
    pub hint: String,
}

impl InvalidSetting {
    /// Names the setting, the problem and the fix.
    pub fn new(key: &'static str, problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { key, problem: problem.into(), hint: hint.into() }
    }
}
