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

/// A proxy can keep a dead connection open for ever, so every query has a time limit.
pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const SLOW_QUERY_TIMEOUT: Duration = Duration::from_secs(3600);

const LARGE_ROW: usize = 2 << 20;

/// Connections to the same running server that holds this process's locks.
///
/// After a restart or a failover, the same address can lead to a server that has lost its latest
/// commits. Suppose our cursor in memory is at 100 and that server is at 90. Reading from it would
/// skip the next ten messages, which get the numbers 91 to 100 again. So the lock connection holds
/// an advisory lock with a random key, the *session token*, and a new connection is used only if it
/// finds that lock taken.
///
/// A restore can do the same to a server that keeps running. So every connection is also told which
/// tables the lock connection began with; see `migrations/definitions/identity.sql`.
pub(crate) struct Pool {
    pub(crate) connector: Connector,
    pub(crate) lease: Duration,
    session_token: i64,
    /// The statement that tells a connection which tables to expect.
    expect_tables: String,
    /// Cancelled when a new connection does not find the session token.
    session: CancellationToken,
    idle: Mutex<Vec<Client>>,
    slots: Semaphore,
}

/// A borrowed connection. If it is dropped rather than handed back, it is closed, since it may be in
/// the middle of a statement.
pub(crate) struct PooledConnection<'a> {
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
        let session_token = fastrand::i64(..);
        locks.query("SELECT pg_advisory_lock($1)", &[&session_token]).await?;
        let version = locks.text_row("SELECT @schema@.tables_version()").await?.remove(0);
        ensure!(!version.is_empty(), "the schema's tables are gone");
        let expect_tables = format!("SET pgcourier.tables_version = '{version}'");
        locks.batch(&expect_tables).await?;
        Ok(Self {
            connector,
            lease,
            session_token,
            expect_tables,
            session,
            idle: Mutex::default(),
            slots: Semaphore::new(size),
        })
    }

    /// A query that answers `t` if its session sees the session token, and `f` otherwise.
    pub(crate) fn session_token_query(&self) -> String {
        format!("SELECT NOT pg_try_advisory_xact_lock_shared({})", self.session_token)
    }

    /// A connection of the caller's own, which does not count towards the pool's size.
    pub(crate) async fn connect(&self) -> Result<Client> {
        let client = self.connector.connect().await?;
        let same_server = within(QUERY_TIMEOUT, async {
            client.configure_session(self.lease).await?;
            client.batch(&self.expect_tables).await?;
            Ok(client.text_row(&self.session_token_query()).await? == ["t"])
        });
        let same_server = same_server.await?;
        if !same_server {
            self.session.cancel();
        }
        ensure!(same_server, "the server no longer has this relay's locks");
        Ok(client)
    }

    pub(crate) async fn borrow(&self) -> Result<PooledConnection<'_>> {
        let _slot = self.slots.acquire().await?;
        let idle = std::iter::from_fn(|| self.idle().pop()).find(|client| !client.raw.is_closed());
        let client = match idle {
            Some(client) => client,
            None => self.connect().await?,
        };
        Ok(PooledConnection { client, pool: self, _slot })
    }

    /// Passes each row to `take` as it arrives, while it is still in the processor's cache.
    pub(crate) async fn for_each(
        &self,
        timeout: Duration,
        sql: &str,
        params: Params<'_>,
        mut take: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let pooled = self.borrow().await?;
        let (mut largest, mut abandoned) = (0, false);
        let read = async {
            let mut rows = pin!(pooled.client.rows(sql, params).await?);
            while let Some(row) = rows.try_next().await? {
                largest = largest.max(row.raw_size_bytes());
                take(row).inspect_err(|_| abandoned = true)?;
            }
            Ok(())
        };
        let result = within(timeout, async { Ok(read.await) }).await?;
        // A connection keeps a buffer as large as the largest row that it has read.
        match largest > LARGE_ROW {
            _ if abandoned => drop(pooled),
            true => pooled.client.close().await,
            false => pooled.hand_back(),
        }
        result
    }

    async fn collect(&self, timeout: Duration, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        let take = |row| {
            rows.push(row);
            Ok(())
        };
        self.for_each(timeout, sql, params, take).await?;
        Ok(rows)
    }

    pub(crate) async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        self.collect(QUERY_TIMEOUT, sql, params).await
    }

    /// For a statement that may scan a large table, or whose commit may wait for a standby.
    pub(crate) async fn query_slow(&self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.collect(SLOW_QUERY_TIMEOUT, sql, params)
            .await?
            .pop()
            .context("the query returned no row")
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

impl PooledConnection<'_> {
    pub(crate) fn hand_back(self) {
        self.pool.idle().push(self.client);
    }
}

pub(crate) async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let result = tokio::time::timeout(timeout, work).await.ok();
    result.with_context(|| format!("the database did not answer in {timeout:?}"))?
}
