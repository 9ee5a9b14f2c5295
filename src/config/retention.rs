//! `[retention]`.

use std::time::Duration;

use super::error::ConfigError;
use super::range::{CENTURY, SECOND, check_duration};

const DAY: Duration = Duration::from_secs(86_400);

/// `[retention]`: how long things are kept, each from 1 second to 100 years. These settings are
/// stored in the database together, and apply to every relay.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Retention {
    /// How long messages are kept, by default 7 days. Undelivered messages are kept longer.
    pub keep: Duration,
    /// The age at which messages are dropped even if undelivered. It must be at least `keep`.
    pub max: Option<Duration>,
    /// How long an idempotency key is remembered, by default a day.
    pub idempotency: Duration,
    /// How long a channel with no messages, keys or timers is remembered, by default 30 days.
    pub idle_channels: Duration,
    /// How long skipped dead letters are kept, by default 30 days.
    pub dead_letters: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            keep: 7 * DAY,
            max: None,
            idempotency: DAY,
            idle_channels: 30 * DAY,
            dead_letters: 30 * DAY,
        }
    }
}

impl Retention {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        check_duration("keep", Some(self.keep), SECOND..=CENTURY)?;
        check_duration("max", self.max, self.keep..=CENTURY)?;
        check_duration("idempotency", Some(self.idempotency), SECOND..=CENTURY)?;
        check_duration("idle_channels", Some(self.idle_channels), SECOND..=CENTURY)?;
        check_duration("dead_letters", Some(self.dead_letters), SECOND..=CENTURY)
    }
}
