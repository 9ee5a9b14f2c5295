//! The released binary, and the files of its commit.

use std::path::PathBuf;
use std::process::Command;

use crate::support::{Cluster, Db, Process, setting};

/// The schema version that the release installs.
pub const VERSION: u32 = 16;

/// A file or directory as it is in the release's commit.
pub fn source(path: &str) -> PathBuf {
    PathBuf::from(setting("RELEASE")).join("source").join(path)
}

fn command(db: &Db) -> Command {
    let mut command = Command::new(PathBuf::from(setting("RELEASE")).join("pgcourier"));
    command.env_clear().env("DATABASE_URL", &db.url);
    command
}

/// Like [`Db::run`], with the released binary.
pub async fn run(db: &Db, arguments: &str) -> String {
    Process::spawn(command(db).args(arguments.split(' '))).ends_with(0).await.output()
}

/// Like [`Db::relay`], with the released binary.
pub fn relay(db: &Db, config: &str) -> Process {
    let config = db.file(config);
    Process::spawn_into(command(db).args(["run", "--config", &config]), Some(&db.stdout_path()))
}

/// Has the released binary install its schema in an empty database.
pub async fn install(db: Db, config: &str) -> Db {
    let output = run(&db, &format!("migrate --config {}", db.file(config))).await;
    assert_eq!(output.trim(), format!("installed schema \"courier\" at version {VERSION}"));
    db
}

/// The same on a cluster of its own, with the tables `by_trigger` and `by_wal` captured.
pub async fn install_with_captures(config: &str) -> Db {
    let cluster = Cluster::start("");
    let db = install(Db::create(cluster.port, Some(cluster)).await, config).await;
    for (table, via) in [("by_trigger", "trigger"), ("by_wal", "logical")] {
        db.exec(&format!("CREATE TABLE {table} (id integer PRIMARY KEY, changes integer)")).await;
        run(&db, &format!("capture add {table} --via {via}")).await;
    }
    db
}

/// Upgrades the release's schema with the current binary, and returns what it logged.
pub async fn upgrade(db: &Db) -> String {
    let migrate = db.command(&["migrate"]).ends_with(0).await;
    assert!(migrate.output().contains(&format!("from version {VERSION} ")), "{}", migrate.output());
    migrate.log()
}

/// The current binary's SQL for that upgrade.
pub async fn upgrade_script(db: &Db) -> String {
    db.run(&format!("migrate --print --after {VERSION}")).await
}

/// A transaction's worth of every kind of write, for a database of [`install_with_captures`].
pub fn writes(n: u32) -> String {
    let row = n % 5;
    let change = |table| {
        format!(
            "INSERT INTO {table} AS t VALUES ({row}, 1) ON CONFLICT (id) DO UPDATE SET changes = t.changes + 1"
        )
    };
    format!(
        r#"SELECT courier.publish('load:{row}', '{n}'), courier.put('state', 'k{row}', '{n}'),
                  courier.schedule('timer', '{n}', now());
           SELECT courier.publish_batch('[{{"channel": "batch", "payload": {n}}}]');
           {}; {};"#,
        change("by_trigger"),
        change("by_wal")
    )
}
