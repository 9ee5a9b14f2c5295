//! The servers, the three relays, and the proxies between them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Result, ensure};
use async_nats::jetstream::stream::Config as StreamConfig;
use futures_util::future::join_all;
use tokio::sync::Mutex;

use super::ledger::SharedLedger;
use super::sinks::{DATABASE, KAFKA, PARTITIONS, PUBSUB_REDIS, REDIS, SINKS, Sink};
use super::writers::TABLES;
use crate::brokers::{self, Broker};
use crate::postgres::{self, Postgres};
use crate::process::{Process, free_port, output, retry};
use crate::proxy::Proxy;

const SETTINGS: &str = "fsync = off\nshared_buffers = 256MB\nmax_prepared_transactions = 50\nmax_wal_senders = 20
    max_replication_slots = 20\nwal_keep_size = 512MB\nwal_retrieve_retry_interval = 100ms\ncheckpoint_timeout = 30s";

pub struct World {
    pub ledger: Arc<SharedLedger>,
    pub cluster: Mutex<Cluster>,
    pub brokers: Vec<Mutex<Broker>>,
    pub ports: Vec<u16>,
    pub relays: Vec<Mutex<Process>>,
    /// Each relay's proxies, indexed by the constants in [`super::sinks`]. Kafka advertises only
    /// one address, so the relays share its proxy.
    pub proxies: Vec<Vec<Arc<Proxy>>>,
    pub writers: Proxy,
    primary: AtomicU16,
    binary: PathBuf,
    directory: PathBuf,
}

pub struct Cluster {
    pub primary: Postgres,
    pub standby: Postgres,
    pub proxy: Proxy,
}

pub fn stream_config(max_message_size: i32) -> StreamConfig {
    let duplicate_window = std::time::Duration::from_secs(600);
    StreamConfig {
        name: "jetstream".into(),
        subjects: vec!["jetstream".into()],
        max_message_size,
        duplicate_window,
        ..Default::default()
    }
}

impl World {
    pub async fn start(directory: &Path, binary: &Path, ledger: Arc<SharedLedger>) -> Result<Self> {
        let advertised = free_port();
        let ((kafka, proxied), primary, redis, nats, live_redis, live_nats) = tokio::try_join!(
            Broker::kafka(directory, advertised, &["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]),
            Postgres::start(directory, SETTINGS),
            Broker::redis(directory, true),
            Broker::nats(directory),
            Broker::redis(directory, false),
            Broker::nats(directory),
        )?;
        for sink in SINKS.iter().filter(|sink| sink.broker == KAFKA) {
            brokers::create_topic(kafka.port, sink.name, PARTITIONS).await?;
        }
        async_nats::jetstream::new(brokers::nats(nats.port).await?)
            .create_stream(stream_config(-1))
            .await?;
        let (brokers, proxy) =
            ([redis, nats, kafka, live_redis, live_nats], Proxy::to(primary.port).await);
        let (ports, to_kafka) = (
            Vec::from_iter(brokers.iter().map(|broker| broker.port)),
            Arc::new(Proxy::between(advertised, proxied).await),
        );
        let mut proxies = Vec::new();
        for _ in 0..3 {
            let own =
                join_all(ports.iter().chain([&primary.port]).map(|port| Proxy::to(*port))).await;
            proxies.push(Vec::from_iter(own.into_iter().map(Arc::new)));
        }
        proxies.iter_mut().for_each(|own| own[KAFKA] = to_kafka.clone());
        let mut world = Self {
            ledger,
            primary: primary.port.into(),
            writers: Proxy::to(primary.port).await,
            cluster: Mutex::new(Cluster {
                standby: primary.standby(proxy.port).await?,
                primary,
                proxy,
            }),
            brokers: brokers.map(Mutex::new).into(),
            ports,
            relays: Vec::new(),
            proxies,
            binary: binary.into(),
            directory: directory.into(),
        };
        postgres::run(world.database(), TABLES).await?;
        for capture in ["by_trigger", "by_slot --via logical", "outbox --outbox"] {
            world.command(&format!("capture add {capture}")).await?;
        }
        world.relays = (0..3)
            .map(|number| world.relay(number, number == 0).map(Mutex::new))
            .collect::<Result<_>>()?;
        Ok(world)
    }

    /// The primary's port.
    pub fn database(&self) -> u16 {
        self.primary.load(Ordering::Relaxed)
    }

    /// Points every proxy at a new primary.
    pub fn move_to(&self, cluster: &Cluster) {
        self.primary.store(cluster.primary.port, Ordering::Relaxed);
        let proxies = self
            .proxies
            .iter()
            .map(|proxies| &*proxies[DATABASE])
            .chain([&self.writers, &cluster.proxy]);
        proxies.for_each(|proxy| proxy.redirect(cluster.primary.port));
    }

    pub fn relay(&self, number: usize, logical: bool) -> Result<Process> {
        let proxies = &self.proxies[number];
        // The short retention is there to make maintenance run often: it runs once per shortest
        // retention.
        let mut config = format!(
            "database.url = '{}'\nsource.mode = '{}'\nrelay = {{ lease = '2s', drain_timeout = '2s' }}\nretention.dead_letters = '3s'\n",
            postgres::url(proxies[DATABASE].port),
            if logical { "logical" } else { "polling" }
        );
        for Sink { name, kind, broker, exactly_once } in SINKS {
            let port = proxies[broker].port;
            let address = match broker {
                KAFKA => format!("brokers = '127.0.0.1:{port}'\nexactly_once = {exactly_once}"),
                REDIS | PUBSUB_REDIS => format!("url = 'redis://127.0.0.1:{port}'"),
                _ => format!("url = 'nats://127.0.0.1:{port}'"),
            };
            config += &format!(
                "[sinks.{name}]\ntype = '{kind}'\ntopic = '{name}'\nformat = 'envelope'\n{address}\n"
            );
        }
        let file = self.directory.join(format!("relay-{number}.toml"));
        std::fs::write(&file, config)?;
        Process::spawn(
            Command::new(&self.binary).env_clear().args(["run", "--config"]).arg(&file),
            &file.with_extension("log"),
        )
    }

    pub async fn command(&self, words: &str) -> Result<String> {
        let mut command = Command::new(&self.binary);
        command
            .env_clear()
            .args(words.split(' '))
            .env("DATABASE_URL", postgres::url(self.database()));
        output(command).await
    }

    pub async fn ensure_relays_run(&self) -> Result<()> {
        for (number, relay) in self.relays.iter().enumerate() {
            ensure!(relay.lock().await.is_running(), "relay {number} ended by itself");
        }
        Ok(())
    }

    /// Does what an operator would: discards the oversized dead letters, unless `keep_poison` is
    /// set, and retries the others.
    pub async fn handle_dead_letters(&self, keep_poison: bool) -> Result<()> {
        let sql =
            "SELECT sink, channel, min(letter), bool_or(size > 1000000) FROM courier.dead_letters
                   WHERE error IS NOT NULL AND NOT discarded AND retry_at IS NULL GROUP BY 1, 2";
        let dead_letters = postgres::connect(self.database()).await?.query(sql, &[]).await?;
        for dead_letter in
            dead_letters.iter().filter(|dead_letter| dead_letter.get(3) && !keep_poison)
        {
            // This fails if the leader has already dealt with it.
            let _ = self
                .command(&format!("dead-letters discard {}", dead_letter.get::<_, i64>(2)))
                .await;
        }
        if dead_letters.iter().any(|dead_letter| !dead_letter.get::<_, bool>(3)) {
            self.command("dead-letters retry --all").await?;
        }
        Ok(())
    }

    pub async fn commit_prepared(&self) -> Result<()> {
        let commit = || async {
            let client = postgres::connect(self.database()).await?;
            for row in client.query("SELECT gid FROM pg_prepared_xacts", &[]).await? {
                client
                    .batch_execute(&format!("COMMIT PREPARED '{}'", row.get::<_, &str>(0)))
                    .await?;
            }
            Ok(())
        };
        retry("prepared transactions", commit).await
    }

    /// Ends every open or prepared transaction of the writers, so that no outcome can still change.
    pub async fn end_transactions(&self) -> Result<()> {
        let sql = "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
                   WHERE backend_type = 'client backend' AND application_name = '' AND pid <> pg_backend_pid()";
        postgres::run(self.database(), sql).await?;
        self.commit_prepared().await
    }
}
