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
    /// The directory of its programs, unless it is of the version under test.
    programs: Option<PathBuf>,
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

    /// Starts a cluster of another build: `OLDEST`, `CURRENT` or `POSTGIS`.
    pub fn of_build(build: &str, settings: &str) -> Self {
        let mut cluster = Self::without_data();
        cluster.programs = Some(setting(&format!("{build}_PG_BIN")).into());
        let options = "-D data -U admin -A trust -E UTF8 --locale=C --no-sync";
        cluster.run(cluster.program("initdb").args(options.split(' ')));
        let usual = "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nwal_level = logical\nfsync = off";
        cluster.configure(&format!("{usual}\n{settings}"));
        cluster.ctl(&["start"]);
        let url = format!("postgres://admin@127.0.0.1:{}/postgres", cluster.port);
        cluster.run(cluster.program("psql").args([
            &url,
            "-c",
            "CREATE ROLE app LOGIN REPLICATION",
        ]));
        cluster
    }

    fn program(&self, name: &str) -> Command {
        self.programs
            .as_ref()
            .map_or_else(|| pg_command(name), |programs| Command::new(programs.join(name)))
    }

    /// A cluster with only a directory and a port. Run `initdb` or `pg_basebackup` to create
    /// `data`.
    pub fn without_data() -> Self {
        let directory = scratch();
        give_to_server(directory.path()).unwrap();
        Self { port: free_port(), directory, programs: None }
    }

    /// A streaming standby, whose link to the primary runs through the proxy.
    pub async fn standby(&self) -> (Self, Proxy) {
        let (mut standby, link) = (Self::without_data(), Proxy::to(self.port).await);
        standby.programs.clone_from(&self.programs);
        standby.run(self.program("pg_basebackup").args([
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
            "primary_conninfo = 'host=127.0.0.1 port={} user=admin dbname=postgres application_name=standby'",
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
        self.run(self.program("pg_ctl").args(["-D", "data", "-w", "-l", "log"]).args(arguments));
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
            .as_server(self.program("pg_ctl").args(["stop", "-D", "data", "-w", "-m", "immediate"]))
            .output();
    }
}
