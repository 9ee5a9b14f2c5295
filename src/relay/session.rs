//! Everything that lives as long as the lock connection. When that is lost, all of it is dropped,
//! and the next session trusts nothing but the database.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::shard;
use crate::config::{Config, Start};
use crate::delivery::{Post, SinkState};
use crate::feed::{Sources, check_logical};
use crate::leadership::{Job, Locks, elect};
use crate::metrics::Metrics;
use crate::postgres::{Connector, Pool, migrate};
use crate::{maintenance, timers};

const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Session {
    locks: Arc<Locks>,
    pool: Arc<Pool>,
    /// Cancelled when a new connection finds that the server no longer has our locks.
    disowned: CancellationToken,
    installation: Uuid,
    shards: usize,
}

impl Session {
    /// On the `first`, a server that cannot do logical mode is an error. Later, as after a
    /// failover, the relay polls instead.
    pub(super) async fn open(config: &Config, first: bool) -> Result<Self> {
        let (database, disowned) = (&config.database, CancellationToken::new());
        let (connector, client) =
            Connector::find_primary(database.target()?, &database.schema).await?;
        let setup = async {
            connector.require_own_sessions(&client).await?;

            match database.migrate {
                true => migrate::apply(&client, database.shards).await?,
                false => migrate::check(&client).await?,
            };
            client.settle_in(config.lease).await?;
            crate::store::settings::store(&client, config).await?;
            // The lock connection, the watcher's and the walsender's are not in the pool.
            let size = database.max_connections - 2 - usize::from(config.source.logical);
            Pool::beside(&client, connector, size, config.lease, disowned.clone()).await
        };
        let pool = tokio::time::timeout(SETUP_TIMEOUT, setup)
            .await
            .context("the database does not answer")??;
        if config.source.logical && first {
            check_logical(&pool).await?;
        }
        let sql = "SELECT id, @schema@.shard_count(), @schema@.note_whereabouts(), @schema@.follows_failover() FROM @schema@.installation";
        let found = pool.query_one(sql, &[]).await?;
        if found.get(2) {
            tracing::warn!(
                epochs_rotated = found.get::<_, bool>(3),
                "the database has failed over or was restored"
            );
        }
        register(&pool, config).await?;
        let (installation, shards) = (found.get(0), found.get::<_, i32>(1) as usize);
        Ok(Self {
            locks: Locks::new(client, config.lease).await?,
            pool: Arc::new(pool),
            disowned,
            installation,
            shards,
        })
    }

    pub(super) async fn run(
        self,
        config: &Config,
        sinks: &[Arc<SinkState>],
        metrics: &Arc<Metrics>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let Self { locks, pool, disowned, installation, shards } = self;
        let sources = Arc::new(Sources::new(pool.clone(), config.source, shards));
        let (running, metrics) = (sources.clone(), metrics.clone());
        let background =
            async move { tokio::join!(running.run(), timers::run(&running.pool, &metrics)) };
        let _background = AbortOnDropHandle::new(tokio::spawn(background));
        let names: Vec<_> = sinks.iter().map(|sink| sink.config.name.clone()).collect();
        tracing::info!(sinks = ?names, shards, schema = config.database.schema.name(), "relaying");
        let election = elect(&locks, &names, shards, stop, |job| match job {
            Job::Lead { sink, lock, drain } => {
                let post = Post {
                    sink: sinks[sink].clone(),
                    lock,
                    pool: pool.clone(),
                    installation,
                    drain,
                    stopped_by: 0.into(),
                };
                Box::pin(shard::lead(post, sources.clone(), config.drain_timeout))
            }
            Job::Maintain => {
                let pool = pool.clone();
                Box::pin(async move {
                    maintenance::run(&pool).await;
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

/// Gives new sinks their cursors. Finding a start in a large stream may take a while.
async fn register(pool: &Pool, config: &Config) -> Result<()> {
    let loan = pool.borrow().await?;
    for sink in &config.sinks {
        let start = match sink.start {
            Start::Earliest => None,
            Start::Latest => Some("infinity".into()),
            Start::At(time) => Some(time.to_string()),
        };
        let sql = "SELECT @schema@.register_sink($1, $2, $3::text::timestamptz)::text";
        loan.client.query(sql, &[&sink.name, &sink.ephemeral, &start]).await?;
    }
    loan.hand_back();
    Ok(())
}
