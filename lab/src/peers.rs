//! The commands that run Debezium and Centrifugo, which benchmarks and tests compare pgcourier
//! with.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use crate::process::{free_port, setting};

pub const STRING_CONVERTER: &str = "org.apache.kafka.connect.storage.StringConverter";

/// The properties that every connector has.
pub const CONNECTOR: &str = "connector.class=io.debezium.connector.postgresql.PostgresConnector
    plugin.name=pgoutput
    database.hostname=127.0.0.1
    database.password=
    publication.name=debezium
    snapshot.mode=no_data";

pub const OUTBOX_ROUTER: &str = "transforms=outbox
    transforms.outbox.type=io.debezium.transforms.outbox.EventRouter";

/// A standalone Kafka Connect worker with one outbox connector for each item of `connectors`. Each
/// item holds the properties that are specific to that connector.
pub fn debezium(
    directory: &Path,
    kafka: u16,
    java_options: &[&str],
    connectors: &[String],
) -> Result<Command> {
    debezium_on(free_port(), "", directory, kafka, java_options, connectors)
}

/// The same, with its REST API on `port`, and further properties for the `worker`.
pub fn debezium_on(
    port: u16,
    worker: &str,
    directory: &Path,
    kafka: u16,
    java_options: &[&str],
    connectors: &[String],
) -> Result<Command> {
    let worker = format!(
        "bootstrap.servers=127.0.0.1:{kafka}
         listeners=http://127.0.0.1:{port}
         offset.storage.file.filename={}/debezium-{port}.offsets
         plugin.discovery=service_load
         key.converter={STRING_CONVERTER}
         value.converter={STRING_CONVERTER}
         {worker}",
        directory.display()
    );
    let (mut java, jars) = (Command::new("java"), setting("PGCOURIER_TEST_DEBEZIUM_JARS")?);
    java.args(java_options).args(["-Xmx512m", "-cp", &format!("{jars}/*")]);
    java.arg("org.apache.kafka.connect.cli.ConnectStandalone");
    let connectors = connectors.iter().map(|own| format!("{CONNECTOR}\n{OUTBOX_ROUTER}\n{own}"));
    for (number, text) in [worker].into_iter().chain(connectors).enumerate() {
        let path = directory.join(format!("debezium-{port}-{number}.properties"));
        std::fs::write(&path, text)?;
        java.arg(path);
    }
    Ok(java)
}

/// Centrifugo on `port`, with the settings `broker` for both of its PostgreSQL brokers.
pub fn centrifugo(
    directory: &Path,
    port: u16,
    broker: &Value,
    namespaces: &[Value],
) -> Result<Command> {
    let config = json!({
        "http_server": {"address": "127.0.0.1", "port": port},
        "http_api": {"key": "key"},
        "usage_stats": {"disabled": true},
        "broker": {"enabled": true, "type": "postgres", "postgres": broker},
        "map_broker": {"type": "postgres", "postgres": broker},
        "channel": {"namespaces": namespaces},
    });
    let path = directory.join(format!("centrifugo-{port}.json"));
    std::fs::write(&path, config.to_string())?;
    let mut command = Command::new(setting("PGCOURIER_TEST_CENTRIFUGO")?);
    command.env_clear().arg("--config").arg(path);
    Ok(command)
}
