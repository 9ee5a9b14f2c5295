//! Follows a channel through Redis PUB/SUB, and reads any message that it misses from the history.
//!
//!     redis_subscriber DATABASE_URL REDIS_URL CHANNEL
//!
//! It prints the offset of each message, once and in order.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use pgcourier::channels::{History, PgStore, Position, Store};

/// Reads the history after `position` to its end. It fails if that cannot be done without a gap;
/// an application would then load the state again.
async fn catch_up(store: &impl Store, channel: &str, position: &mut Position) -> Result<()> {
    loop {
        let page = store.history(History::new(channel).after(position.clone())).await?;
        page.iter().for_each(|message| println!("{} history", message.position.offset));
        let Some(last) = page.last() else { return Ok(()) };
        *position = last.position.clone();
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [database, redis, channel] =
        arguments.first_chunk().context("three arguments are needed")?;
    let (store, mut position) = (PgStore::connect(database).await?, Position::default());
    loop {
        // Subscribe first, so that nothing falls between the history and the live messages.
        let mut subscription = redis::Client::open(&**redis)?.get_async_pubsub().await?;
        subscription.subscribe(channel).await?;
        catch_up(&store, channel, &mut position).await?;
        let mut messages = subscription.into_on_message();
        loop {
            let behind = match tokio::time::timeout(Duration::from_secs(2), messages.next()).await {
                Ok(None) => break,
                Ok(Some(message)) => {
                    let envelope: serde_json::Value =
                        serde_json::from_slice(message.get_payload_bytes())?;
                    let Some(offset) = envelope["offset"].as_i64() else { continue };
                    let same_epoch = envelope["epoch"].as_str() == position.epoch.as_deref();
                    if same_epoch && offset == position.offset + 1 {
                        println!("{offset} live");
                        position.offset = offset;
                    }
                    // A lower offset is a duplicate, and a higher one shows a gap.
                    !same_epoch || offset > position.offset
                }
                // If the newest message was lost, no later one shows the gap. So ask the database.
                Err(_) => store.top(channel).await?.position != position,
            };
            if behind {
                catch_up(&store, channel, &mut position).await?;
            }
        }
    }
}
