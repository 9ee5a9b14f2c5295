//! One connection to one server, opened when first needed and replaced when it breaks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio_postgres::Row;

use super::error::explain;
use super::login::{Connection, Role};
use super::target::Target;
use crate::error::Error;
use crate::executor::{Access, Params};

const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// After a replica could not be reached, it is skipped for this long.
const REPLICA_RETRY_DELAY: Duration = Duration::from_secs(10);

pub(super) struct Server {
    pub(super) target: Target,
    role: Role,
    state: Mutex<ConnectionState>,
}

struct ConnectionState {
    current: Option<Arc<Connection>>,
    /// A replica is not tried again before this time. The primary always is.
    retry_at: Instant,
}

impl Server {
    pub(super) fn new(target: Target, role: Role) -> Self {
        let state = ConnectionState { current: None, retry_at: Instant::now() };
        Self { target, role, state: Mutex::new(state) }
    }

    pub(super) async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let ConnectionState { current, retry_at } = &mut *self.state.lock().await;
        if let Some(connection) = current.as_ref().filter(|open| !open.raw.is_closed()) {
            return Ok(connection.clone());
        }
        if self.role == Role::Replica && Instant::now() < *retry_at {
            return Err(Error::Unreachable("the replica is down".into()));
        }
        let (_, connection) = Connection::find(&self.target, self.role).await.map_err(|error| {
            *retry_at = Instant::now() + REPLICA_RETRY_DELAY;
            Error::Unreachable(explain(&error))
        })?;
        Ok(current.insert(Arc::new(connection)).clone())
    }

    /// A write has no timeout, since it may have to wait for another transaction that has locked
    /// its channel. After a connection error or a timeout, the next query opens a new connection.
    pub(super) async fn query(
        &self,
        sql: &str,
        params: Params<'_>,
        access: Access,
    ) -> Result<Vec<Row>, Error> {
        let connection = self.connection().await?;
        let limit = if access == Access::Write { Duration::MAX } else { READ_TIMEOUT };
        let result =
            match tokio::time::timeout(limit, connection.raw.query_typed(sql, params)).await {
                Ok(result) => result.map_err(Error::from),
                Err(_) => Err(Error::Unreachable("the database did not answer in 30 s".into())),
            };
        if result.as_ref().is_err_and(Error::is_outage) {
            // Another query may have failed first and already opened a new connection. Keep that one.
            self.state.lock().await.current.take_if(|current| Arc::ptr_eq(current, &connection));
        }
        result
    }
}
