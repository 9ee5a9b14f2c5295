//! A real Kafka Connect worker.

use pgcourier_lab::peers;
use serde_json::{Value, json};

use crate::support::{Db, Process, eventually, free_port, http_client, port_of};

pub const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

pub struct Connect {
    pub process: Process,
    url: String,
}

/// The configuration of a Debezium connector on `db`, with the settings `own` added or replaced.
pub fn connector(db: &Db, prefix: &str, own: Value) -> Value {
    let mut config = json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "slot.name": prefix.replace('-', "_"),
        "publication.name": "debezium",
        "publication.autocreate.mode": "disabled",
        "database.hostname": "127.0.0.1",
        "database.port": db.port,
        "database.user": "app",
        "database.password": "",
        "database.dbname": db.name,
        "topic.prefix": prefix,
        "schema.include.list": "public",
        "message.prefix.exclude.list": "pgcourier.*",
        "topic.creation.default.partitions": 3,
        "topic.creation.default.replication.factor": 1,
        "key.converter": JSON_CONVERTER,
        "value.converter": JSON_CONVERTER,
    });
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    config
}

/// Creates the publication that [`connector`] reads, with the tables that `public` has now.
pub async fn publish_tables(db: &Db) {
    let tables: String =
        db.value("SELECT string_agg(quote_ident(tablename), ', ') FROM pg_tables WHERE schemaname = 'public'").await;
    db.exec(&format!("CREATE PUBLICATION debezium FOR TABLE {tables}")).await;
}

impl Connect {
    pub async fn start(db: &Db) -> Self {
        let (port, options) =
            (free_port(), ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Duser.timezone=UTC"]);
        let java = peers::debezium_on(
            port,
            "offset.flush.interval.ms=500",
            db.directory.path(),
            port_of("KAFKA"),
            &options,
            &[],
        );
        let connect = Self {
            process: Process::spawn(&mut java.unwrap()),
            url: format!("http://127.0.0.1:{port}/connectors"),
        };
        eventually("Kafka Connect answers", async || {
            http_client()
                .get(&connect.url)
                .send()
                .await
                .is_ok_and(|answer| answer.status().is_success())
        })
        .await;
        connect
    }

    pub async fn add(&self, name: &str, config: &Value) {
        let answer = http_client()
            .put(format!("{}/{name}/config", self.url))
            .json(config)
            .send()
            .await
            .unwrap();
        assert!(answer.status().is_success(), "{}", answer.text().await.unwrap());
    }

    pub async fn remove(&self, name: &str) {
        http_client()
            .delete(format!("{}/{name}", self.url))
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
    }

    /// Waits until `count` connectors have finished their snapshots and begun to stream.
    pub async fn streams(&self, count: usize) {
        eventually("Debezium streams", async || {
            self.log().matches("Processing messages").count() >= count
        })
        .await;
    }

    /// Fails if a connector has.
    pub fn log(&self) -> String {
        let log = self.process.log();
        let failure = log
            .find("unrecoverable exception")
            .map(|at| log[at..].lines().filter(|line| !line.starts_with('\t')));
        assert!(failure.is_none(), "{:#?}", Vec::from_iter(failure.into_iter().flatten().take(8)));
        log
    }
}
