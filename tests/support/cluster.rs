//! A PostgreSQL cluster that one test has to itself.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use pgcourier_lab::postgres::{as_server, give_to_server, program};
use tempfile::TempDir;

use super::{Proxy, free_port, scratch, setting};

/// Trusts loopback. `admin` is its superuser, and `app` may log in and replicate.
pub struct Cluster {
    pub port: u16,
    directory: TempDir,
}

/// One of PostgreSQL's programs, of the version under test.
pub fn pg_command(name: &str) -> Command {
    program(name).unwrap()
}

impl Cluster {
    /// Starts a copy of the template, with `settings` added to postgresql.conf.
    pub fn start(settings: &str) -> Self {
        let cluster = Self::without_data();
        cluster.run(
            Command::new("cp")
                .arg("-a")
                .arg(format!("{}/postgres/template", setting("DIR")))
                .arg("data"),
        );
        cluster.configure(settings);
        cluster.ctl(&["start"]);
        cluster
    }

    /// A cluster with only a directory and a port. Run `initdb` or `pg_basebackup` to create
    /// `data`.
    pub fn without_data() -> Self {
        let directory = scratch();
        give_to_server(directory.path()).unwrap();
        Self { port: free_port(), directory }
    }

    /// A streaming standby, whose link to the primary runs through the proxy.
    pub async fn standby(&self) -> (Self, Proxy) {
        let (standby, link) = (Self::without_data(), Proxy::to(self.port).await);
        standby.run(pg_command("pg_basebackup").args([
            "-D",
            "data",
            "-R",
            "-N",
            "-c",
            "fast",
            "-d",
            &format!("postgres://admin@127.0.0.1:{}", self.port),
        ]));
        let conninfo = format!(
            "primary_conninfo = 'host=127.0.0.1 port={} user=admin application_name=standby'",
            link.port
        );
        std::fs::write(standby.data().join("postgresql.auto.conf"), conninfo).unwrap();
        standby.configure("wal_retrieve_retry_interval = 100ms");
        standby.ctl(&["start"]);
        (standby, link)
    }

    pub fn data(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    /// Adds `settings` and this cluster's port to postgresql.conf.
    pub fn configure(&self, settings: &str) {
        let mut file = std::fs::File::options()
            .append(true)
            .open(self.data().join("postgresql.conf"))
            .unwrap();
        writeln!(file, "port = {}\n{settings}", self.port).unwrap();
    }

    /// Runs `pg_ctl` and waits for it.
    pub fn ctl(&self, arguments: &[&str]) {
        self.run(pg_command("pg_ctl").args(["-D", "data", "-w", "-l", "log"]).args(arguments));
    }

    /// Runs `command` as the server's user, beside the data directory.
    pub fn run(&self, command: &mut Command) {
        let output = self.as_server(command).output().unwrap();
        assert!(
            output.status.success(),
            "{command:?}: {}{}",
            String::from_utf8_lossy(&output.stderr),
            self.log()
        );
    }

    pub fn as_server<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        as_server(command, self.directory.path())
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self
            .as_server(pg_command("pg_ctl").args(["stop", "-D", "data", "-w", "-m", "immediate"]))
            .output();
    }
}
