//! The configuration: a TOML file, overridden by the command line.

mod brokers;
mod document;
mod route;
mod sink;
mod table;
mod value;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use document::ConfigError;
use document::Document;
pub(crate) use document::decode_text;
use pgcourier_sinks::Sink;
pub(crate) use route::matches;
pub(crate) use sink::{Destination, OnReject, SinkConfig, Start};
pub use table::Table;

use crate::postgres::{Schema, Target};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
const CENTURY: Duration = Duration::from_secs(36_525 * 86_400);

/// Checked settings, with every sink built but not yet connected.
pub struct Config {
    pub(crate) database: Database,
    pub(crate) source: Source,
    /// Centrifugo's table, if that is read in place of the stream.
    pub(crate) table: Option<String>,
    pub(crate) lease: Duration,
    pub(crate) drain_timeout: Duration,
    /// Absent if the file sets none of it; the database then keeps what it has.
    pub(crate) retention: Option<Retention>,
    pub(crate) listen: Option<String>,
    pub(crate) token: Option<String>,
    /// Where spans are posted.
    pub(crate) otlp_url: Option<String>,
    pub(crate) sinks: Vec<SinkConfig>,
}

pub(crate) struct Database {
    /// `direct_url` if set, or else `url`; absent if neither they nor `PG*` variables are.
    target: Option<Target>,
    pub(crate) replicas: Vec<Target>,
    pub(crate) schema: Schema,
    pub(crate) shards: u16,
    pub(crate) migrate: bool,
    pub(crate) max_connections: usize,
    pub(crate) max_payload: Option<i32>,
    pub(crate) rotate_epoch_on_failover: Option<bool>,
}

#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub(crate) logical: bool,
    pub(crate) poll_interval: Duration,
    pub(crate) batch_size: usize,
    pub(crate) notify: bool,
}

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

    /// Uses this connection string in place of the file's `url` and `direct_url`.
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
            root.section("database", |table| database(table, self.database.as_deref()))?;
        let (source, table) =
            root.section("source", |table| Ok((source(table)?, foreign_table(table)?)))?;
        let (lease, drain_timeout) = root.section("relay", |table| {
            let lease = table.within("lease", SECOND..=600 * SECOND)?;
            let drain_timeout = table.within("drain_timeout", Duration::ZERO..=3600 * SECOND)?;
            Ok((lease.unwrap_or(5 * SECOND), drain_timeout.unwrap_or(10 * SECOND)))
        })?;
        let retention = root.section("retention", retention)?;
        let (listen, token) = root.section("http", |table| Ok((listen(table)?, token(table)?)))?;
        let otlp_url = root.section("telemetry", otlp_url)?;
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
        Ok(Config {
            database,
            source,
            table,
            lease,
            drain_timeout,
            retention,
            listen,
            token,
            otlp_url,
            sinks,
        })
    }
}

impl Config {
    pub(crate) fn sink_names(&self) -> Vec<String> {
        self.sinks.iter().map(|sink| sink.name.clone()).collect()
    }
}

impl Database {
    pub(crate) fn target(&self) -> Result<&Target, ConfigError> {
        self.target.as_ref().ok_or_else(|| {
            let hint = "pass --database URL, set DATABASE_URL, or set url under [database]";
            ConfigError::new("no database is given", hint)
        })
    }
}

fn env(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn database(table: &mut Table<'_>, flag: Option<&str>) -> Result<Database, ConfigError> {
    const HINT: &str = "write postgres://user:password@host:port/database, or what works in psql";
    let mut target = None;
    for key in ["url", "direct_url"] {
        if flag.is_some() {
            table.ignore(key);
        } else if let Some(url) = table.text(key)?.filter(|url| !url.is_empty()) {
            target =
                Some(Target::parse(&url, &env).map_err(|problem| table.error(key, problem, HINT))?);
        }
    }
    if target.is_none() {
        let from_libpq = ["PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE"];
        let from_libpq = from_libpq.iter().any(|name| env(name).is_some()).then(String::new);
        let url =
            flag.map(String::from).or_else(|| env("DATABASE_URL").filter(|url| !url.is_empty()));
        let parsed = url.or(from_libpq).map(|url| Target::parse(&url, &env)).transpose();
        target = parsed.map_err(|problem| {
            ConfigError::new(format!("bad database address: {problem}"), HINT)
        })?;
    }
    let schema = match table.text("schema")? {
        Some(name) => Schema::new(&name)
            .ok_or_else(|| table.error("schema", "not a usable name", Schema::RULE))?,
        None => Schema::default(),
    };
    let max_payload = table.within("max_payload", value::Size(1)..=value::Size(256 << 20))?;
    let replicas = table.optional::<Vec<String>>("replicas")?.unwrap_or_default();
    let replicas: Result<_, _> = replicas.iter().map(|url| Target::parse(url, &env)).collect();
    Ok(Database {
        target,
        replicas: replicas.map_err(|problem| table.error("replicas", problem, HINT))?,
        schema,
        shards: table.within("shards", 1..=256u64)?.unwrap_or(8) as u16,
        migrate: table.optional("migrate")?.unwrap_or(true),
        max_connections: table.within("max_connections", 4..=100u64)?.unwrap_or(6) as usize,
        max_payload: max_payload.map(|size| size.0 as i32),
        rotate_epoch_on_failover: table.optional("rotate_epoch_on_failover")?,
    })
}

fn listen(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
    let has_port = |address: &str| {
        address
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
    };
    match table.text("listen")? {
        Some(address) if !has_port(&address) => {
            Err(table.error("listen", "not an address", "write one such as \"127.0.0.1:9470\""))
        }
        address => Ok(address),
    }
}

fn token(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
    match table.text("token")?.map(|token| token.trim().to_owned()) {
        Some(token) if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(table.error(
                "token",
                "not a usable token",
                "use ASCII with no spaces, such as openssl rand -hex 20 gives",
            ))
        }
        token => Ok(token),
    }
}

fn otlp_url(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
    let variable = |name| env(name).filter(|value| !value.is_empty());
    let traces = |endpoint: String| format!("{}/v1/traces", endpoint.trim_end_matches('/'));
    let url = table
        .text("otlp_endpoint")?
        .map(traces)
        .or_else(|| variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"));
    match url.or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT").map(traces)) {
        Some(url)
            if !url::Url::parse(&url)
                .is_ok_and(|url| ["http", "https"].contains(&url.scheme())) =>
        {
            Err(table.error(
                "otlp_endpoint",
                "not an HTTP URL",
                "write one such as \"http://127.0.0.1:4318\"",
            ))
        }
        url => Ok(url),
    }
}

fn foreign_table(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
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

fn source(table: &mut Table<'_>) -> Result<Source, ConfigError> {
    Ok(Source {
        logical: table.choice("mode", &[("polling", false), ("logical", true)])?.unwrap_or(false),
        poll_interval: table
            .within("poll_interval", SECOND / 1000..=3600 * SECOND)?
            .unwrap_or(SECOND / 2),
        batch_size: table.within("batch_size", 1..=100_000u64)?.unwrap_or(2000) as usize,
        notify: table.optional("notify")?.unwrap_or(true),
    })
}

fn retention(table: &mut Table<'_>) -> Result<Option<Retention>, ConfigError> {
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
