//! `pgcourier tail`: the relay's feeds, with cursors that live in memory.

use std::sync::Arc;

use anyhow::{Result, bail};
use pgcourier_sinks::stdout::Stdout;
use pgcourier_sinks::{Failure, Format, Report, Sink};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::run::Signals;
use crate::Config;
use crate::config::matches;
use crate::cursor::Cursor;
use crate::feed::{Budget, Feed, Feeds, Settings};
use crate::postgres::{Connector, Pool, migrate};
use crate::store::{Layout, Ranges};

const OWN_STARTS: &str = "
    SELECT highest, holes
    FROM generate_series(0, @schema@.shard_count() - 1) AS shard, @schema@.cursor_at(shard, 'infinity')";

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
    let layout = Layout::find(&client, config.source.centrifugo_table()).await?;
    client.configure_session(config.relay.lease).await?;
    let pool = Arc::new(
        Pool::beside(&client, connector, 1, config.relay.lease, CancellationToken::new()).await?,
    );
    let era = || client.text_row("SELECT @schema@.era()");
    let first_era = era().await?;
    let starts = layout.centrifugo().map_or_else(|| OWN_STARTS.into(), |table| table.heads());
    let starts = client.query(&starts, &[]).await?;
    let feeds = Arc::new(Feeds::new(
        pool,
        layout,
        Settings { logical: false, ..Settings::from(&config.source) },
        starts.len(),
    ));
    let (budget, mut shards) = (Budget::for_one_of(1), JoinSet::new());
    for (shard, row) in (0..).zip(&starts) {
        let cursor = Cursor::new(row.get(0), None, row.try_get::<_, Ranges>(1)?.0);
        shards.spawn(show(
            Feed::new(feeds.clone(), budget.clone(), None, shard, cursor),
            pattern.clone(),
        ));
    }
    eprintln!("following {pattern:?}; Ctrl-C ends it");
    let same_shards = async {
        while era().await? == first_era {
            tokio::time::sleep(config.source.poll_interval).await;
        }
        bail!("the stream was resharded; run tail again")
    };
    tokio::select! {
        Some(ended) = shards.join_next() => ended?,
        result = same_shards => result,
        () = feeds.run() => Ok(()),
        () = signals.next() => Ok(()),
    }
}

/// Returns when standard output is closed.
async fn show(mut feed: Feed, pattern: String) -> Result<()> {
    let output = Stdout::new(Format::Envelope);
    loop {
        let mut batch = feed.next().await?;
        batch.messages.retain(|message| matches(&pattern, &message.channel));
        match output.send(&batch.messages, &mut Report::new(batch.messages.len())).await {
            Err(Failure::Closed(cause)) if cause == Stdout::NO_READER => return Ok(()),
            result => result?,
        }
    }
}
