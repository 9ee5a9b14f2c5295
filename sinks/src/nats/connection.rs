//! A NATS connection that never reconnects.
//!
//! When async-nats reconnects, it discards its write buffer and then sends the commands that were
//! still queued. If offset 1 was in the buffer and offset 2 in the queue, 2 arrives without 1. The
//! client has no option to turn reconnecting off.
//!
//! So each client runs on its own thread and Tokio runtime, with a reconnect callback that never
//! returns. Dropping the [`Connection`] stops that runtime and discards everything queued. The next
//! send opens a new connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_nats::{Client, ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use super::core::Calls;
use super::encoding;
use super::events::{EventRecorder, Events};
use super::fast_ingest::Allowed;
use super::link::Link;
use super::overdue::Overdue;
use super::settings::Settings;
use crate::shared_connection::SharedConnection;
use crate::{Failure, InvalidSetting, Rejection};

/// How long the `nats` sink's connection may make no progress.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
/// Reported in place of a panic's own text, which could quote a payload.
const TASK_FAILED: &str = "a task of the client panicked or was cancelled";

/// A NATS cluster and the connection to it.
pub(super) struct Server {
    pub(super) settings: Settings,
    addresses: Vec<ServerAddr>,
    subscription_capacity: usize,
    shared: SharedConnection<Connection>,
}

pub(super) struct Connection {
    pub(super) client: Client,
    pub(super) events: watch::Sender<Events>,
    pub(super) link: Link,
    /// The server's JetStream domain.
    pub(super) domain: Option<String>,
    /// For the `jetstream` sink.
    pub(super) overdue: Overdue,
    pub(super) fast_ingest: Allowed,
    /// For the `nats` sink.
    pub(super) calls: Calls,
    runtime: Handle,
    _stop_runtime: oneshot::Sender<()>,
}

pub(super) fn text(error: impl ToString) -> String {
    error.to_string()
}

pub(super) fn denied(subject: &str) -> Rejection {
    Rejection::transient(format!("the NATS user may not publish to {subject:?}"))
}

impl Server {
    pub(super) fn new(
        settings: Settings,
        subscription_capacity: usize,
    ) -> Result<Self, InvalidSetting> {
        settings.tls.prepare()?;
        encoding::check_topic(&settings.topic)?;
        let urls = settings.urls.iter().flat_map(|list| list.split(','));
        let addresses: Result<Vec<ServerAddr>, _> = urls.map(|url| url.trim().parse()).collect();
        let addresses = addresses.ok().filter(|list| !list.is_empty()).ok_or_else(|| {
            let hint = "write nats://[user:password@]host[:port], or tls:// to require TLS";
            InvalidSetting::new("url", "not a NATS URL", hint)
        })?;
        Ok(Self { settings, addresses, subscription_capacity, shared: SharedConnection::default() })
    }

    /// Returns the shared connection, after replacing it if it is known to be broken.
    pub(super) async fn connection(&self) -> Result<Arc<Connection>, Failure> {
        let connect = || async { self.connect().await.map_err(|error| self.failure(error)) };
        let connection = self.shared.get(connect()).await?;
        if connection.events.borrow().broken.is_none() {
            return Ok(connection);
        }
        self.shared.discard(&connection);
        self.shared.get(connect()).await
    }

    pub(super) fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        let address = &self.addresses[0];
        Failure::Unavailable(format!("NATS at {}:{}: {cause}", address.host(), address.port()))
    }

    async fn connect(&self) -> std::io::Result<Connection> {
        let events = watch::Sender::new(Events::default());
        let (recorder, connected) = (EventRecorder(events.clone()), AtomicBool::new(false));
        let options = self
            .options()
            .await?
            .name("pgcourier")
            .subscription_capacity(self.subscription_capacity)
            .event_callback(move |event| {
                recorder.record(event);
                async {}
            })
            .reconnect_to_server_callback(move |_, _| {
                let again = connected.swap(true, Ordering::Relaxed);
                async move { if again { std::future::pending().await } else { None } }
            });
        let (runtime, _stop_runtime) = start_runtime().await?;
        let connecting =
            AbortOnDropHandle::new(runtime.spawn(options.connect(self.addresses.clone())));
        let client = connecting.await.map_err(|_| std::io::Error::other(TASK_FAILED))?;
        let client = client.map_err(std::io::Error::other)?;
        Ok(Connection {
            link: Link::new(client.statistics()),
            domain: client.server_info().domain,
            client,
            events,
            overdue: Overdue::default(),
            fast_ingest: Allowed::default(),
            calls: Calls::default(),
            runtime,
            _stop_runtime,
        })
    }

    async fn options(&self) -> std::io::Result<ConnectOptions> {
        let Settings { username, password, token, credentials_file, tls, .. } = &self.settings;
        let decoded =
            |text: Option<&str>| Some(percent_decode_str(text?).decode_utf8_lossy().into());
        let username = username.clone().or_else(|| decoded(self.addresses[0].username()));
        let password = password.clone().or_else(|| decoded(self.addresses[0].password()));
        let mut options = match (token.clone(), username, password) {
            (Some(token), _, _) | (None, Some(token), None) => ConnectOptions::with_token(token),
            (None, Some(user), Some(password)) => {
                ConnectOptions::with_user_and_password(user, password)
            }
            (None, None, _) => ConnectOptions::new(),
        };
        if let Some(path) = credentials_file {
            options = options.credentials_file(path).await.map_err(|error| {
                std::io::Error::other(format!("cannot use {}: {error}", path.display()))
            })?;
        }
        if let Some(path) = &tls.ca_file {
            options = options.add_root_certificates(path.clone());
        }
        if let (Some(cert), Some(key)) = (&tls.cert_file, &tls.key_file) {
            options = options.add_client_certificate(cert.clone(), key.clone());
        }
        Ok(if tls.is_set() { options.require_tls(true) } else { options })
    }
}

/// Starts a runtime on a new thread. It runs until the returned sender is dropped.
async fn start_runtime() -> std::io::Result<(Handle, oneshot::Sender<()>)> {
    let (started, handle) = oneshot::channel();
    let (stop, stopped) = oneshot::channel();
    std::thread::Builder::new().name("nats".into()).spawn(move || {
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
            }
            Err(error) => _ = started.send(Err(error)),
        }
    })?;
    let handle = handle.await.map_err(|_| std::io::Error::other("the client's thread panicked"))?;
    Ok((handle?, stop))
}

impl Connection {
    /// Runs `work` on the client's thread. Dropping the returned future cancels it. If `work` panics,
    /// or the thread has ended, the connection is marked as broken.
    pub(super) async fn run_on_client_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, &'static str> {
        AbortOnDropHandle::new(self.runtime.spawn(work)).await.map_err(|_| {
            self.mark_broken(TASK_FAILED);
            TASK_FAILED
        })
    }

    fn mark_broken(&self, cause: &str) {
        self.events.send_modify(|events| _ = events.broken.get_or_insert(cause.into()));
    }

    /// Like [`unless_broken`](Self::unless_broken), but it also gives up once the connection has made no
    /// progress for `timeout`.
    pub(super) async fn unless_stalled<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = Result<T, String>>,
    ) -> Result<T, String> {
        self.unless_broken(async {
            tokio::select! {
                biased;
                result = work => result,
                () = self.link.stalled(timeout) => Err("the server did not answer".into()),
            }
        })
        .await
    }

    /// Whether a large message is on its way. A check would wait behind it, and make a slow link look
    /// like an outage. If the link is dead, the call that sends the message will say so.
    pub(super) fn is_busy(&self) -> bool {
        self.link.largest().is_some()
    }

    /// Runs `work`, but gives up as soon as the connection breaks. If `work` fails, the connection
    /// is marked as broken.
    pub(super) async fn unless_broken<T>(
        &self,
        work: impl Future<Output = Result<T, String>>,
    ) -> Result<T, String> {
        let mut events = self.events.subscribe();
        let broken = async {
            let events = events.wait_for(|events| events.broken.is_some()).await;
            events.ok().and_then(|events| events.broken.clone()).unwrap_or_default()
        };
        let result = tokio::select! {
            biased;
            cause = broken => Err(cause),
            result = work => result,
        };
        if let Err(cause) = &result {
            self.mark_broken(cause);
        }
        result
    }
}

#[cfg(test)]
mod tests;
