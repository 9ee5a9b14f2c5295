//! The listener of `[http]`: probes, metrics, the API and the console.
//!
//! It has connections of its own to the database, made when first needed, so nothing that a client
//! does can take one from the relay.

mod admin_connection;
mod channels;
mod console;
mod dead_letters;
mod error;
mod events;
mod guard;
mod status;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use admin_connection::AdminConnection;
use anyhow::{Context, Result};
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONNECTION;
use axum::routing::{get, post};
use error::ApiError;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::Config;
use crate::channels::Connections;
use crate::metrics::Metrics;

/// Well below the usual limit of 1,024 descriptors, which the relay needs too.
const MAX_CONNECTIONS: usize = 512;
const MAX_SUBSCRIBERS: usize = 256;
const MAX_READS: usize = 32;
/// For a request's head, and between the requests of a connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A client that takes no byte for this long is cut off.
const WRITE_TIMEOUT: Duration = Duration::from_secs(20);

struct Api {
    metrics: Arc<Metrics>,
    token: Option<String>,
    on_loopback: bool,
    /// For the status and the dead letters, which no read of a channel may delay.
    admin: AdminConnection,
    channels: Connections,
    status: Mutex<status::Cache>,
    subscribers: Arc<Semaphore>,
    reads: Arc<Semaphore>,
    /// For rows that are larger than a page.
    large_rows: Arc<Semaphore>,
}

/// Serves, if `config` says where, until the handle is dropped.
pub(crate) async fn serve(
    config: &Config,
    metrics: Arc<Metrics>,
) -> Result<Option<AbortOnDropHandle<()>>> {
    let Some(address) = &config.http.listen else { return Ok(None) };
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let address = listener.local_addr()?;
    let api = Arc::new(Api {
        metrics,
        token: config.http.token.clone(),
        on_loopback: address.ip().is_loopback(),
        admin: AdminConnection::new(config.database.target()?, config.database.schema.clone()),
        channels: crate::channels::connections(config)?,
        status: Mutex::default(),
        subscribers: Arc::new(Semaphore::new(MAX_SUBSCRIBERS)),
        reads: Arc::new(Semaphore::new(MAX_READS)),
        large_rows: Arc::new(Semaphore::new(2)),
    });
    tracing::info!(%address, "listening");
    let routes = probes()
        .route("/metrics", get(status::metrics))
        .route("/", get(async || console::page()))
        .route("/v1/status", get(status::status))
        .route("/v1/channels/{channel}/history", get(channels::history))
        .route("/v1/channels/{channel}/state", get(channels::state))
        .route("/v1/channels/{channel}/events", get(events::events))
        .route("/v1/dead-letters", get(dead_letters::list))
        .route("/v1/dead-letters/{id}/retry", post(dead_letters::retry))
        .route("/v1/dead-letters/{id}/discard", post(dead_letters::discard))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route"))
        .layer(axum::middleware::from_fn_with_state(api.clone(), guard::guard))
        .with_state(api);
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(accept(listener, routes)))))
}

/// Past the limit a connection gets one quick answer, so that the probes work whoever holds the rest.
async fn accept(listener: TcpListener, routes: Router) {
    let refuse = async || ([(CONNECTION, "close")], ApiError::unavailable("too many connections"));
    let (overflow, mut connections, mut extras) =
        (probes().fallback(refuse), JoinSet::new(), VecDeque::new());
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            connections.spawn(serve_connection(socket, routes.clone()));
        } else {
            extras.push_front(AbortOnDropHandle::new(tokio::spawn(serve_connection(
                socket,
                overflow.clone(),
            ))));
            extras.truncate(MAX_CONNECTIONS / 8);
        }
    }
}

/// A sidecar's probe can take its application down, so these depend on nothing.
fn probes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(async || "ok\n"))
}

async fn serve_connection(socket: TcpStream, routes: Router) {
    let _ = socket.set_nodelay(true);
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(WRITE_TIMEOUT));
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(64 << 10);
    let _ = server.serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes)).await;
}
