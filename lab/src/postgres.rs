//! A PostgreSQL cluster that trusts loopback. `app` is its superuser.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use nix::unistd::{User, geteuid};
use tokio_postgres::{Client, NoTls};

use crate::process::{free_port, output, setting};

/// Stopped and deleted when dropped.
pub struct Postgres {
    pub port: u16,
    directory: PathBuf,
}

pub fn url(port: u16) -> String {
    url_of(port, "postgres")
}

pub fn url_of(port: u16, database: &str) -> String {
    format!("postgres://app@127.0.0.1:{port}/{database}")
}

pub async fn connect(port: u16) -> Result<Client> {
    connect_to(&url(port)).await
}

pub async fn connect_to(url: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// Runs `sql` on a connection of its own.
pub async fn run(port: u16, sql: &str) -> Result<()> {
    Ok(connect(port).await?.batch_execute(sql).await?)
}

pub fn program(name: &str) -> Result<Command> {
    Ok(Command::new(Path::new(&setting("PG_BIN")?).join(name)))
}

/// PostgreSQL refuses to run as root.
fn server_user() -> Option<User> {
    User::from_name("nobody").ok().flatten().filter(|_| geteuid().is_root())
}

pub fn give_to_server(directory: &Path) -> Result<()> {
    let user = server_user();
    Ok(nix::unistd::chown(
        directory,
        user.as_ref().map(|user| user.uid),
        user.map(|user| user.gid),
    )?)
}

/// Makes `command` run as the server's user, in `directory`.
pub fn as_server<'a>(command: &'a mut Command, directory: &Path) -> &'a mut Command {
    if let Some(user) = server_user() {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command.current_dir(directory)
}

impl Postgres {
    pub async fn start(parent: &Path, settings: &str) -> Result<Self> {
        let cluster = Self::without_data(parent)?;
        output(cluster.command("initdb", "-D data -U app -A trust -E UTF8 --locale=C --no-sync")?)
            .await?;
        let fixed =
            "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nwal_level = logical";
        std::fs::write(
            cluster.directory.join("data/postgresql.conf"),
            format!("{fixed}\n{settings}\n"),
        )?;
        cluster.ctl("start").await?;
        Ok(cluster)
    }

    /// Starts a standby of this cluster. It replicates through the port `proxy`.
    pub async fn standby(&self, proxy: u16) -> Result<Self> {
        let standby = Self::without_data(self.directory.parent().unwrap_or(&self.directory))?;
        output(standby.command(
            "pg_basebackup",
            &format!("-D data -R -N -c fast --no-manifest -d {}", url(self.port)),
        )?)
        .await?;
        std::fs::write(
            standby.directory.join("data/postgresql.auto.conf"),
            format!("primary_conninfo = '{}'", url(proxy)),
        )?;
        standby.ctl("start").await?;
        Ok(standby)
    }

    fn without_data(parent: &Path) -> Result<Self> {
        let port = free_port();
        let directory = parent.join(format!("postgres-{port}"));
        std::fs::create_dir(&directory)?;
        give_to_server(&directory)?;
        Ok(Self { port, directory })
    }

    pub async fn ctl(&self, arguments: &str) -> Result<()> {
        output(self.command("pg_ctl", &format!("-D data -w -t 120 -l log {arguments}"))?)
            .await
            .map(drop)
    }

    fn command(&self, name: &str, arguments: &str) -> Result<Command> {
        let mut command = program(name)?;
        as_server(&mut command, &self.directory)
            .args(arguments.split(' '))
            .env("PGPORT", self.port.to_string());
        Ok(command)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ =
            self.command("pg_ctl", "-D data -w -m immediate stop").map(|mut stop| stop.output());
        let _ = std::fs::remove_dir_all(self.directory.join("data"));
    }
}
