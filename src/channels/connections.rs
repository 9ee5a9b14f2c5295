//! A store's own connections: one to the primary and one to each replica, made on demand.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use tokio::sync::{Mutex, watch};
use tokio_postgres::Row;

use super::listener::Listeners;
use super::postgres::{Params, sealed::Run};
use super::{Access, Error, PgStore, Position, Publication, Subscribe, follow};
use crate::postgres::{Client, Connector, Role, Schema, Target, explain};
use crate::{Config, ConfigError};

const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a replica that could not be reached is passed over.
const REPLICA_REST: Duration = Duration::from_secs(10);

/// The connections of [`PgStore::connect`]. Clones share them.
#[derive(Clone)]
pub struct Connections {
    primary: Arc<Server>,
    replicas: Vec<Arc<Server>>,
    turn: Arc<AtomicUsize>,
    listeners: Arc<Listeners>,
}

pub(super) struct Server {
    target: Target,
    schema: Schema,
    role: Role,
    state: Mutex<(Option<Arc<Client>>, Instant)>,
}

impl Server {
    pub(super) fn new(target: Target, schema: Schema, role: Role) -> Self {
        Self { target, schema, role, state: Mutex::new((None, Instant::now())) }
    }

    async fn client(&self) -> Result<Arc<Client>, Error> {
        let (current, rests_until) = &mut *self.state.lock().await;
        if let Some(client) = current.as_ref().filter(|client| !client.raw.is_closed()) {
            return Ok(client.clone());
        }
        if self.role == Role::Replica && Instant::now() < *rests_until {
            return Err(Error::Unreachable("the replica is down".into()));
        }
        let found = Connector::find(&self.target, &self.schema, self.role).await;
        let client = found.map_err(|error| {
            *rests_until = Instant::now() + REPLICA_REST;
            Error::Unreachable(explain(&error))
        });
        Ok(current.insert(Arc::new(client?.1)).clone())
    }

    /// A write has no time limit, since it may wait for its channel.
    pub(super) async fn query(
        &self,
        sql: &str,
        params: Params<'_>,
        access: Access,
    ) -> Result<Vec<Row>, Error> {
        let client = self.client().await?;
        let limit = if access == Access::Write { Duration::MAX } else { READ_TIMEOUT };
        let result = match tokio::time::timeout(limit, client.raw.query_typed(sql, params)).await {
            Ok(result) => result.map_err(Error::from),
            Err(_) => Err(Error::Unreachable("the database did not answer in 30 s".into())),
        };
        if result.as_ref().is_err_and(Error::is_outage) {
            self.state.lock().await.0.take_if(|current| Arc::ptr_eq(current, &client));
        }
        result
    }
}

#[async_trait]
impl Run for Connections {
    async fn run(&self, sql: &str, params: Params<'_>, access: Access) -> Result<Vec<Row>, Error> {
        if access == Access::Read && !self.replicas.is_empty() {
            let replica =
                &self.replicas[self.turn.fetch_add(1, Ordering::Relaxed) % self.replicas.len()];
            // Any error may be the replica's own: one that lags cannot resume a position that is fine.
            if let Ok(rows) = replica.query(sql, params, access).await {
                return Ok(rows);
            }
        }
        self.primary.query(sql, params, access).await
    }
}

impl PgStore<Connections> {
    /// Connects to the primary that `url` names, in any form that psql takes. Each call is a
    /// transaction of its own, and calls take turns on one connection.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        let target =
            Target::parse(url, &|name| std::env::var(name).ok()).map_err(Error::Invalid)?;
        Self::open(Connections::new(target, &[], &Schema::default())).await
    }

    /// Connects as `[database]` says. `state`, `top` and `history` go to its `replicas` in turn, and
    /// to the primary when one fails.
    pub async fn configured(config: &Config) -> Result<Self, Error> {
        Self::open(
            Connections::configured(config).map_err(|error| Error::Invalid(error.to_string()))?,
        )
        .await
    }

    async fn open(executor: Connections) -> Result<Self, Error> {
        executor.primary().await?;
        Ok(Self { schema: executor.primary.schema.clone(), executor })
    }
}

impl Connections {
    fn new(primary: Target, replicas: &[Target], schema: &Schema) -> Self {
        let server = |target, role| Arc::new(Server::new(target, schema.clone(), role));
        let replicas =
            replicas.iter().map(|target| server(target.clone(), Role::Replica)).collect();
        Self {
            primary: server(primary, Role::Primary),
            replicas,
            turn: Arc::default(),
            listeners: Arc::default(),
        }
    }

    /// Connects when first used.
    pub(crate) fn configured(Config { database, .. }: &Config) -> Result<Self, ConfigError> {
        Ok(Self::new(database.target()?, &database.replica_targets()?, &database.schema))
    }

    pub(crate) async fn primary(&self) -> Result<Arc<Client>, Error> {
        self.primary.client().await
    }

    /// A query with `@schema@` in it.
    pub(crate) async fn read(
        &self,
        sql: &str,
        params: Params<'_>,
        access: Access,
    ) -> Result<Vec<Row>, Error> {
        self.run(&self.primary.schema.sql(sql), params, access).await
    }

    /// Fires when `channel` moves, for as long as the first value is kept.
    pub(crate) fn watch(
        &self,
        channel: &str,
    ) -> (impl Send + Sync + use<>, watch::Receiver<Position>) {
        self.listeners.watch(&self.primary.target, &self.primary.schema, channel)
    }
}

impl Subscribe for PgStore<Connections> {
    fn subscribe(
        &self,
        channel: &str,
        from: Position,
    ) -> BoxStream<'static, Result<Publication, Error>> {
        let Connections { primary, listeners, .. } = &self.executor;
        let (listener, changes) = listeners.watch(&primary.target, &self.schema, channel);
        // A replica may not yet have what the listener saw, and would not be asked again.
        let mut store = self.clone();
        store.executor.replicas.clear();
        follow::follow(store, channel, from, changes, Duration::MAX, listener)
    }
}
