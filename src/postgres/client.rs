//! SQL connections to the primary.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Row, RowStream, SimpleQueryMessage, Statement};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::dial::{AlreadySecured, Stream, dial};
use super::target::{Host, Target};
use super::{Fatal, Schema, explain};

/// Notifications only wake the relay early, so those past this many are dropped.
const NOTIFICATIONS: usize = 1024;

/// Makes a backend that is busy or waiting end when its client has gone. Not every platform can.
pub(crate) const DETECT_DISCONNECT: &str =
    "DO $$ BEGIN SET client_connection_check_interval = '1s'; EXCEPTION WHEN OTHERS THEN END $$";

pub(crate) type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Primary,
    /// Any server that answers, since it is only read from.
    Replica,
}

/// The one host of a [`Target`] that was chosen.
#[derive(Clone)]
pub(crate) struct Connector {
    pub(super) target: Arc<Target>,
    pub(super) host: Host,
    pub(crate) schema: Schema,
}

/// A connection. Statements are written with `@schema@`, and prepared on first use.
pub(crate) struct Client {
    pub(crate) raw: tokio_postgres::Client,
    pub(crate) schema: Schema,
    /// The payload of each notification.
    pub(crate) notifications: mpsc::Receiver<String>,
    /// Cancelled when the connection has ended.
    pub(crate) closed: CancellationToken,
    statements: Mutex<HashMap<String, Statement>>,
    driver: AbortOnDropHandle<()>,
}

impl Connector {
    /// Tries the hosts in turn until one takes writes. Sets nothing on the session, so the
    /// connection may be a pooler's.
    pub(crate) async fn find_primary(target: &Target, schema: &Schema) -> Result<(Self, Client)> {
        Self::find(target, schema, Role::Primary).await
    }

    /// Tries the hosts in turn until one will do for `role`.
    pub(crate) async fn find(
        target: &Target,
        schema: &Schema,
        role: Role,
    ) -> Result<(Self, Client)> {
        let (shared, mut causes) = (Arc::new(target.clone()), Vec::new());
        for host in &target.hosts {
            let connector =
                Self { target: shared.clone(), host: host.clone(), schema: schema.clone() };
            let connected = match role {
                Role::Primary => connector.connect_to_primary().await,
                Role::Replica => connector.connect().await,
            };
            match connected {
                Ok(client) => return Ok((connector, client)),
                Err(error) if error.is::<Fatal>() => return Err(error),
                Err(error) => causes.push(explain(&error)),
            }
        }
        Err(anyhow!("{}", causes.join("; ")))
    }

    async fn connect_to_primary(&self) -> Result<Client> {
        let client = self.connect().await?;
        let ask = client.text_row("SELECT current_setting('transaction_read_only'), current_setting('server_version_num')");
        let row = tokio::time::timeout(self.target.connect_timeout, ask).await;
        let row = row.with_context(|| format!("PostgreSQL at {} does not answer", self.host))??;
        ensure!(
            row[0] == "off",
            "PostgreSQL at {} is read-only, and the relay needs the primary",
            self.host
        );
        if row[1].parse::<u32>()? < 140_000 {
            let problem = format!("PostgreSQL at {} is older than version 14", self.host);
            return Err(Fatal::new(problem, "upgrade it").into());
        }
        Ok(client)
    }

    pub(crate) async fn connect(&self) -> Result<Client> {
        dial(&self.target, &self.host, |stream| self.log_in(stream)).await
    }

    async fn log_in(&self, stream: Stream) -> Result<Client> {
        let target = &self.target;
        let mut config = tokio_postgres::Config::new();
        config.user(&target.user).dbname(&target.dbname).application_name(&target.application_name);
        config.channel_binding(target.channel_binding).ssl_negotiation(SslNegotiation::Direct);
        config.ssl_mode(if stream.encrypted { SslMode::Require } else { SslMode::Disable });
        if let Some(password) = target.password(&self.host) {
            config.password(password);
        }
        if let Some(options) = &target.options {
            config.options(options);
        }
        let (raw, mut connection) = config.connect_raw(stream, AlreadySecured).await?;
        let (notify, notifications) = mpsc::channel(NOTIFICATIONS);
        let closed = CancellationToken::new();
        let guard = closed.clone().drop_guard();
        let driver = tokio::spawn(async move {
            let _guard = guard;
            while let Some(Ok(message)) =
                std::future::poll_fn(|cx| connection.poll_message(cx)).await
            {
                if let AsyncMessage::Notification(note) = message {
                    let _ = notify.try_send(note.payload().into());
                }
            }
        });
        let (schema, driver) = (self.schema.clone(), AbortOnDropHandle::new(driver));
        Ok(Client { raw, schema, notifications, closed, statements: Mutex::default(), driver })
    }

    /// Refuses a pooler in transaction mode, where locks, LISTEN and settings would land on other
    /// clients' sessions. Such a pooler gives two idle clients the same backend, or gives one
    /// client different ones.
    pub(crate) async fn require_own_sessions(&self, first: &Client) -> Result<()> {
        let second = self.connect().await?;
        let (clients, mut pids) = ([first, &second], [None, None]);
        for turn in [0, 0, 1, 1, 0, 1, 0] {
            let pid = clients[turn].text_row("SELECT pg_backend_pid()").await?;
            if *pids[turn].get_or_insert_with(|| pid.clone()) != pid || pids[0] == pids[1] {
                return Err(Fatal::new(
                    format!(
                        "{} is a pooler in transaction mode, where session locks do not work",
                        self.host
                    ),
                    "set direct_url under [database] to the address of PostgreSQL itself",
                )
                .into());
            }
        }
        second.close().await;
        Ok(())
    }
}

impl Client {
    /// Overrides whatever the role or the database sets, and makes the server end this session
    /// soon after the relay is frozen or cut off. Every query of ours is an index lookup, however
    /// stale the statistics are.
    pub(crate) async fn configure_session(&self, lease: Duration) -> Result<()> {
        let lease = lease.as_millis();
        self.batch(&format!(
            "SET search_path = pg_catalog, pg_temp; SET default_transaction_isolation = 'read committed';
             SET statement_timeout = 0; SET lock_timeout = {lease}; SET idle_session_timeout = 0;
             SET idle_in_transaction_session_timeout = {lease}; SET tcp_user_timeout = {lease};
             SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2;
             SET synchronous_commit = local; SET jit = off; SET max_parallel_workers_per_gather = 0;
             SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off;
             {DETECT_DISCONNECT}"
        ))
        .await
    }

    pub(crate) async fn batch(&self, sql: &str) -> Result<()> {
        Ok(self.raw.batch_execute(&self.schema.sql(sql)).await?)
    }

    /// The first row as text, with nulls empty, by the simple protocol that every pooler carries.
    pub(crate) async fn text_row(&self, sql: &str) -> Result<Vec<String>> {
        let messages = self.raw.simple_query(&self.schema.sql(sql)).await?;
        let row = messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        let row = row.context("the query returned no row")?;
        Ok((0..row.len()).map(|at| row.get(at).unwrap_or_default().into()).collect())
    }

    /// A query by an unnamed statement, which a pooler carries too.
    pub(crate) async fn ask(
        &self,
        sql: &str,
        params: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>> {
        Ok(self.raw.query_typed(&self.schema.sql(sql), params).await?)
    }

    async fn prepared(&self, sql: &str) -> Result<Statement> {
        let statements = || self.statements.lock();
        if let Some(statement) = statements().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.raw.prepare(&self.schema.sql(sql)).await?;
        statements().insert(sql.into(), statement.clone());
        Ok(statement)
    }

    pub(crate) async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        Ok(self.raw.query(&self.prepared(sql).await?, params).await?)
    }

    pub(super) async fn rows(&self, sql: &str, params: Params<'_>) -> Result<RowStream> {
        Ok(self.raw.query_raw(&self.prepared(sql).await?, params.iter().copied()).await?)
    }

    pub(crate) async fn query_one(&self, sql: &str, params: Params<'_>) -> Result<Row> {
        Ok(self.raw.query_one(&self.prepared(sql).await?, params).await?)
    }

    /// Says goodbye. Dropping instead cuts the socket at once, whatever is under way.
    pub(crate) async fn close(self) {
        drop(self.raw);
        let _ = tokio::time::timeout(Duration::from_secs(1), self.driver).await;
    }
}
