//! The contract of a sink that stores each message once.

use async_trait::async_trait;
use uuid::Uuid;

use crate::{Failure, Message, Rejection};

/// A destination that can store a batch and the relay's position in one atomic step.
///
/// After any doubt (a lost reply, a crash, a new leader) the relay claims the key again and goes
/// on from the position that the destination holds, so nothing is stored twice.
#[async_trait]
pub trait OnceSink: Send + Sync + 'static {
    /// Takes `key` for a leader in `term`, and reads what is stored for it.
    ///
    /// When this returns, no earlier claim can commit. The relay does not use a claim whose
    /// [`Stored::term`] is not below `term`; it claims again with a higher term.
    async fn claim(
        &self,
        key: &CheckpointKey,
        term: i64,
    ) -> Result<(Box<dyn Claim>, Stored), Failure>;

    /// Reaches the destination without sending, so that a fault shows before the first message.
    async fn check(&self) -> Result<(), Failure>;
}

/// One leader's right to write to a key. After a [`Failure`] the relay drops it.
#[async_trait]
pub trait Claim: Send + Sync {
    /// Stores what was staged and then `messages`, in order, together with `position`; or none of it.
    async fn commit(&mut self, messages: &[Message], position: &str) -> Result<Commit, Failure>;

    /// Sends `messages` ahead, for the next commit to store. It is offered in a backlog, to a
    /// destination for which a commit is costly, and that commit follows within about half a second.
    ///
    /// If what was staged is lost, as when a later rejection aborts a transaction, the call that
    /// finds out must fail.
    async fn stage(&mut self, _messages: &[Message]) -> Result<Stage, Failure> {
        Ok(Stage::Declined)
    }

    /// Fails if the destination has lost this claim's last commit. Called while the key is idle.
    async fn verify(&mut self) -> Result<(), Failure> {
        Ok(())
    }
}

/// The answer to a commit.
#[derive(Debug)]
pub enum Commit {
    /// The messages and the position are stored.
    Stored,
    /// Nothing is stored, because of the messages at these indexes (at least one). What was staged
    /// is still so.
    Rejected(Vec<(usize, Rejection)>),
}

/// The answer to staging.
#[derive(Debug)]
pub enum Stage {
    /// The next commit will store the messages.
    Staged,
    /// Things are as they were, and the messages come again with a commit.
    Declined,
    /// As [`Commit::Rejected`].
    Rejected(Vec<(usize, Rejection)>),
}

/// What a destination held for a key when it was claimed.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Stored {
    /// The highest term it had seen, or 0.
    pub term: i64,
    /// The `position` of the last commit.
    pub position: Option<String>,
}

/// One shard of one sink of one installation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckpointKey {
    /// Tells apart databases and schemas that share a broker.
    pub installation: Uuid,
    /// The sink's name.
    pub sink: String,
    /// The shard.
    pub shard: u16,
}

impl CheckpointKey {
    /// The key of this `shard` of `sink`.
    pub fn new(installation: Uuid, sink: impl Into<String>, shard: u16) -> Self {
        Self { installation, sink: sink.into(), shard }
    }
}

/// The key's name in a broker. Stored cursors are found by it, so it must never change.
impl std::fmt::Display for CheckpointKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "pgcourier.{}.{}.{}", self.installation.simple(), self.sink, self.shard)
    }
}
