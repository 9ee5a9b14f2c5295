//! Everything that lives as long as the lock connection. When that is lost, all of it is dropped,
//! and the next session trusts nothing but the database.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::shard;
use crate::config::Config;
use crate::delivery::{ShardContext, SinkState};
use crate::feed::{Feeds, check_logical};
use crate::leadership::{Job, Locks, Shards, elect};
use crate::metrics::Metrics;
use crate::postgres::{Connector, Fatal, Pool, migrate};
use crate::registry::BuiltSink;
use crate::store::Layout;
use crate::{capture, maintenance, timers};

const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

const FACTS: &str = "
    SELECT id, @schema@.shard_count(), @schema@.shards_ever(), @schema@.era(), @schema@.note_whereabouts() AS moved,
           @schema@.follows_failover()
    FROM @schema@.installation";

pub(super) struct Session {
    locks: Arc<Locks>,
    pool: Arc<Pool>,
    /// Cancelled when a new connection finds that the server no longer has our locks.
    disowned: CancellationToken,
    installation: Uuid,
    layout: Layout,
    shards: Shards,
    /// Whether Centrifugo's table had no rows.
    was_empty: bool,
}

impl Session {
    /// On the `first`, a server that cannot do logical mode is an error. Later, as after a
    /// failover, the relay polls instead.
    pub(super) async fn open(config: &Config, sinks: &[BuiltSink], first: bool) -> Result<Self> {
        let database = &config.database;
        let disowned = CancellationToken::new();
        let (connector, client) =
            Connector::find_primary(&database.target()?, &database.schema).await?;
        let setup = async {
            connector.require_own_sessions(&client).await?;
            match database.migrate {
                true => migrate::apply(&client, database.shards).await?,
                false => migrate::check(&client).await?,
            };
            let layout = Layout::find(&client, config.source.centrifugo_table()).await?;
            client.configure_session(config.relay.lease).await?;
            crate::store::settings::store(&client, config).await?;
            // The lock connection, the watcher's and the walsender's are not in the pool.
            let size = database.max_connections - 2 - usize::from(config.source.is_logical());
            anyhow::Ok((
                Pool::beside(&client, connector, size, config.relay.lease, disowned.clone())
                    .await?,
                layout,
            ))
        };
        let (pool, layout) = tokio::time::timeout(SETUP_TIMEOUT, setup)
            .await
            .context("the database does not answer")??;
        if config.source.is_logical() && first {
            check_logical(&pool, &layout).await?;
        }
        let found = pool.query_one(FACTS, &[]).await?;
        if found.get("moved") {
            tracing::warn!(
                epochs_rotated = found.get::<_, bool>("follows_failover"),
                "the database has failed over or was restored"
            );
        }
        let count = |column: &str| found.get::<_, i32>(column) as usize;
        let mut shards = Shards {
            in_use: count("shard_count"),
            ever: count("shards_ever"),
            era: found.get("era"),
        };
        if let Some(table) = layout.centrifugo() {
            shards.in_use = table.shards(&pool).await?;
            shards.ever = shards.in_use;
        }
        register(&pool, sinks, &layout, shards.ever).await?;
        let was_empty = match layout.centrifugo() {
            Some(table) => table.audit(&pool, &names(sinks), false).await?,
            None => false,
        };
        let locks = Locks::new(client, config.relay.lease).await?;
        Ok(Self {
            locks,
            pool: Arc::new(pool),
            disowned,
            installation: found.get("id"),
            layout,
            shards,
            was_empty,
        })
    }

    /// Returns, with every shard drained, when `stop` is cancelled or the shards have changed.
    pub(super) async fn run(
        self,
        config: &Config,
        sinks: &[Arc<SinkState>],
        metrics: &Arc<Metrics>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let Self { locks, pool, disowned, installation, layout, shards, was_empty } = self;
        let feeds =
            Arc::new(Feeds::new(pool.clone(), layout, (&config.source).into(), shards.ever));
        let built = Vec::from_iter(sinks.iter().map(|sink| sink.config.clone()));
        let (names, stop) = (names(&built), stop.child_token());
        tracing::info!(sinks = ?names, shards = shards.in_use, schema = config.database.schema.name(), "relaying");
        let background = {
            let (feeds, metrics, stop) = (feeds.clone(), metrics.clone(), stop.clone());
            async move {
                let foreign = async {
                    if let Some(table) = feeds.layout.centrifugo() {
                        table.watch(&feeds.pool, &names, shards.ever, was_empty).await;
                        stop.cancel();
                    }
                };
                tokio::join!(feeds.run(), timers::run(&feeds.pool, &metrics), foreign)
            }
        };
        let _background = AbortOnDropHandle::new(tokio::spawn(background));
        let election = elect(&locks, &built, shards, &stop, |job| match job {
            Job::Lead { sink, lock, drain } => {
                let (sink, feeds) = (sinks[sink].clone(), feeds.clone());
                let (stopped_by, at_stake) = Default::default();
                let post =
                    ShardContext { sink, lock, feeds, installation, drain, stopped_by, at_stake };
                Box::pin(shard::lead(post, config.relay.drain_timeout))
            }
            Job::Maintain => {
                let (pool, metrics) = (pool.clone(), metrics.clone());
                Box::pin(async move {
                    tokio::join!(maintenance::run(&pool, &metrics), capture::run(&pool));
                    Ok(())
                })
            }
        });
        tokio::select! {
            result = election => result?,
            error = locks.lost() => return Err(error),
            () = disowned.cancelled() => bail!("the server no longer has this relay's locks"),
        }
        pool.close().await;
        Ok(())
    }
}

fn names(sinks: &[BuiltSink]) -> Vec<String> {
    sinks.iter().map(|sink| sink.name.clone()).collect()
}

/// Gives new sinks their cursors. Finding a start in a large stream may take a while.
async fn register(pool: &Pool, sinks: &[BuiltSink], layout: &Layout, shards: usize) -> Result<()> {
    let source = layout.centrifugo().map(|table| table.table.as_str());
    for sink in sinks {
        let starts = match layout.centrifugo() {
            Some(table) => table.starts(pool, shards, &sink.name, sink.start).await?,
            None => Vec::new(),
        };
        let sql = "SELECT @schema@.register_sink($1, $2, $3::text::timestamptz, $4, $5)";
        let row = pool
            .query_slow(sql, &[&sink.name, &sink.ephemeral, &sink.start.as_sql(), &source, &starts])
            .await?;
        let stored: Option<&str> = row.get(0);
        if stored != source {
            bail!(Fatal::new(
                format!(
                    "sink {} has its cursor in {}",
                    sink.name,
                    stored.unwrap_or("pgcourier's own stream")
                ),
                format!("give this one another name, or run pgcourier sinks remove {}", sink.name)
            ));
        }
    }
    Ok(())
}
