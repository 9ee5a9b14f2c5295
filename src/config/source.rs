//! `[source]`.

use std::time::Duration;

use super::error::ConfigError;
use super::range::{SECOND, check_duration, check_number};

/// `[source]`: which table the relay reads messages from, and how.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Source {
    /// How the relay learns of new messages.
    pub mode: Mode,
    /// Whose table it reads.
    pub layout: Layout,
    /// The longest time between two reads: 1 millisecond to 1 hour, by default half a second.
    pub poll_interval: Duration,
    /// The most messages in a batch: 1 to 100,000, by default 2,000.
    pub batch_size: usize,
    /// Whether publishers wake an idle relay with `NOTIFY`. By default they do.
    pub notify: bool,
}

/// How the relay learns of new messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// By querying the table.
    #[default]
    Polling,
    /// By logical replication.
    Logical,
}

/// Whose table the relay reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// pgcourier's own stream.
    #[default]
    Courier,
    /// Centrifugo's table of this name, such as `cf_map_stream`.
    Centrifugo(String),
}

impl Default for Source {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            layout: Layout::default(),
            poll_interval: SECOND / 2,
            batch_size: 2000,
            notify: true,
        }
    }
}

impl Source {
    pub(crate) fn is_logical(&self) -> bool {
        self.mode == Mode::Logical
    }

    /// Centrifugo's table, if that is read in place of the stream.
    pub(crate) fn centrifugo_table(&self) -> Option<&str> {
        match &self.layout {
            Layout::Courier => None,
            Layout::Centrifugo(table) => Some(table),
        }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        check_duration("poll_interval", Some(self.poll_interval), SECOND / 1000..=3600 * SECOND)?;
        check_number("batch_size", Some(self.batch_size), 1..=100_000)?;
        // The name is written into SQL statements.
        let is_identifier = |part: &str| {
            !part.is_empty()
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        if self.centrifugo_table().is_some_and(|name| !name.splitn(2, '.').all(is_identifier)) {
            let hint = "write one such as table = \"cf_map_stream\"";
            return Err(ConfigError::at("table", "must name Centrifugo's table", hint));
        }
        Ok(())
    }
}
