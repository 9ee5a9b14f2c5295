//! `[retention]`.

use std::time::Duration;

use super::{CENTURY, ConfigError, SECOND, Table};

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy)]
pub(crate) struct Retention {
    pub(crate) keep: Duration,
    pub(crate) max: Option<Duration>,
    pub(crate) idempotency: Duration,
    pub(crate) idle_channels: Duration,
    pub(crate) dead_letters: Duration,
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

pub(super) fn read(table: &mut Table<'_>) -> Result<Option<Retention>, ConfigError> {
    let defaults = Retention::default();
    let keep = table.within("keep", SECOND..=CENTURY)?.unwrap_or(defaults.keep);
    let retention = Retention {
        keep,
        max: table.within("max", keep..=CENTURY)?,
        idempotency: table.within("idempotency", SECOND..=CENTURY)?.unwrap_or(defaults.idempotency),
        idle_channels: table
            .within("idle_channels", SECOND..=CENTURY)?
            .unwrap_or(defaults.idle_channels),
        dead_letters: table
            .within("dead_letters", SECOND..=CENTURY)?
            .unwrap_or(defaults.dead_letters),
    };
    Ok((!table.keys().is_empty()).then_some(retention))
}
