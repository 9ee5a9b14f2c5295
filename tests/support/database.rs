//! A database for one test, and relays on it.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, NoTls};

use super::{Cluster, Process, Seen, eventually, first_deliveries, port_of, scratch, unique};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Polling,
    Logical,
}

impl Mode {
    pub fn name(self) -> &'static str {
        if self == Self::Polling { "polling" } else { "logical" }
    }

    /// A configuration with this mode and a `stdout` sink named `out`, whose table comes last.
    pub fn to_stdout(self) -> String {
        format!("source.mode = '{}'\n[sinks.out]\ntype = 'stdout'\n", self.name())
    }
}

/// The binary under test, with nothing from this process's environment.
pub fn pgcourier() -> Command {
    let mut command = Command::new(super::built("pgcourier"));
    command.env_clear();
    command
}

/// A test's database. It is owned by `app`, which is not a superuser.
pub struct Db {
    pub name: String,
    pub port: u16,
    /// What relays and commands are given as `DATABASE_URL`.
    pub url: String,
    pub client: Client,
    pub directory: TempDir,
    pub cluster: Option<Cluster>,
}

impl Db {
    /// On the shared cluster, with the schema installed.
    pub async fn new() -> Self {
        Self::empty().await.migrated().await
    }

    /// On the shared cluster, with no schema.
    pub async fn empty() -> Self {
        Self::create(port_of("POSTGRES"), None).await
    }

    /// On a cluster of its own, with the schema installed. Logical mode needs this, because a
    /// replication slot waits for and decodes every transaction in its cluster, other tests'
    /// included.
    pub async fn alone(settings: &str) -> Self {
        let cluster = Cluster::start(settings);
        Self::create(cluster.port, Some(cluster)).await.migrated().await
    }

    /// Like [`Self::alone`], with the faster compression if the server was built with it.
    pub async fn for_large_values() -> Self {
        let db = Self::alone("").await;
        let has_lz4 = "SELECT 'lz4' = ANY (enumvals) FROM pg_settings WHERE name = 'default_toast_compression'";
        if db.value::<bool>(has_lz4).await {
            let set = "SET default_toast_compression = lz4";
            db.exec(&format!("{set}; ALTER DATABASE {} {set}", db.name)).await;
        }
        db
    }

    /// Like [`Self::alone`], on [another build](Cluster::of_build) of PostgreSQL.
    pub async fn on_build(build: &str, settings: &str) -> Self {
        let cluster = Cluster::of_build(build, settings);
        Self::create(cluster.port, Some(cluster)).await.migrated().await
    }

    /// A WIN1252 database on a cluster of its own, with no schema.
    pub async fn western() -> Self {
        let cluster = Cluster::start("");
        let create = "CREATE DATABASE western OWNER app ENCODING WIN1252 TEMPLATE template0";
        connect(cluster.port, "admin", "postgres").await.batch_execute(create).await.unwrap();
        Self::open(cluster.port, "western", Some(cluster)).await
    }

    pub async fn create(port: u16, cluster: Option<Cluster>) -> Self {
        let name = unique();
        let admin = connect(port, "admin", "postgres").await;
        admin.batch_execute(&format!("CREATE DATABASE {name} OWNER app")).await.unwrap();
        Self::open(port, &name, cluster).await
    }

    /// A database that exists already.
    pub async fn open(port: u16, name: &str, cluster: Option<Cluster>) -> Self {
        let url = format!("postgres://app@127.0.0.1:{port}/{name}");
        Self {
            client: connect(port, "app", name).await,
            name: name.into(),
            port,
            url,
            directory: scratch(),
            cluster,
        }
    }

    pub async fn with_one_shard() -> Self {
        Self::empty().await.migrated_with_one_shard().await
    }

    pub async fn alone_with_one_shard() -> Self {
        let cluster = Cluster::start("");
        Self::create(cluster.port, Some(cluster)).await.migrated_with_one_shard().await
    }

    async fn migrated_with_one_shard(self) -> Self {
        self.run(&format!("migrate --config {}", self.file("database.shards = 1"))).await;
        self
    }

    pub async fn migrated(self) -> Self {
        self.command(&["migrate"]).ends_with(0).await;
        self
    }

    pub fn cluster(&self) -> &Cluster {
        self.cluster.as_ref().unwrap()
    }

    pub async fn connect(&self) -> Client {
        self.connect_as("app").await
    }

    pub async fn connect_as(&self, role: &str) -> Client {
        connect(self.port, role, &self.name).await
    }

    /// A new connection on which `sql` has run in a transaction that is still open.
    pub async fn begin(&self, sql: &str) -> Client {
        let client = self.connect().await;
        client.batch_execute(&format!("BEGIN; {sql}")).await.unwrap();
        client
    }

    pub async fn exec(&self, sql: &str) {
        self.client.batch_execute(sql).await.unwrap();
    }

    pub async fn value<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.client.query_one(sql, &[]).await.unwrap().get(0)
    }

    /// Waits until the SQL expression `condition` is true.
    pub async fn until(&self, condition: &str) {
        let sql = format!("SELECT coalesce(({condition}), false)");
        eventually(condition, async || self.value(&sql).await).await;
    }

    /// Publishes the number `n` on `channel`.
    pub async fn publish(&self, channel: &str, n: i64) {
        self.client
            .execute("SELECT courier.publish($1, to_jsonb($2::bigint))", &[&channel, &n])
            .await
            .unwrap();
    }

    /// Publishes the numbers 1 to `count` in one transaction, in turn on `channels` channels named
    /// `c:0`, `c:1` and so on.
    pub async fn publish_many(&self, count: usize, channels: usize) {
        self.exec(&format!(
            "SELECT count(*) FROM generate_series(1, {count}, 20000) AS first, courier.publish_batch((
                 SELECT jsonb_agg(jsonb_build_object('channel', 'c:' || n % {channels}, 'payload', n))
                 FROM generate_series(first, least(first + 19999, {count})) AS n))"
        ))
        .await;
    }

    /// Writes a configuration file, and returns its path.
    pub fn file(&self, text: impl AsRef<[u8]>) -> String {
        let path = self.directory.path().join(format!("{}.toml", unique()));
        std::fs::write(&path, text).unwrap();
        path.to_str().unwrap().into()
    }

    pub fn command(&self, arguments: &[&str]) -> Process {
        Process::spawn(pgcourier().args(arguments).env("DATABASE_URL", &self.url))
    }

    /// Runs a command, given as space-separated words, and returns its output. It must succeed.
    pub async fn run(&self, command: &str) -> String {
        self.command(&Vec::from_iter(command.split(' '))).ends_with(0).await.output()
    }

    /// Runs a command that must fail with status 1, and returns its error.
    pub async fn refusal(&self, command: &str) -> String {
        self.command(&Vec::from_iter(command.split(' '))).ends_with(1).await.log()
    }

    pub async fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.run("status --json").await).unwrap()
    }

    /// Waits until `status` prints `text`, and returns all that it printed.
    pub async fn status_says(&self, text: &str) -> String {
        let mut status = String::new();
        eventually(text, async || {
            status = self.run("status").await;
            status.contains(text)
        })
        .await;
        status
    }

    /// Waits until a relay has read the capture slot, if there is one, up to here.
    pub async fn slot_is_read(&self) {
        self.exec("SELECT pg_logical_emit_message(true, 'mark', '')").await;
        let end: String = self.value("SELECT pg_current_wal_flush_lsn()::text").await;
        self.until(&format!("SELECT coalesce(bool_and(confirmed_flush_lsn >= '{end}'), true) FROM courier.capture_slot_state")).await;
    }

    /// The payloads in the stream that were captured from tables, in the order of their changes.
    pub async fn captured(&self) -> Vec<(String, serde_json::Value)> {
        self.slot_is_read().await;
        let sql =
            "SELECT channel, payload FROM courier.stream ORDER BY payload #> '{source,position}'";
        self.client
            .query(sql, &[])
            .await
            .unwrap()
            .iter()
            .map(|row| (row.get(0), row.get(1)))
            .collect()
    }

    /// Waits until the trigger function of every capture has been written for its table as it is now.
    pub async fn triggers_are_current(&self) {
        self.until(
            "SELECT count(*) = 0 FROM courier.captures WHERE via = 'trigger' AND NOT EXISTS (
                 SELECT FROM pg_trigger JOIN pg_proc f ON f.oid = tgfoid
                 WHERE tgrelid = relation AND strpos(prosrc, courier.columns_digest(relation)::text) > 0)",
        )
        .await;
    }

    /// Starts a relay with this configuration. All relays of a `Db` share their standard output.
    pub fn relay(&self, config: &str) -> Process {
        self.relay_from(&self.file(config))
    }

    /// Like [`Self::relay`], with the file at `path`.
    pub fn relay_from(&self, path: &str) -> Process {
        let mut command = pgcourier();
        command.args(["run", "--config", path]).env("DATABASE_URL", &self.url);
        Process::spawn_into(&mut command, Some(&self.stdout_path()))
    }

    /// Starts a relay to standard output, and waits until every shard is on the feed of `mode`.
    pub async fn relay_in(&self, mode: Mode) -> Process {
        let relay = self.relay(&mode.to_stdout());
        relay.logs("relaying").await;
        self.led_in(mode, &relay).await;
        relay
    }

    /// Waits until `relay` leads every shard of every sink, on the feed of `mode`.
    pub async fn led_in(&self, mode: Mode, relay: &Process) {
        let (feed, pid) = (mode.name(), relay.id());
        let is_led = format!("coalesce(feed = '{feed}' AND leader LIKE '%:{pid}', false)");
        self.until(&format!("SELECT bool_and({is_led}) FROM courier.cursors")).await;
    }

    /// Waits until there is a sink, and every sink's checkpoint covers every committed row.
    pub async fn drained(&self) {
        self.until(
            "SELECT bool_and(s.seq IS NULL)
             FROM courier.cursors c
             CROSS JOIN unnest(c.holes + int8multirange(int8range(c.highest + 1, 9223372036854775807))) AS pending
             LEFT JOIN LATERAL (SELECT seq FROM courier.stream
                                WHERE shard = c.shard AND seq >= lower(pending) AND seq < upper(pending)
                                ORDER BY seq LIMIT 1) AS s ON true",
        )
        .await;
    }

    pub fn stdout_path(&self) -> PathBuf {
        self.directory.path().join("stdout")
    }

    /// What the relays have written to standard output so far.
    pub fn seen(&self) -> Vec<Seen> {
        Seen::in_file(&self.stdout_path())
    }

    /// Waits until `count` distinct messages are on standard output, and returns all deliveries so
    /// far.
    pub async fn sees(&self, count: usize) -> Vec<Seen> {
        eventually(&format!("{count} have arrived"), async || {
            first_deliveries(&self.seen()).len() >= count
        })
        .await;
        self.seen()
    }
}

async fn connect(port: u16, role: &str, database: &str) -> Client {
    let url = format!("postgres://{role}@127.0.0.1:{port}/{database}");
    let (client, connection) = tokio_postgres::connect(&url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}
