//! The part of `[source]` that says how feeds read.

use std::time::Duration;

use crate::config;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) logical: bool,
    pub(crate) poll_interval: Duration,
    pub(crate) batch_size: usize,
    pub(crate) notify: bool,
}

impl From<&config::Source> for Settings {
    fn from(source: &config::Source) -> Self {
        let config::Source { poll_interval, batch_size, notify, .. } = *source;
        Self { logical: source.is_logical(), poll_interval, batch_size, notify }
    }
}
