//! A Kafka Connect worker whose Debezium connectors come and go, so that its JVM stays warm.

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::debezium::TUNING;
use super::testbed::Testbed;
use crate::peers;
use crate::process::{Process, free_port, retry};

/// For a connector of whole tables: Debezium's change events as JSON, without a schema in each.
pub const JSON_EVENTS: &str = "key.converter=org.apache.kafka.connect.json.JsonConverter
    value.converter=org.apache.kafka.connect.json.JsonConverter
    key.converter.schemas.enable=false
    value.converter.schemas.enable=false";

pub struct Connect<'a> {
    testbed: &'a Testbed,
    pub process: Process,
    port: u16,
}

impl<'a> Connect<'a> {
    /// It starts paused.
    pub async fn start(testbed: &'a Testbed) -> Result<Self> {
        let (port, directory) = (free_port(), testbed.directory.path());
        let mut java = peers::debezium_on(
            port,
            "",
            directory,
            testbed.kafka.port,
            &["-XX:+UseParallelGC"],
            &[],
        )?;
        let connect = Self {
            testbed,
            process: Process::spawn(&mut java, &directory.join("connect.log"))?,
            port,
        };
        retry("starting Kafka Connect", || connect.request("GET", "", String::new())).await?;
        connect.signal(Signal::SIGSTOP).await?;
        Ok(connect)
    }

    async fn request(&self, method: &str, path: &str, body: String) -> Result<()> {
        let (mut socket, mut answer) =
            (tokio::net::TcpStream::connect(("127.0.0.1", self.port)).await?, String::new());
        let head = format!(
            "{method} /connectors{path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}",
            body.len()
        );
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
        socket.read_to_string(&mut answer).await?;
        ensure!(answer.split(' ').nth(1).is_some_and(|status| status.starts_with('2')), "{answer}");
        Ok(())
    }

    /// Pauses or resumes the worker together with its walsender, so that it takes no CPU time from others.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        let walsenders =
            "SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'debezium' AND active";
        for row in self.testbed.client.query(walsenders, &[]).await? {
            kill(Pid::from_raw(row.get(0)), signal)?;
        }
        self.process.signal(signal)
    }

    /// Resumes the worker, and adds a connector for `table`. Its topics start with `name`.
    pub async fn add(&self, name: &str, table: &str, properties: &str) -> Result<()> {
        self.signal(Signal::SIGCONT).await?;
        self.testbed.sql(&format!("CREATE PUBLICATION debezium FOR TABLE {table}")).await?;
        let properties = format!(
            "{}\n{TUNING}\ntopic.prefix={name}\ntable.include.list=public.{table}
             database.port={}\ndatabase.user=app\ndatabase.dbname=postgres\n{properties}",
            peers::CONNECTOR,
            self.testbed.database.port
        );
        let config = serde_json::Value::from_iter(
            properties.lines().filter_map(|line| line.trim().split_once('=')),
        );
        self.request("PUT", &format!("/{name}/config"), config.to_string()).await
    }

    /// Waits until the connector has read the WAL to its end, and then pauses the worker.
    pub async fn pause_when_idle(&self) -> Result<()> {
        let end = self.testbed.number("pg_current_wal_flush_lsn() - '0/0'").await?;
        let has_read = format!(
            "SELECT sent_lsn - '0/0' >= {end} FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid WHERE slot_name = 'debezium'"
        );
        self.testbed.until(&has_read).await?;
        crate::process::sleep(1500).await;
        self.signal(Signal::SIGSTOP).await
    }

    /// Removes the connector with its slot, and pauses the worker.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.signal(Signal::SIGCONT).await?;
        self.request("DELETE", &format!("/{name}"), String::new()).await?;
        let slot = "pg_replication_slots WHERE slot_name = 'debezium'";
        self.testbed.until(&format!("NOT EXISTS (SELECT FROM {slot} AND active)")).await?;
        self.testbed
            .sql(&format!(
                "SELECT pg_drop_replication_slot(slot_name) FROM {slot}; DROP PUBLICATION debezium"
            ))
            .await?;
        self.signal(Signal::SIGSTOP).await
    }
}
