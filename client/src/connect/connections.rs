//! The store that has its own connections: one to the primary, one to each replica and one for the
//! listener. Each is opened when first needed.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use tokio_postgres::Row;

use super::listener::Listeners;
use super::login::Role;
use super::server::Server;
use super::target::Target;
use crate::error::Error;
use crate::executor::{Access, Params, Run};
use crate::pg_store::PgStore;
use crate::reply::{Message, Position};
use crate::schema::Schema;
use crate::store::Subscribe;
use crate::subscription;
use crate::wakeups::Wakeups;

/// The connections of a store made by [`PgStore::connect`]. Clones share them.
#[derive(Clone)]
pub struct Connections {
    primary: Arc<Server>,
    replicas: Vec<Arc<Server>>,
    schema: Schema,
    next_replica: Arc<AtomicUsize>,
    listeners: Arc<Listeners>,
}

/// The relay's `Config`, which this crate cannot name because the relay depends on this crate.
pub trait DatabaseConfig {
    /// Connections to the configured servers. None is opened yet.
    fn connections(&self) -> Result<Connections, Error>;
}

/// Lets a caller pass `&Arc<Config>` and the like, as it could to a parameter of type `&Config`.
impl<T: Deref<Target: DatabaseConfig>> DatabaseConfig for T {
    fn connections(&self) -> Result<Connections, Error> {
        self.deref().connections()
    }
}

#[async_trait]
impl Run for Connections {
    async fn run(&self, sql: &str, params: Params<'_>, access: Access) -> Result<Vec<Row>, Error> {
        if access == Access::Read && !self.replicas.is_empty() {
            let replica = &self.replicas
                [self.next_replica.fetch_add(1, Ordering::Relaxed) % self.replicas.len()];
            // After any error, ask the primary. Even "cannot resume" may only mean that the replica
            // lags behind the caller's position.
            if let Ok(rows) = replica.query(sql, params, access).await {
                return Ok(rows);
            }
        }
        self.primary.query(sql, params, access).await
    }
}

impl PgStore<Connections> {
    /// Connects to the primary at `url`, which can be any connection string that psql accepts.
    ///
    /// Each call on the store is its own transaction. All calls share one connection, so they run
    /// one after another.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        let target =
            Target::parse(url, &|name| std::env::var(name).ok()).map_err(Error::Invalid)?;
        Self::open(Connections::new(target, &[], &Schema::default())).await
    }

    /// Connects with the `[database]` settings of a `pgcourier::Config`, or of a smart pointer to one.
    ///
    /// `state`, `top` and `history` go to the configured `replicas`, round-robin. If a replica fails,
    /// the call is repeated on the primary.
    pub async fn configured(config: &impl DatabaseConfig) -> Result<Self, Error> {
        Self::open(config.connections()?).await
    }

    async fn open(executor: Connections) -> Result<Self, Error> {
        executor.primary.connection().await?;
        Ok(Self { schema: executor.schema.clone(), executor })
    }
}

/// For the relay. These are not part of the API.
#[doc(hidden)]
impl Connections {
    /// Opens no connection yet.
    pub fn new(primary: Target, replicas: &[Target], schema: &Schema) -> Self {
        let server = |target, role| Arc::new(Server::new(target, role));
        let replicas =
            replicas.iter().map(|target| server(target.clone(), Role::Replica)).collect();
        Self {
            primary: server(primary, Role::Primary),
            replicas,
            schema: schema.clone(),
            next_replica: Arc::default(),
            listeners: Arc::default(),
        }
    }

    /// Runs a query, with the schema's name in place of `@schema@`.
    pub async fn read(
        &self,
        sql: &str,
        params: Params<'_>,
        access: Access,
    ) -> Result<Vec<Row>, Error> {
        self.run(&self.schema.sql(sql), params, access).await
    }

    /// Wakeups for whenever the position of `channel` changes on the primary.
    pub fn watch(&self, channel: &str) -> Wakeups {
        self.listeners.watch(&self.primary.target, &self.schema, channel)
    }
}

impl Subscribe for PgStore<Connections> {
    fn subscribe(
        &self,
        channel: &str,
        from: Position,
    ) -> BoxStream<'static, Result<Message, Error>> {
        let Connections { primary, listeners, .. } = &self.executor;
        let wakeups = listeners.watch(&primary.target, &self.schema, channel);
        // Read from the primary only. If the listener saw offset 8 and a replica still ended at 7,
        // the subscriber would find nothing there, and wait for a wakeup that has already been sent.
        let mut store = self.clone();
        store.executor.replicas.clear();
        subscription::subscribe(store, channel, from, wakeups)
    }
}
