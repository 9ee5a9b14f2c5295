//! Connecting to a single Redis server, to the master that Sentinel names, or to a cluster.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, ConnectionInfo,
    IntoConnectionInfo, Pipeline, RedisConnectionInfo, RedisError, RedisFuture, RedisResult,
    TlsCertificates, TlsMode, Value,
};

use super::settings::{Settings, Topology};
use crate::shared_connection::SharedConnection;
use crate::{Failure, InvalidSetting, Rejection};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
/// Redis's default `proto-max-bulk-len`. Assumed when the Redis user may not read the setting.
const DEFAULT_MAX_BULK: usize = 512 << 20;

/// A Redis deployment and the connection to it.
pub(super) struct Server {
    pub(super) settings: Settings,
    nodes: Vec<ConnectionInfo>,
    shared: SharedConnection<Connection>,
}

pub(super) struct Connection {
    transport: Transport,
    max_bulk: usize,
}

#[derive(Clone)]
pub(super) enum Transport {
    Node(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Server {
    pub(super) fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        settings.tls.prepare()?;
        let invalid = |problem, hint| InvalidSetting::new("url", problem, hint);
        let nodes: RedisResult<Vec<_>> =
            settings.urls.iter().map(|url| url.as_str().into_connection_info()).collect();
        let nodes = nodes.ok().filter(|nodes| !nodes.is_empty()).ok_or_else(|| {
            invalid(
                "not a Redis URL",
                "write redis://[user:password@]host[:port][/db], or rediss:// for TLS",
            )
        })?;
        if settings.topology == Topology::Single && nodes.len() > 1 {
            return Err(invalid(
                "several URLs for one server",
                "set cluster = true or sentinel_master",
            ));
        }
        if settings.tls.is_set() && !nodes.iter().all(uses_tls) {
            return Err(invalid(
                "certificates are set but the URL asks for no TLS",
                "start it with rediss://",
            ));
        }
        Ok(Self { settings, nodes, shared: SharedConnection::default() })
    }

    pub(super) async fn connection(&self) -> Result<Arc<Connection>, Failure> {
        let connect = async {
            let attempt = tokio::time::timeout(2 * CONNECT_TIMEOUT, self.connect()).await;
            let attempt =
                attempt.unwrap_or_else(|elapsed| Err(std::io::Error::from(elapsed).into()));
            attempt.map_err(|error| self.failure(&error))
        };
        self.shared.get(connect).await
    }

    /// Discards the connection after `error`, and returns the failure to report. Any error is
    /// reason enough: after a timeout the connection's state is unknown, and `READONLY` means that
    /// another server is now the master.
    pub(super) fn discard_after(
        &self,
        connection: &Arc<Connection>,
        error: &RedisError,
    ) -> Failure {
        self.shared.discard(connection);
        self.failure(error)
    }

    fn failure(&self, error: &RedisError) -> Failure {
        let text = error.to_string();
        // The error for an unknown command quotes its arguments, which could be a payload.
        let text = text.split(", with args").next().unwrap_or_default();
        let text: String = text.chars().take(300).collect();
        Failure::Unavailable(format!("Redis at {}: {text}", self.nodes[0].addr()))
    }

    async fn connect(&self) -> RedisResult<Connection> {
        let certificates = self.certificates()?;
        let mut transport = match &self.settings.topology {
            Topology::Single => open(&self.client(certificates)?).await?,
            Topology::Sentinel(master) => open(&self.master(master, certificates).await?).await?,
            Topology::Cluster => self.cluster(certificates).await?,
        };
        let mut config_get = redis::cmd("CONFIG");
        config_get.arg("GET").arg("proto-max-bulk-len");
        let max_bulk = match config_get
            .query_async::<std::collections::HashMap<String, usize>>(&mut transport)
            .await
        {
            Ok(found) => found.into_values().next(),
            Err(error) if error.is_io_error() || error.code() == Some("NOAUTH") => {
                return Err(error);
            }
            Err(_) => None,
        };
        Ok(Connection { transport, max_bulk: max_bulk.unwrap_or(DEFAULT_MAX_BULK) })
    }

    /// The first URL's login, overridden by `username` and `password`.
    fn login(&self) -> RedisConnectionInfo {
        let mut login = self.nodes[0].redis_settings().clone();
        if let Some(username) = &self.settings.username {
            login = login.set_username(username);
        }
        if let Some(password) = &self.settings.password {
            login = login.set_password(password);
        }
        login
    }

    fn client(&self, certificates: Option<TlsCertificates>) -> RedisResult<Client> {
        let node = self.nodes[0].clone().set_redis_settings(self.login()).set_tcp_settings(tcp());
        match certificates {
            Some(certificates) => Client::build_with_tls(node, certificates),
            None => Client::open(node),
        }
    }

    async fn master(
        &self,
        name: &str,
        certificates: Option<TlsCertificates>,
    ) -> RedisResult<Client> {
        let addresses = self.nodes.iter().map(|node| node.addr().clone());
        let (sentinel, master) = (self.nodes[0].redis_settings(), self.login());
        let mut builder = SentinelClientBuilder::new(addresses, name, SentinelServerType::Master)?
            .set_client_to_redis_db(master.db())
            .set_client_to_redis_tcp_settings(tcp());
        if let Some(username) = sentinel.username() {
            builder = builder.set_client_to_sentinel_username(username);
        }
        if let Some(password) = sentinel.password() {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if let Some(username) = master.username() {
            builder = builder.set_client_to_redis_username(username);
        }
        if let Some(password) = master.password() {
            builder = builder.set_client_to_redis_password(password);
        }
        if uses_tls(&self.nodes[0]) {
            builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
        }
        if let Some(certificates) = certificates {
            builder = builder
                .set_client_to_sentinel_certificates(certificates.clone())
                .set_client_to_redis_certificates(certificates);
        }
        builder.build()?.async_get_client().await
    }

    async fn cluster(&self, certificates: Option<TlsCertificates>) -> RedisResult<Transport> {
        let nodes = self.nodes.iter().map(|node| node.clone().set_redis_settings(self.login()));
        let mut builder = ClusterClientBuilder::new(nodes)
            .connection_timeout(CONNECT_TIMEOUT)
            .response_timeout(RESPONSE_TIMEOUT)
            .retries(3)
            .tcp_settings(tcp());
        if let Some(certificates) = certificates {
            builder = builder.certs(certificates);
        }
        Ok(Transport::Cluster(builder.build()?.get_async_connection().await?))
    }

    fn certificates(&self) -> std::io::Result<Option<TlsCertificates>> {
        let files = &self.settings.tls;
        let root_cert = files.ca_file.as_deref().map(read).transpose()?;
        let client_tls = match (&files.cert_file, &files.key_file) {
            (Some(cert), Some(key)) => {
                Some(ClientTlsConfig { client_cert: read(cert)?, client_key: read(key)? })
            }
            _ => None,
        };
        Ok(files.is_set().then_some(TlsCertificates { client_tls, root_cert }))
    }
}

impl Connection {
    pub(super) fn transport(&self) -> Transport {
        self.transport.clone()
    }

    /// Rejects a body that is too large before it is sent. Redis would close the connection, which
    /// looks like an outage.
    pub(super) fn check_size(&self, body: &[u8]) -> Result<(), Rejection> {
        if body.len() <= self.max_bulk {
            return Ok(());
        }
        Err(Rejection::permanent(format!(
            "too large: {} bytes, and Redis's proto-max-bulk-len is {}",
            body.len(),
            self.max_bulk
        )))
    }
}

fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    std::fs::read(path)
        .map_err(|error| std::io::Error::other(format!("cannot read {}: {error}", path.display())))
}

fn uses_tls(node: &ConnectionInfo) -> bool {
    matches!(node.addr(), ConnectionAddr::TcpTls { .. })
}

fn tcp() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

async fn open(client: &Client) -> RedisResult<Transport> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(Some(RESPONSE_TIMEOUT));
    Ok(Transport::Node(client.get_multiplexed_async_connection_with_config(&config).await?))
}

impl ConnectionLike for Transport {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        match self {
            Self::Node(transport) => transport.req_packed_command(command),
            Self::Cluster(transport) => transport.req_packed_command(command),
        }
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        match self {
            Self::Node(transport) => transport.req_packed_commands(pipeline, offset, count),
            Self::Cluster(transport) => transport.req_packed_commands(pipeline, offset, count),
        }
    }

    fn get_db(&self) -> i64 {
        match self {
            Self::Node(transport) => transport.get_db(),
            Self::Cluster(transport) => transport.get_db(),
        }
    }
}
