//! The few connections that all reads and maintenance share.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_postgres::Row;
use tokio_util::sync::CancellationToken;

use super::client::Params;
use super::{Client, Connector};

/// A proxy can keep a dead connection open for ever, so no wait is endless.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
const LONG_PATIENCE: Duration = Duration::from_secs(3600);

const LARGE_ROW: usize = 2 << 20;

/// Connections to the very server that holds this process's locks.
///
/// A server that restarted or took over may have gone back in time, and a cursor in memory must
/// never be used on it. So the lock connection holds a random advisory key, and a new connection
/// joins only if it finds that key taken.
pub(crate) struct Pool {
    pub(crate) connector: Connector,
    pub(crate) lease: Duration,
    witness: i64,
    /// Cancelled on meeting another server.
    session: CancellationToken,
    idle: Mutex<Vec<Client>>,
    slots: Semaphore,
}

/// A connection on loan. It is closed unless it is handed back, since it may be in mid-statement.
pub(crate) struct Loan<'a> {
    pub(crate) client: Client,
    pool: &'a Pool,
    _slot: SemaphorePermit<'a>,
}

impl Pool {
    /// A pool of at most `size` connections to the server of `locks`.
    pub(crate) async fn beside(
        locks: &Client,
        connector: Connector,
        size: usize,
        lease: Duration,
        session: CancellationToken,
    ) -> Result<Self> {
        let witness = fastrand::i64(..);
        locks.query("SELECT pg_advisory_lock($1)", &[&witness]).await?;
        Ok(Self {
            connector,
            lease,
            witness,
            session,
            idle: Mutex::default(),
            slots: Semaphore::new(size),
        })
    }

    /// Whether a session sees the lock connection's key: a query that answers `t` or `f`.
    pub(crate) fn witness_query(&self) -> String {
        format!("SELECT NOT pg_try_advisory_xact_lock_shared({})", self.witness)
    }

    /// A connection outside the pool's count.
    pub(crate) async fn connect(&self) -> Result<Client> {
        let client = self.connector.connect().await?;
        let same_server = within(PATIENCE, async {
            client.configure_session(self.lease).await?;
            Ok(client.text_row(&self.witness_query()).await? == ["t"])
        });
        let same_server = same_server.await?;
        if !same_server {
            self.session.cancel();
        }
        ensure!(same_server, "the server no longer has this relay's locks");
        Ok(client)
    }

    pub(crate) async fn borrow(&self) -> Result<Loan<'_>> {
        let _slot = self.slots.acquire().await?;
        let idle = std::iter::from_fn(|| self.idle().pop()).find(|client| !client.raw.is_closed());
        let client = match idle {
            Some(client) => client,
            None => self.connect().await?,
        };
        Ok(Loan { client, pool: self, _slot })
    }

    /// Passes each row to `take` as it arrives, while it is still in the processor's cache.
    pub(crate) async fn for_each(
        &self,
        patience: Duration,
        sql: &str,
        params: Params<'_>,
        mut take: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let loan = self.borrow().await?;
        let (mut largest, mut abandoned) = (0, false);
        let read = async {
            let mut rows = pin!(loan.client.rows(sql, params).await?);
            while let Some(row) = rows.try_next().await? {
                largest = largest.max(row.raw_size_bytes());
                take(row).inspect_err(|_| abandoned = true)?;
            }
            Ok(())
        };
        let result = within(patience, async { Ok(read.await) }).await?;
        // A connection keeps a buffer as large as the largest row that it has read.
        match largest > LARGE_ROW {
            _ if abandoned => drop(loan),
            true => loan.client.close().await,
            false => loan.hand_back(),
        }
        result
    }

    async fn collect(&self, patience: Duration, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        let take = |row| {
            rows.push(row);
            Ok(())
        };
        self.for_each(patience, sql, params, take).await?;
        Ok(rows)
    }

    pub(crate) async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        self.collect(PATIENCE, sql, params).await
    }

    /// For a statement that may scan a large table, or whose commit may wait for a standby.
    pub(crate) async fn query_slow(&self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.collect(LONG_PATIENCE, sql, params).await?.pop().context("the query returned no row")
    }

    pub(crate) async fn query_one(&self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.query(sql, params).await?.pop().context("the query returned no row")
    }

    pub(crate) async fn close(&self) {
        let idle = std::mem::take(&mut *self.idle());
        futures_util::future::join_all(idle.into_iter().map(Client::close)).await;
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Client>> {
        self.idle.lock()
    }
}

impl Loan<'_> {
    pub(crate) fn hand_back(self) {
        self.pool.idle().push(self.client);
    }
}

pub(crate) async fn within<T>(
    patience: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let result = tokio::time::timeout(patience, work).await.ok();
    result.with_context(|| format!("the database did not answer in {patience:?}"))?
}
