//! What all the shards of one sink share, until the process ends or a reload changes the sink.

use std::sync::Arc;

use parking_lot::Mutex;
use pgcourier_sinks::Message;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::dead_letter_log::DeadLetterLog;
use super::large;
use super::refusals::CallStart;
use super::steps::Steps;
use crate::config::{Destination, OnReject};
use crate::feed::Budget;
use crate::metrics::Meters;
use crate::registry::BuiltSink;
use crate::retry::Alarm;
use crate::telemetry::Telemetry;

/// How many of a sink's shards may have a batch of dead letters in memory at once. A dead letter
/// that is larger than a batch takes all of these permits.
pub(super) const REDELIVERY_PERMITS: u32 = 8;

pub(crate) struct SinkState {
    pub(crate) config: BuiltSink,
    pub(crate) budget: Budget,
    pub(crate) alarm: Alarm,
    pub(crate) dead_letter_log: DeadLetterLog,
    /// The name that brokers know it by, which a rename does not change.
    pub(super) first_name: Mutex<String>,
    pub(super) meters: Meters,
    pub(super) steps: Steps,
    pub(super) redelivery_permits: Semaphore,
    /// Has a permit for each of [`large::MAX_CALLS`].
    pub(super) large_calls: Arc<Semaphore>,
    /// When the latest call that stored a message began.
    last_worked_at: Mutex<Option<Instant>>,
    telemetry: Option<Telemetry>,
}

impl SinkState {
    pub(crate) fn new(
        config: BuiltSink,
        budget: Budget,
        meters: Meters,
        telemetry: Option<Telemetry>,
    ) -> Self {
        Self {
            alarm: Alarm::new(format!("sink {}", config.name)),
            dead_letter_log: DeadLetterLog::new(
                config.name.clone(),
                config.on_reject == OnReject::Hold,
            ),
            first_name: Mutex::new(config.name.clone()),
            steps: Steps::of(&config),
            redelivery_permits: Semaphore::new(REDELIVERY_PERMITS as usize),
            large_calls: Arc::new(Semaphore::new(large::MAX_CALLS)),
            last_worked_at: Mutex::default(),
            config,
            budget,
            meters,
            telemetry,
        }
    }

    pub(crate) fn set_first_name(&self, name: &str) {
        *self.first_name.lock() = name.into();
        if let Destination::AtLeastOnce(sink) = &self.config.destination {
            sink.set_first_name(name);
        }
    }

    pub(super) fn call_begins(&self) -> CallStart {
        let (stored, last_worked_at) = (self.meters.delivered.get(), *self.last_worked_at.lock());
        CallStart { at: Instant::now(), stored, last_worked_at }
    }

    /// Records that the call which began at `start` has stored `count` messages.
    pub(super) fn count_stored(&self, start: CallStart, count: usize) {
        if count > 0 {
            self.meters.delivered.inc_by(count as u64);
            let mut latest = self.last_worked_at.lock();
            *latest = latest.max(Some(start.at));
        }
    }

    /// Records each message's delay and its span, unless it was sent by a replay.
    pub(super) fn observe_sent(&self, sent: &[Message]) {
        let now = jiff::Timestamp::now();
        for message in sent.iter().filter(|message| message.generation == 0) {
            self.meters.delay.observe(now.duration_since(message.time).as_secs_f64().max(0.0));
            if let Some(telemetry) = &self.telemetry {
                telemetry.delivered(&self.config.name, message);
            }
        }
    }
}

impl AsRef<BuiltSink> for SinkState {
    fn as_ref(&self) -> &BuiltSink {
        &self.config
    }
}
