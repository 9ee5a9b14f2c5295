//! The `[sinks.NAME]` section.

use std::collections::BTreeMap;

use toml::{Table, Value};

use super::captures::Selection;
use super::connector::Connector;
use super::transforms::Routing;
use crate::debezium::options::Options;

/// The connector's settings that the sink's `debezium` table takes as they are.
const OPTIONS: &str = "decimal.handling.mode time.precision.mode interval.handling.mode binary.handling.mode \
    hstore.handling.mode include.unknown.datatypes tombstones.on.delete skipped.operations unavailable.value.placeholder \
    schema.name.adjustment.mode field.name.adjustment.mode extended.headers.enabled";
/// The producer's settings that librdkafka has under the same names, and that are not secret.
const PROPERTIES: [&str; 4] =
    ["compression.type", "linger.ms", "security.protocol", "sasl.mechanism"];

pub(super) fn read(
    connector: &mut Connector,
    prefix: &str,
    selection: &Selection,
    routing: &Routing,
) -> Table {
    let brokers = connector.take("producer.override.bootstrap.servers").unwrap_or_else(|| {
        connector.note("to do: set KAFKA_BROKERS, and add the worker's TLS and SASL settings to the sink's properties");
        "${KAFKA_BROKERS:-127.0.0.1:9092}".into()
    });
    let [key, value] = ["key", "value"].map(|role| converter(connector, role));
    let mut sink = Table::new();
    let mut set = |key: &str, value: Value| sink.insert(key.into(), value);
    for (key, text) in [
        ("type", "kafka"),
        ("brokers", &brokers),
        ("format", "debezium"),
        ("topic_prefix", prefix),
        ("converter", value),
    ] {
        set(key, text.into());
    }
    if key != value {
        set("key_converter", key.into());
    }
    if let Some(topic) = &routing.topic {
        set("topic", topic.as_str().into());
    }
    match routing.outbox {
        Some(_) => connector.note(
            "to do: if the database has other captures or publishers, limit the sink with channels",
        ),
        None => {
            _ = set(
                "channels",
                Vec::from_iter(selection.tables.iter().map(|table| format!("{table}:*"))).into(),
            )
        }
    }
    let properties = PROPERTIES.iter().filter_map(|name| {
        Some(((*name).into(), connector.take(&format!("producer.override.{name}"))?.into()))
    });
    let properties = properties.collect();
    let registry = if [key, value].contains(&"avro") { registry(connector) } else { Table::new() };
    let tables = [
        ("properties", properties),
        ("schema_registry", registry),
        ("debezium", options(connector, routing, value)),
        ("create_topics", new_topics(connector)),
    ];
    for (key, table) in tables.into_iter().filter(|(_, table)| !table.is_empty()) {
        set(key, table.into());
    }
    sink
}

fn converter(connector: &mut Connector, role: &str) -> &'static str {
    let name = format!("{role}.converter");
    let has_schemas = connector
        .take(&format!("{name}.schemas.enable"))
        .is_none_or(|text| !text.eq_ignore_ascii_case("false"));
    let json = if has_schemas { "json-schemas" } else { "json" };
    match connector.take_raw(&name).as_deref() {
        Some("org.apache.kafka.connect.json.JsonConverter") => json,
        Some("io.confluent.connect.avro.AvroConverter") => "avro",
        Some(class)
            if [
                ".StringConverter",
                ".ByteArrayConverter",
                ".BinaryDataConverter",
                ".ByteBufferConverter",
            ]
            .iter()
            .any(|end| class.ends_with(end)) =>
        {
            "string"
        }
        Some(class) => {
            connector.not_carried(
                &name,
                format_args!(
                    "pgcourier has no {class}, so consumers will get other bytes than now"
                ),
            );
            json
        }
        None => {
            connector.note(format!("to do: check the worker's {name}; the connector has none, so Connect's usual {json} is assumed"));
            json
        }
    }
}

fn registry(connector: &mut Connector) -> Table {
    let mut both = |name: &str| {
        ["value", "key"].map(|role| connector.take(&format!("{role}.converter.{name}")))
    };
    let urls = Vec::from_iter(both("schema.registry.url").into_iter().flatten());
    both("basic.auth.credentials.source");
    let logins = [
        "value.converter.",
        "key.converter.",
        "value.converter.schema.registry.",
        "key.converter.schema.registry.",
    ];
    let has_login = logins
        .map(|start| connector.take_secret(&format!("{start}basic.auth.user.info")))
        .contains(&true);
    let first =
        urls.first().and_then(|urls| urls.split(',').next()).filter(|url| !url.contains('@'));
    if first.is_none() {
        connector.note("to do: set SCHEMA_REGISTRY_URL");
    } else if urls.iter().any(|url| Some(&**url) != first) {
        connector
            .not_carried("value.converter.schema.registry.url", "only the first registry is used");
    }
    let mut table =
        Table::from_iter([("url".into(), first.unwrap_or("${SCHEMA_REGISTRY_URL}").into())]);
    if has_login {
        connector.note("to do: set SCHEMA_REGISTRY_USERNAME and SCHEMA_REGISTRY_PASSWORD; basic.auth.user.info is a secret, and is not copied");
        table.extend(["username", "password"].map(|key| {
            (key.into(), format!("${{SCHEMA_REGISTRY_{}}}", key.to_uppercase()).into())
        }));
    }
    table
}

fn options(connector: &mut Connector, routing: &Routing, converter: &str) -> Table {
    let mut given =
        Vec::from_iter(OPTIONS.split(' ').filter_map(|name| Some((name, connector.take(name)?))));
    given.extend(routing.options.iter().cloned());
    let [_, replaces] = ["key", "value"]
        .map(|role| connector.take(&format!("{role}.converter.replace.null.with.default")));
    given.extend(replaces.map(|value| ("replace.null.with.default", value)));
    if connector
        .take("value.converter.ignore.default.for.nullables")
        .is_some_and(|value| value == "true")
    {
        given.push(("replace.null.with.default", "false".into()));
    }
    given.retain(|(name, value)| {
        let problem = match Options::parse(&BTreeMap::from([((*name).into(), value.clone())])) {
            Ok(options) if options.expands_json_payload && converter != "json" => {
                "it works only with JSON without schemas".into()
            }
            Ok(_) => return true,
            Err(_) => format!("the value {value} is not supported"),
        };
        connector.not_carried(name, problem);
        false
    });
    given.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn new_topics(connector: &mut Connector) -> Table {
    const START: &str = "topic.creation.default.";
    let (mut table, mut config) = (Table::new(), Table::new());
    let names = connector.names_starting(START);
    for name in &names {
        let Some(value) = connector.take(name) else { continue };
        match (&name[START.len()..], value.parse::<i64>()) {
            // This asks for the broker's default.
            ("partitions" | "replication.factor", Ok(-1)) => {}
            ("partitions", Ok(count)) => _ = table.insert("partitions".into(), count.into()),
            ("replication.factor", Ok(count)) => _ = table.insert("replicas".into(), count.into()),
            (setting, _) => _ = config.insert(setting.into(), value.into()),
        }
    }
    if !config.is_empty() || (table.is_empty() && !names.is_empty()) {
        table.insert("config".into(), config.into());
    }
    table
}
