//! Everything that lives as long as the lock connection.
//!
//! When that connection is lost, all of it is dropped. The next session starts from what the database
//! has stored, and keeps nothing from memory.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::watch::{Receiver, Sender};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::admission::{Admission, Occasion};
use super::identity::{self, ClaimGuard, SessionIdentity};
use super::reload::{self, Loaded};
use super::running::{Running, Setup, Sinks, for_each_sink, names};
use super::shard_store::PostgresShard;
use super::{audit, restore};
use crate::capture::declared::watch;
use crate::delivery::{self, ShardContext};
use crate::feed::{Feeds, check_logical};
use crate::leadership::{Job, Locks, elect};
use crate::postgres::{Connector, Pool, migrate};
use crate::source;
use crate::store::installation::{self, ShardMap};
use crate::store::settings;
use crate::tasks::Task;
use crate::tick::Ticks;
use crate::{capture, erasures, maintenance, timers};

const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Session<'a> {
    running: &'a Running,
    locks: Arc<Locks>,
    feeds: Arc<Feeds>,
    /// Cancelled when a new connection finds that the server no longer has our locks.
    server_changed: CancellationToken,
    declared_captures: Task,
    /// The names of the `[captures.NAME]` that this task applies.
    sections: Sender<Vec<String>>,
    installation: Uuid,
    shards: ShardMap,
}

impl<'a> Session<'a> {
    /// In the first session, a server that cannot do logical mode is an error. In later ones, as
    /// after a failover, the relay polls instead.
    pub(super) async fn open(
        running: &'a Running,
        setup: &Setup,
        occasion: Occasion,
    ) -> Result<Self> {
        let (config, first) = (&*setup.config, occasion == Occasion::Start);
        let (database, lease) = (&config.database, config.relay.lease);
        let server_changed = CancellationToken::new();
        let (connector, client) =
            Connector::find_primary(&database.target()?, &database.schema).await?;
        let prepare = async {
            connector.require_own_sessions(&client).await?;
            restore::require_finished(&client, first, database.migrate).await?;
            match database.migrate {
                true => migrate::apply(&client, database.shards).await?,
                false => migrate::check(&client).await?,
            };
            let source = source::open(&client, &config.source).await?;
            client.configure_session(lease).await?;
            settings::store(&client, config).await?;
            // The lock connection, the watcher's and the walsender's are not in the pool.
            let size = database.max_connections - 2 - usize::from(config.source.is_logical());
            let pool =
                Pool::beside(&client, connector, size, lease, server_changed.clone()).await?;
            // The pool now expects these tables, which a restore may have made since the first look.
            restore::require_finished(&client, first, false).await?;
            anyhow::Ok((Arc::new(pool), source))
        };
        let (pool, source) = tokio::time::timeout(SETUP_TIMEOUT, prepare)
            .await
            .context("the database does not answer")??;
        if config.source.is_logical() && first {
            check_logical(&pool, &*source).await?;
        }
        identity::settle(&pool).await?;
        let installation = installation::load(&pool).await?;
        if installation.moved {
            tracing::warn!(
                epochs_rotated = installation.rotates_epochs,
                "the database has failed over or was restored"
            );
        }
        let shards = source.shard_map(&pool, installation.shard_map).await?;
        Admission { running, client: &client, pool: &pool, source: &*source, shards: shards.ever }
            .admit(setup, occasion)
            .await?;
        let sections = Sender::new(reload::section_names(config));
        Ok(Self {
            declared_captures: watch::start(pool.clone(), sections.subscribe()).await,
            sections,
            running,
            locks: Locks::new(client, lease).await?,
            feeds: Arc::new(Feeds::new(pool, source, (&config.source).into(), shards.ever)),
            server_changed,
            installation: installation.id,
            shards,
        })
    }

    /// Returns, with every shard drained, when `stop` is cancelled or the shards, the id or the relay's
    /// role have changed.
    pub(super) async fn run(
        self,
        loaded: Receiver<Loaded>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let Self { running, locks, feeds, server_changed, installation, shards, .. } = self;
        let mut declared_captures = self.declared_captures;
        let (setup, stop) = (running.current(), stop.child_token());
        let schema = setup.config.database.schema.name();
        tracing::info!(sinks = ?setup.names(), shards = shards.in_use, schema, "relaying");
        let drain_timeout = setup.config.relay.drain_timeout;
        // It would keep a sink's connections open after a reload has replaced the sink.
        drop(setup);
        let identity =
            SessionIdentity { id: installation, pool: feeds.pool.clone(), restart: stop.clone() };
        // It is woken for nearly every message, so it shares its task with nothing.
        let mut watcher = Task::spawn("the task that watches the stream", {
            let feeds = feeds.clone();
            async move { feeds.run().await }
        });
        let mut background = Task::spawn("the task that runs timers and checks", {
            let (feeds, stop, sinks) = (feeds.clone(), stop.clone(), running.sinks.subscribe());
            let identity = identity.clone();
            async move {
                let audit =
                    for_each_sink(sinks.clone(), |sink| audit::run(feeds.pool.clone(), sink));
                let monitor = async {
                    monitor(&feeds, sinks, shards.ever).await;
                    stop.cancel();
                };
                tokio::join!(timers::run(&feeds.pool), monitor, audit, identity.watch());
            }
        });
        let reloads = async {
            reload::apply(running, loaded, (&locks, &feeds, shards.ever), &self.sections).await;
            stop.cancel();
            std::future::pending().await
        };
        let election = elect(&locks, running.sinks.subscribe(), shards, &stop, |job| match job {
            Job::Lead { sink, lock, drain } => {
                let store = PostgresShard {
                    lock,
                    feeds: feeds.clone(),
                    budget: sink.budget.clone(),
                    claims: ClaimGuard::new(identity.clone()),
                };
                Box::pin(delivery::lead(ShardContext {
                    sink,
                    shard: store.lock.shard,
                    installation,
                    dead_letters: Box::new(store.dead_letters()),
                    store: Arc::new(store),
                    batch_size: feeds.settings.batch_size,
                    ticks: Ticks::shared(),
                    drain,
                    drain_timeout,
                }))
            }
            Job::Retire(sink) => {
                let pool = feeds.pool.clone();
                Box::pin(async move {
                    audit::finish(&pool, &[sink]).await;
                    Ok(())
                })
            }
            Job::Maintain => {
                let (pool, metrics) = (feeds.pool.clone(), running.metrics.clone());
                Box::pin(async move {
                    tokio::join!(
                        maintenance::run(&pool, &metrics),
                        erasures::run(&pool),
                        capture::run(&pool)
                    );
                    Ok(())
                })
            }
        });
        tokio::select! {
            result = election => result?,
            never = reloads => never,
            error = watcher.failure() => return Err(error),
            error = background.failure() => return Err(error),
            error = declared_captures.failure() => return Err(error),
            error = locks.lost() => return Err(error),
            () = server_changed.cancelled() => bail!("the server no longer has this relay's locks"),
        }
        drop(declared_captures);
        audit::finish(&feeds.pool, &running.current().sinks).await;
        feeds.pool.close().await;
        Ok(())
    }
}

/// Returns if the source no longer has `shards` shards.
async fn monitor(feeds: &Feeds, mut sinks: Receiver<Sinks>, shards: usize) {
    loop {
        let names = names(&sinks.borrow_and_update());
        tokio::select! {
            () = feeds.source.monitor(&feeds.pool, &names, shards) => return,
            Ok(()) = sinks.changed() => {}
        }
    }
}
