//! A server that we take for a master, until anything goes wrong with it.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::{Cmd, Pipeline, Value};

use super::endpoint::Endpoint;
use super::link::{Link, TimeoutFactor};
use super::refusal;
use super::role::{Policy, Probe, Role};
use super::sentinel::Sentinels;
use crate::Failure;
use crate::shared_connection::SharedConnection;

/// Redis's default `proto-max-bulk-len`. Assumed when the Redis user may not read the setting.
const DEFAULT_MAX_BULK: usize = 512 << 20;

/// What all the masters of one sink share, past and present.
pub(super) struct Context {
    pub(super) policy: Policy,
    pub(super) sentinels: Option<Sentinels>,
    pub(super) timeout_factor: TimeoutFactor,
}

pub(super) struct Master {
    pub(super) endpoint: Endpoint,
    context: Arc<Context>,
    session: SharedConnection<Session>,
    is_doubted: AtomicBool,
    refuses_multi_until: Mutex<Instant>,
}

/// The connections, and what the server said when they were opened.
pub(super) struct Session {
    link: Link,
    probe: Option<(Probe, Role)>,
    pub(super) max_bulk: usize,
    /// Whether a failover could go unnoticed on these connections.
    pub(super) is_blind: bool,
}

impl Master {
    /// It connects when first used.
    pub(super) fn new(endpoint: Endpoint, context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            context: context.clone(),
            session: SharedConnection::default(),
            is_doubted: AtomicBool::new(false),
            refuses_multi_until: Mutex::new(Instant::now()),
        })
    }

    pub(super) async fn session(&self) -> Result<Arc<Session>, Failure> {
        self.session.get(self.connect()).await.inspect_err(|_| self.doubt())
    }

    /// Returns one reply for each command, provided that the server is still the master after the
    /// last. An error reply is among them, and is not a failure.
    pub(super) async fn request(&self, request: Pipeline) -> Result<Vec<Value>, Failure> {
        self.confirmed(request).await.inspect_err(|_| self.doubt())
    }

    /// Sends one small command that a replica may answer too.
    pub(super) async fn ask(&self, command: Cmd) -> Result<Value, Failure> {
        self.session().await?.link.ask(command).await.inspect_err(|_| self.doubt())
    }

    /// Makes the next sender look up the master again and reconnect. Any failure is reason enough: after a
    /// timeout the connection's state is unknown, and many errors come with a failover.
    pub(super) fn doubt(&self) {
        self.is_doubted.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_doubted(&self) -> bool {
        self.is_doubted.load(Ordering::Relaxed)
    }

    /// Doubts this server, and returns the failure to report.
    pub(super) fn failed(&self, cause: impl Display) -> Failure {
        self.doubt();
        self.endpoint.failure(cause)
    }

    pub(super) fn takes_multi(&self) -> bool {
        *self.refuses_multi_until.lock() <= Instant::now()
    }

    pub(super) fn avoid_multi_for(&self, time: Duration) {
        let mut until = self.refuses_multi_until.lock();
        *until = (Instant::now() + time).max(*until);
    }

    async fn confirmed(&self, mut request: Pipeline) -> Result<Vec<Value>, Failure> {
        let Context { policy, sentinels, timeout_factor } = &*self.context;
        let session = self.session().await?;
        if let Some((probe, role)) = session.probe {
            // Its subscribers would otherwise get the same messages at every attempt.
            if role == Role::Replica {
                policy.admit(&self.endpoint, role)?;
            }
            request.add_command(probe.command());
        } else if request.is_empty() {
            return session.link.ask(redis::cmd("PING")).await.map(|_| Vec::new());
        }
        let mut replies = session.link.send(&request, timeout_factor).await?;
        if let Some((probe, _)) = session.probe {
            let role = match replies.pop().unwrap_or_default() {
                Value::ServerError(error) => Err(refusal::text(&error)),
                reply => probe.read(reply).ok_or_else(|| "it did not tell its role".into()),
            };
            policy.admit(&self.endpoint, role.map_err(|cause| self.endpoint.failure(cause))?)?;
        }
        if let Some(sentinels) = sentinels {
            sentinels.confirm(&self.endpoint).await?;
        }
        Ok(replies)
    }

    async fn connect(&self) -> Result<Session, Failure> {
        let Self { endpoint, context, .. } = self;
        let (mut connection, mut config_get) = (endpoint.open().await?, redis::cmd("CONFIG"));
        config_get.arg("GET").arg("proto-max-bulk-len");
        let found = endpoint.ask_optional(&mut connection, &config_get).await?;
        let found = found.and_then(|it| redis::from_redis_value::<HashMap<String, usize>>(it).ok());
        let max_bulk = found.and_then(|it| it.into_values().next()).unwrap_or(DEFAULT_MAX_BULK);
        let probe = context.policy.probe(endpoint, &mut connection).await?;
        let is_blind =
            context.sentinels.is_none() && context.policy.is_blind(probe.map(|(_, role)| role));
        Ok(Session { link: Link::new(endpoint.clone(), connection), probe, max_bulk, is_blind })
    }
}
