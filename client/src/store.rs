//! The traits that every store implements.

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use uuid::Uuid;

use crate::error::Error;
use crate::reply::{Message, Outcome, Page, Position, Top};
use crate::request::{History, Publish, Put, Remove, Schedule, State};

/// Other crates cannot name this trait, so they cannot implement [`Store`].
pub trait Sealed {}

/// pgcourier's SQL functions as methods. The manual describes them in `docs/publishing.md` and
/// `docs/state.md`.
///
/// Other crates cannot implement this trait, so that a release can add methods to it.
#[async_trait]
pub trait Store: Sealed + Send + Sync {
    /// Publishes one message.
    async fn publish(&self, request: Publish) -> Result<Outcome, Error>;

    /// Publishes several JSON messages, and returns their outcomes in the order of `requests`. It
    /// locks the channels in sorted order, so two batches cannot deadlock with each other.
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

    /// Consecutive messages of a channel. Rather than skip one that is missing, it fails with
    /// [`Error::CannotResume`].
    async fn history(&self, request: History) -> Result<Vec<Message>, Error>;

    /// Schedules a message, which a relay publishes when it is due. Returns the id that it will have.
    async fn schedule(&self, request: Schedule) -> Result<Uuid, Error>;

    /// Cancels a scheduled message. If this returns true, the message will never be published.
    async fn cancel(&self, id: Uuid) -> Result<bool, Error>;

    /// Cancels every scheduled message with this channel and key. Returns true if there was one.
    async fn cancel_key(&self, channel: &str, key: &str) -> Result<bool, Error>;
}

/// A store that can follow a channel.
pub trait Subscribe: Store {
    /// Streams the channel's messages after `from`, in order and each once, until the stream is
    /// dropped. Messages published with `sequenced(false)` have no offset, and are left out.
    ///
    /// It needs no running relay, and reconnects by itself after a database outage. The stream ends
    /// after its first error. After [`Error::CannotResume`], load the state again and subscribe from
    /// its position. After [`Error::Unreachable`], subscribe again from the last message's position.
    fn subscribe(
        &self,
        channel: &str,
        from: Position,
    ) -> BoxStream<'static, Result<Message, Error>>;
}
