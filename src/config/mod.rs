//! The configuration: a TOML file, overridden by the command line.

mod brokers;
#[cfg(test)]
mod compatibility;
mod database;
mod document;
mod http;
mod pattern;
mod retention;
mod route;
mod sink;
mod source;
mod table;
mod value;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use database::Database;
pub(crate) use database::LARGEST_PAYLOAD;
pub use document::ConfigError;
use document::Document;
pub(crate) use document::decode_text;
pub(crate) use pattern::{Pattern, matches};
use pgcourier_sinks::Sink;
pub(crate) use retention::Retention;
pub(crate) use route::Route;
pub(crate) use sink::{OnReject, Start};
pub(crate) use source::Source;
pub use table::Table;

use crate::registry::BuiltSink;

const MAX_SINKS: usize = 100;
const SECOND: Duration = Duration::from_secs(1);
const CENTURY: Duration = Duration::from_secs(36_525 * 86_400);

/// Checked settings, with every sink built but not yet connected.
pub struct Config {
    pub(crate) database: Database,
    pub(crate) source: Source,
    pub(crate) relay: Relay,
    /// Absent if the file sets none of it; the database then keeps what it has.
    pub(crate) retention: Option<Retention>,
    pub(crate) http: Http,
    pub(crate) telemetry: Telemetry,
    pub(crate) sinks: Vec<BuiltSink>,
}

pub(crate) struct Relay {
    pub(crate) lease: Duration,
    pub(crate) drain_timeout: Duration,
}

pub(crate) struct Http {
    pub(crate) listen: Option<String>,
    pub(crate) token: Option<String>,
}

pub(crate) struct Telemetry {
    otlp_url: Option<String>,
}

impl Telemetry {
    /// Where spans are posted.
    pub(crate) fn traces_url(&self) -> Option<&str> {
        self.otlp_url.as_deref()
    }
}

type SinkFactory = Box<dyn Fn(&mut Table<'_>) -> Result<Arc<dyn Sink>, ConfigError> + Send + Sync>;

/// Gathers the sources of a [`Config`].
#[derive(Default)]
pub struct Loader {
    file: Option<PathBuf>,
    database: Option<String>,
    sink_urls: Vec<String>,
    sink_types: BTreeMap<String, SinkFactory>,
}

impl Loader {
    /// No file, no sinks, and the database of `DATABASE_URL` or the `PG*` variables.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads this TOML file.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }

    /// Uses this connection string in place of the file's `url`, `direct_url` and their `replicas`.
    pub fn database(mut self, url: impl Into<String>) -> Self {
        self.database = Some(url.into());
        self
    }

    /// Adds a sink as `run --sink` does.
    pub fn sink_url(mut self, url: impl Into<String>) -> Self {
        self.sink_urls.push(url.into());
        self
    }

    /// Makes `type = "<name>"` available to the file. `build` reads the keys of its own from the
    /// sink's table; filters, `start` and `on_reject` work as for any sink.
    pub fn sink_type<S: Sink>(
        mut self,
        name: &str,
        build: impl Fn(&mut Table<'_>) -> Result<S, ConfigError> + Send + Sync + 'static,
    ) -> Self {
        self.sink_types.insert(name.into(), Box::new(move |table| Ok(Arc::new(build(table)?))));
        self
    }

    /// Reads and checks everything. It connects to nothing.
    pub fn load(self) -> Result<Config, ConfigError> {
        // Before librdkafka can: it would have OpenSSL clean up at exit, under threads that still use it.
        openssl::init();
        let document = self.file.as_deref().map(Document::read).transpose()?.unwrap_or_default();
        let parsed = document.parse()?;
        let mut root = Table::root(&document, &parsed);
        let database =
            root.section("database", |table| database::read(table, self.database.as_deref()))?;
        let source = root.section("source", source::read)?;
        let (lease, drain_timeout) = root.section("relay", |table| {
            let lease = table.within("lease", SECOND..=600 * SECOND)?;
            let drain_timeout = table.within("drain_timeout", Duration::ZERO..=3600 * SECOND)?;
            Ok((lease.unwrap_or(5 * SECOND), drain_timeout.unwrap_or(10 * SECOND)))
        })?;
        let retention = root.section("retention", retention::read)?;
        let (listen, token) =
            root.section("http", |table| Ok((http::listen(table)?, http::token(table)?)))?;
        let otlp_url = root.section("telemetry", http::otlp_url)?;
        let mut sinks = root.section("sinks", |table| sink::all(table, &self.sink_types))?;
        root.finish()?;
        for url in &self.sink_urls {
            let sink = sink::from_url(url)?;
            if sinks.iter().any(|other| other.name == sink.name) {
                return Err(ConfigError::new(
                    format!("--sink {} is given twice", sink.name),
                    "remove one",
                ));
            }
            sinks.push(sink);
        }
        if sinks.len() > MAX_SINKS {
            return Err(ConfigError::new(
                format!("more than {MAX_SINKS} sinks"),
                "spread them over several relays",
            ));
        }
        Ok(Config {
            database,
            source,
            relay: Relay { lease, drain_timeout },
            retention,
            http: Http { listen, token },
            telemetry: Telemetry { otlp_url },
            sinks,
        })
    }
}

fn env(name: &str) -> Option<String> {
    std::env::var(name).ok()
}
