//! The `webhook` sink: an HTTP POST for each message or batch, as Standard Webhooks describes it.
//!
//! | part | its job |
//! |---|---|
//! | `call` | sends the messages of one call: many channels at once, and each in order |
//! | `request` | builds a request's body and headers; `target` gives its URL, and `signature` signs it |
//! | `client` | sends it and reads the reply, over the connections of `connector` |
//! | `health` | decides what a failure means, and how soon the next request may go |

mod call;
mod client;
mod connector;
mod health;
mod request;
mod settings;
mod signature;
mod target;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
pub use settings::Settings;
use tokio::sync::Semaphore;

use crate::{Failure, InvalidSetting, Message, Report, Sink};

/// Idle relays check their sinks every second or two, which is too often to connect to someone else's server.
const CHECK_LASTS: Duration = Duration::from_secs(60);

/// Posts messages to an HTTP endpoint. A message is acknowledged when the endpoint has answered 2xx.
pub struct Webhook {
    requests: request::Builder,
    client: client::Client,
    health: Arc<Mutex<health::Health>>,
    /// Has a permit for each request that may be in flight, on all shards together.
    permits: Arc<Semaphore>,
    outstanding: call::Outstanding,
    /// When a check last succeeded.
    checked_at: Mutex<Option<Instant>>,
}

impl Webhook {
    /// Checks `settings`. It connects when it is first used.
    pub fn new(settings: Settings) -> Result<Self, InvalidSetting> {
        let requests = request::Builder::new(&settings)?;
        Ok(Self {
            client: client::Client::new(&settings, &requests.target)?,
            requests,
            health: Arc::default(),
            permits: Arc::new(Semaphore::new(settings.concurrency.max(1))),
            outstanding: call::Outstanding::new(settings.timeout),
            checked_at: Mutex::default(),
        })
    }
}

#[async_trait]
impl Sink for Webhook {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        call::send(self, messages, report).await
    }

    async fn check(&self) -> Result<(), Failure> {
        self.health.lock().require_answers()?;
        let is_recent = self.checked_at.lock().is_some_and(|at| at.elapsed() < CHECK_LASTS);
        if !is_recent || self.health.lock().is_unreachable() {
            *self.checked_at.lock() = None;
            self.client.check().await?;
            *self.checked_at.lock() = Some(Instant::now());
        }
        Ok(())
    }
}
