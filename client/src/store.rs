//! The traits that every store implements.

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use uuid::Uuid;

use crate::error::Error;
use crate::reply::{Message, Outcome, Page, Position, Top};
use crate::request::{History, Publish, Put, Remove, Schedule, State};

/// Other crates cannot name this trait, so they cannot implement [`Store`].
pub trait Sealed {}

/// The calls of the SQL API. The manual's "Publishing" and "State, history and timers" define them.
///
/// It is implemented here only, so that it can grow with that API.
#[async_trait]
pub trait Store: Sealed + Send + Sync {
    /// Publishes one message.
    async fn publish(&self, request: Publish) -> Result<Outcome, Error>;

    /// Publishes JSON messages, locking their channels in sorted order. Answers in the given order.
    async fn publish_batch(&self, requests: Vec<Publish>) -> Result<Vec<Outcome>, Error>;

    /// Sets a key, and publishes the change.
    async fn put(&self, request: Put) -> Result<Outcome, Error>;

    /// Removes a key, and publishes the removal.
    async fn remove(&self, request: Remove) -> Result<Outcome, Error>;

    /// Removes every key, and returns the channel's new epoch.
    async fn clear(&self, channel: &str) -> Result<String, Error>;

    /// A page of keys, and the channel's position in the same snapshot.
    async fn state(&self, request: State) -> Result<Page, Error>;

    /// The channel's position, and how many keys it has.
    async fn top(&self, channel: &str) -> Result<Top, Error>;

    /// A run of publications with no gap, or [`Error::CannotResume`].
    async fn history(&self, request: History) -> Result<Vec<Message>, Error>;

    /// Has a relay publish later. Returns the id that the publication will carry.
    async fn schedule(&self, request: Schedule) -> Result<Uuid, Error>;

    /// Returns true if that scheduled publication will now never be made.
    async fn cancel(&self, id: Uuid) -> Result<bool, Error>;

    /// Cancels all that is scheduled with this channel and key. Returns true if there was any.
    async fn cancel_key(&self, channel: &str, key: &str) -> Result<bool, Error>;
}

/// A store that can follow a channel.
pub trait Subscribe: Store {
    /// The sequenced publications after `from`, with no gap and no repeat, for as long as the stream
    /// is kept. It needs no relay, and waits out lost connections. An error is its last item; after
    /// [`Error::CannotResume`], load the state again and subscribe from there.
    fn subscribe(
        &self,
        channel: &str,
        from: Position,
    ) -> BoxStream<'static, Result<Message, Error>>;
}
