//! `pgcourier tail`: the relay's feeds, with cursors that live in memory.

use std::sync::Arc;

use anyhow::{Result, bail};
use pgcourier_sinks::stdout::Stdout;
use pgcourier_sinks::{Failure, Format, Report, Sink};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::run::Signals;
use crate::Config;
use crate::config::Pattern;
use crate::feed::{Batches, Budget, Feed, Feeds, LargeRows, Settings};
use crate::postgres::{Connector, Pool, migrate};
use crate::source;
use crate::store::installation::shard_map_version;
use crate::tasks::joined;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The channels to show; * stands for any text
    #[arg(default_value = "*")]
    pattern: String,
}

pub(super) async fn run(config: &Config, Options { pattern }: Options) -> Result<()> {
    let (database, mut signals) = (&config.database, Signals::new()?);
    let (connector, client) =
        Connector::find_primary(&database.target()?, &database.schema).await?;
    connector.require_own_sessions(&client).await?;
    migrate::check(&client).await?;
    let source = source::open(&client, &config.source).await?;
    client.configure_session(config.relay.lease).await?;
    let pool = Arc::new(
        Pool::beside(&client, connector, 1, config.relay.lease, CancellationToken::new()).await?,
    );
    let version = shard_map_version(&client).await?;
    let cursors = source.latest_cursors(&client).await?;
    let settings = Settings { logical: false, ..Settings::from(&config.source) };
    let feeds = Arc::new(Feeds::new(pool, source, settings, cursors.len()));
    let (budget, mut shards) = (Budget::new(&LargeRows::for_sinks(1)), JoinSet::new());
    for (shard, cursor) in (0..).zip(cursors) {
        let feed = Feed::new(feeds.clone(), budget.clone(), None, shard, cursor);
        shards.spawn(show(feed, Pattern::new(&pattern)));
    }
    eprintln!("following {pattern:?}; Ctrl-C ends it");
    let same_shards = async {
        while shard_map_version(&client).await? == version {
            tokio::time::sleep(config.source.poll_interval).await;
        }
        bail!("the stream was resharded; run tail again")
    };
    tokio::select! {
        Some(ended) = shards.join_next() => joined("reading a shard", ended)?,
        result = same_shards => result,
        () = feeds.run() => Ok(()),
        () = signals.next() => Ok(()),
    }
}

/// Returns when standard output is closed.
async fn show(mut feed: Feed, pattern: Pattern) -> Result<()> {
    let output = Stdout::new(Format::Envelope);
    loop {
        let mut batch = feed.next().await?;
        batch.messages.retain(|message| pattern.matches(&message.channel));
        match output.send(&batch.messages, &mut Report::new(batch.messages.len())).await {
            Err(Failure::Closed(cause)) if cause == Stdout::NO_READER => return Ok(()),
            result => result?,
        }
    }
}
