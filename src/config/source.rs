//! `[source]`.

use std::time::Duration;

use super::{ConfigError, SECOND, Table};

pub(crate) struct Source {
    logical: bool,
    centrifugo_table: Option<String>,
    pub(crate) poll_interval: Duration,
    pub(crate) batch_size: usize,
    pub(crate) notify: bool,
}

impl Source {
    pub(crate) fn is_logical(&self) -> bool {
        self.logical
    }

    /// Centrifugo's table, if that is read in place of the stream.
    pub(crate) fn centrifugo_table(&self) -> Option<&str> {
        self.centrifugo_table.as_deref()
    }
}

fn centrifugo_table(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
    let is_name = |name: &str| {
        let is_part = |part: &str| {
            !part.is_empty()
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        name.splitn(2, '.').all(is_part)
    };
    match (
        table.choice("layout", &[("courier", false), ("centrifugo", true)])?,
        table.text("table")?,
    ) {
        (Some(true), Some(name)) if is_name(&name) => Ok(Some(name)),
        (Some(true), _) => Err(table.error(
            "table",
            "must name Centrifugo's table",
            "write one such as table = \"cf_map_stream\"",
        )),
        (_, Some(_)) => Err(table.error(
            "table",
            "only Centrifugo's tables are read in place",
            "add layout = \"centrifugo\", or see pgcourier capture",
        )),
        (_, None) => Ok(None),
    }
}

pub(super) fn read(table: &mut Table<'_>) -> Result<Source, ConfigError> {
    Ok(Source {
        logical: table.choice("mode", &[("polling", false), ("logical", true)])?.unwrap_or(false),
        poll_interval: table
            .within("poll_interval", SECOND / 1000..=3600 * SECOND)?
            .unwrap_or(SECOND / 2),
        batch_size: table.within("batch_size", 1..=100_000u64)?.unwrap_or(2000) as usize,
        notify: table.optional("notify")?.unwrap_or(true),
        centrifugo_table: centrifugo_table(table)?,
    })
}
