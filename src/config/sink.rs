//! What every sink's table has, and `--sink` URLs.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::document::Document;
use super::route::Route;
use super::value::suggest;
use super::{ConfigError, SinkFactory, Table, brokers};
use crate::registry::{BuiltSink, Destination};

#[derive(Clone, Copy)]
pub(crate) enum Start {
    Earliest,
    Latest,
    At(Timestamp),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnReject {
    Hold,
    Skip,
    Stop,
}

impl Start {
    /// As `register_sink` takes it.
    pub(crate) fn as_sql(self) -> Option<String> {
        match self {
            Self::Earliest => None,
            Self::Latest => Some("infinity".into()),
            Self::At(time) => Some(time.to_string()),
        }
    }
}

/// A digest of each setting that decides what is sent where. Credentials are left out.
fn digests(table: &Table<'_>) -> serde_json::Value {
    let keys = "type url brokers topic record_key format exactly_once channels exclude types match_headers add_headers on_reject";
    let digest = |key| {
        let mut values = table.peek::<Vec<String>>(key).unwrap_or_default();
        if key == "url" {
            let place = |url: &String| {
                url.rsplit('@')
                    .next()
                    .and_then(|url| url.rsplit("://").next()?.split('?').next())
                    .map(String::from)
            };
            values = values.iter().filter_map(place).collect();
        }
        values.sort();
        let text =
            serde_json::json!([values, table.peek::<BTreeMap<String, String>>(key)]).to_string();
        (key, uuid::Uuid::new_v5(&uuid::Uuid::nil(), text.as_bytes()).to_string())
    };
    keys.split(' ').map(digest).collect()
}

pub(super) fn all(
    sinks: &mut Table<'_>,
    custom: &BTreeMap<String, SinkFactory>,
) -> Result<Vec<BuiltSink>, ConfigError> {
    let names = sinks.keys();
    let read_one = |name| {
        // The name becomes part of Kafka ids and Redis keys.
        let is_name = |name: &str| {
            (1..=64).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        if !is_name(name) {
            return Err(sinks.error(
                name,
                "not a usable name",
                "use 1 to 64 letters, digits, _ and -",
            ));
        }
        sinks.section(name, |table| read(name, table, custom))
    };
    names.into_iter().map(read_one).collect()
}

fn read(
    name: &str,
    table: &mut Table<'_>,
    custom: &BTreeMap<String, SinkFactory>,
) -> Result<BuiltSink, ConfigError> {
    let kind = table.required_text("type")?;
    let destination = match custom.get(&kind) {
        Some(build) => Destination::AtLeastOnce(build(table)?),
        None => brokers::build(&kind, name, table)?.ok_or_else(|| {
            let known: Vec<_> =
                brokers::TYPES.into_iter().chain(custom.keys().map(String::as_str)).collect();
            table.error("type", "unknown type of sink", suggest(&kind, &known))
        })?,
    };
    let policies = [("hold", OnReject::Hold), ("skip", OnReject::Skip), ("stop", OnReject::Stop)];
    Ok(BuiltSink {
        name: name.into(),
        ephemeral: false,
        route: Route::read(table)?,
        start: start(table)?,
        on_reject: table.choice("on_reject", &policies)?.unwrap_or(OnReject::Hold),
        destination,
        digests: digests(table),
    })
}

fn start(table: &mut Table<'_>) -> Result<Start, ConfigError> {
    const HINT: &str = "write \"earliest\", \"latest\" or a past time with its zone, such as \"2026-01-05T10:00:00Z\"";
    match table.text("start")?.as_deref() {
        None | Some("earliest") => Ok(Start::Earliest),
        Some("latest") => Ok(Start::Latest),
        Some(time) => match time.parse() {
            Ok(time) if time <= Timestamp::now() => Ok(Start::At(time)),
            Ok(_) => Err(table.error("start", "the time is in the future", HINT)),
            Err(_) => Err(table.error("start", "not a place to start", HINT)),
        },
    }
}

/// Turns a `--sink` URL into the table that it stands for, and names it after the URL without
/// credentials or query.
pub(super) fn from_url(url: &str) -> Result<BuiltSink, ConfigError> {
    let (scheme, rest) = url.split_once("://").unwrap_or((url, ""));
    let (before_query, query) = rest.split_once(['?', '#']).unwrap_or((rest, ""));
    if query.contains('@') {
        return Err(ConfigError::new(
            "--sink has an @ after a ? or #",
            "in a password, write ? # @ as %3F %23 %40",
        ));
    }
    let place = before_query.rsplit('@').next().unwrap_or_default();
    let place = place.trim_end_matches('/');
    let (brokers, topic) = place.split_once('/').unwrap_or((place, "{namespace}"));
    let keys = match scheme {
        "stdout" if url == scheme => vec![("type", "stdout")],
        "redis" | "rediss" if !place.is_empty() => vec![("type", "redis-pubsub"), ("url", url)],
        "nats" | "tls" if !place.is_empty() => vec![("type", "nats"), ("url", url)],
        "kafka" if !rest.contains(['@', '?']) => {
            vec![("type", "kafka"), ("brokers", brokers), ("topic", topic)]
        }
        _ => {
            let hint = "write stdout, redis://host:port, nats://host:port or kafka://host:port/topic; for more, use --config";
            return Err(ConfigError::new("--sink is not a sink's URL", hint));
        }
    };
    // No sink in a file can have such a name, so a casual run never takes a real one's messages.
    let name = format!("{scheme}://{place}");
    let line = |(key, value): &(&str, &str)| {
        format!("{key} = {}\n", serde_json::Value::from(value.replace("${", "$${")))
    };
    let document =
        Document::made_of(format!("[--sink]\n{}", keys.iter().map(line).collect::<String>()));
    let parsed = document.parse()?;
    let sink = Table::root(&document, &parsed)
        .section("--sink", |table| read(&name, table, &BTreeMap::new()))?;
    Ok(BuiltSink { ephemeral: true, ..sink })
}
