//! The keys of each type of sink.
#![cfg_attr(not(all(feature = "kafka", feature = "nats", feature = "redis")), allow(unused))]

use std::sync::Arc;
use std::time::Duration;

use pgcourier_sinks::{self as sinks, Format, InvalidSetting};

use super::{CENTURY, ConfigError, SECOND, Table};
use crate::registry::Destination;

pub(super) const TYPES: [&str; 6] =
    ["stdout", "redis-pubsub", "redis-streams", "nats", "jetstream", "kafka"];

/// The sink of type `kind`, or `None` if there is no such type.
pub(super) fn build(
    kind: &str,
    name: &str,
    table: &mut Table<'_>,
) -> Result<Option<Destination>, ConfigError> {
    let built = match kind {
        "stdout" => {
            Ok(at_least_once(sinks::stdout::Stdout::new(format(table)?.unwrap_or_default())))
        }
        #[cfg(feature = "redis")]
        "redis-pubsub" => sinks::redis::PubSub::new(redis(table)?).map(at_least_once),
        #[cfg(feature = "redis")]
        "redis-streams" => sinks::redis::Streams::new(redis(table)?, trim(table)?).map(once),
        #[cfg(feature = "nats")]
        "nats" => sinks::nats::Core::new(nats(table)?).map(at_least_once),
        #[cfg(feature = "nats")]
        "jetstream" => {
            sinks::nats::JetStream::new(name, nats(table)?, new_stream(table)?).map(at_least_once)
        }
        #[cfg(feature = "kafka")]
        "kafka" => match (kafka(table)?, table.optional("exactly_once")?) {
            (settings, Some(true)) => sinks::kafka::TransactionalKafka::new(settings).map(once),
            (settings, _) => sinks::kafka::Kafka::new(settings).map(at_least_once),
        },
        _ if TYPES.contains(&kind) => {
            return Err(table.error(
                "type",
                "this build leaves that sink out",
                "build with the default features",
            ));
        }
        _ => return Ok(None),
    };
    built
        .map(Some)
        .map_err(|invalid: InvalidSetting| table.error(invalid.key, invalid.problem, invalid.hint))
}

fn at_least_once(sink: impl sinks::Sink) -> Destination {
    Destination::AtLeastOnce(Arc::new(sink))
}

fn once(sink: impl sinks::OnceSink) -> Destination {
    Destination::Once(Arc::new(sink))
}

fn format(table: &mut Table<'_>) -> Result<Option<Format>, ConfigError> {
    table.choice(
        "format",
        &[
            ("envelope", Format::Envelope),
            ("raw", Format::Raw),
            ("cloudevents", Format::CloudEvents),
        ],
    )
}

#[cfg(any(feature = "nats", feature = "redis"))]
fn tls(table: &mut Table<'_>) -> Result<sinks::TlsFiles, ConfigError> {
    let mut files = sinks::TlsFiles::default();
    files.ca_file = table.text("ca_file")?.map(Into::into);
    files.cert_file = table.text("cert_file")?.map(Into::into);
    files.key_file = table.text("key_file")?.map(Into::into);
    Ok(files)
}

#[cfg(feature = "redis")]
fn redis(table: &mut Table<'_>) -> Result<sinks::redis::Settings, ConfigError> {
    use sinks::redis::{Settings, Topology};

    let mut settings = Settings::new(table.required("url")?);
    settings.topology = match (table.text("sentinel_master")?, table.optional("cluster")?) {
        (Some(_), Some(true)) => {
            return Err(table.error(
                "cluster",
                "a cluster has no sentinels",
                "remove cluster or sentinel_master",
            ));
        }
        (Some(master), _) => Topology::Sentinel(master),
        (None, Some(true)) => Topology::Cluster,
        (None, _) => Topology::Single,
    };
    settings.username = table.text("username")?;
    settings.password = table.text("password")?;
    settings.tls = tls(table)?;
    settings.topic = table.optional("topic")?.unwrap_or(settings.topic);
    settings.format = format(table)?.unwrap_or(settings.format);
    Ok(settings)
}

#[cfg(feature = "redis")]
fn trim(table: &mut Table<'_>) -> Result<Option<sinks::redis::Trim>, ConfigError> {
    use sinks::redis::Trim;

    match (table.within("max_len", 1..=1u64 << 53)?, table.within("max_age", SECOND..=CENTURY)?) {
        (Some(_), Some(_)) => {
            Err(table.error("max_age", "Redis trims by one rule", "remove max_len or max_age"))
        }
        (length, age) => Ok(length.map(Trim::MaxLen).or(age.map(Trim::MaxAge))),
    }
}

#[cfg(feature = "nats")]
fn nats(table: &mut Table<'_>) -> Result<sinks::nats::Settings, ConfigError> {
    let mut settings = sinks::nats::Settings::new(table.required("url")?);
    settings.username = table.text("username")?;
    settings.password = table.text("password")?;
    settings.token = table.text("token")?;
    settings.credentials_file = table.text("credentials_file")?.map(Into::into);
    settings.tls = tls(table)?;
    settings.topic = table.optional("topic")?.unwrap_or(settings.topic);
    settings.format = format(table)?.unwrap_or(settings.format);
    Ok(settings)
}

#[cfg(feature = "nats")]
fn new_stream(table: &mut Table<'_>) -> Result<Option<sinks::nats::NewStream>, ConfigError> {
    let wanted = table.keys().contains(&"create_stream");
    table.section("create_stream", |table| {
        if !wanted {
            return Ok(None);
        }
        let mut stream =
            sinks::nats::NewStream::new(table.required("name")?, table.required("subjects")?);
        stream.replicas = table.within("replicas", 1..=5u64)?.unwrap_or(1) as u32;
        stream.max_age = table.within::<Duration>("max_age", SECOND..=CENTURY)?;
        stream.duplicate_window = table.within("duplicate_window", SECOND..=CENTURY)?;
        Ok(Some(stream))
    })
}

#[cfg(feature = "kafka")]
fn kafka(table: &mut Table<'_>) -> Result<sinks::kafka::Settings, ConfigError> {
    let mut settings =
        sinks::kafka::Settings::new(table.required::<Vec<String>>("brokers")?.join(","));
    settings.topic = table.optional("topic")?.unwrap_or(settings.topic);
    settings.record_key = table.optional("record_key")?.unwrap_or(settings.record_key);
    settings.format = format(table)?.unwrap_or(settings.format);
    settings.properties = table.optional("properties")?.unwrap_or_default();
    settings.cursor_topic = table.text("cursor_topic")?.unwrap_or(settings.cursor_topic);
    Ok(settings)
}
