//! A temporary PostgreSQL for the demo, reachable only through a socket in its own directory.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, geteuid};
use tempfile::TempDir;

/// Stopped and deleted when dropped.
pub(super) struct ScratchServer {
    binaries: PathBuf,
    directory: TempDir,
    /// Set if we are root, because PostgreSQL refuses to run as root.
    runs_as: Option<User>,
}

impl ScratchServer {
    pub(super) fn start() -> Result<Self> {
        let binaries = find_binaries().context(
            "cannot find PostgreSQL's initdb\nhint: install the server (apt install postgresql, brew install postgresql), or set PG_BIN",
        )?;
        // Not in TMPDIR: a socket's path is limited to about 100 bytes, and TMPDIR may be that long.
        let directory = tempfile::Builder::new().prefix("pgcourier-demo-").tempdir_in("/tmp")?;
        std::fs::set_permissions(&directory, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        let runs_as = match geteuid().is_root() {
            true => Some(
                User::from_name("nobody")?
                    .context("there is no user nobody to run PostgreSQL as")?,
            ),
            false => None,
        };
        if let Some(user) = &runs_as {
            nix::unistd::chown(directory.path(), Some(user.uid), Some(user.gid))?;
        }
        let server = Self { binaries, directory, runs_as };
        server.run(
            "initdb",
            &["--username=demo", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"],
        )?;
        let options =
            format!("-c listen_addresses='' -p 5432 -k {}", server.directory.path().display());
        server.run("pg_ctl", &["start", "--wait", "--log=log", "-o", &options])?;
        Ok(server)
    }

    pub(super) fn url(&self) -> String {
        format!("postgres://demo@/postgres?host={}&port=5432", self.directory.path().display())
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(self.binaries.join(program));
        command
            .args(arguments)
            .env("PGDATA", "data")
            .current_dir(&self.directory)
            .stdin(Stdio::null());
        // In its own process group it does not get Ctrl-C, so we can stop the relay first.
        command.process_group(0);
        if let Some(user) = &self.runs_as {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        let output = command
            .output()
            .with_context(|| format!("cannot run {program} in {}", self.binaries.display()))?;
        let log = std::fs::read_to_string(self.directory.path().join("log")).unwrap_or_default();
        ensure!(
            output.status.success(),
            "{program} failed: {}{log}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }
}

impl Drop for ScratchServer {
    fn drop(&mut self) {
        let _ = self.run("pg_ctl", &["stop", "--wait", "--mode=immediate"]);
    }
}

/// Looks in `PG_BIN`, then `PATH`, then the directories of Debian's, Red Hat's and Homebrew's
/// packages, newest version first.
fn find_binaries() -> Option<PathBuf> {
    let listed = ["PG_BIN", "PATH"].map(|name| std::env::var_os(name).unwrap_or_default());
    let mut packaged: Vec<_> =
        ["/usr/lib/postgresql", "/usr", "/opt/homebrew/opt", "/usr/local/opt"]
            .iter()
            .flat_map(|parent| Path::new(parent).read_dir().into_iter().flatten().flatten())
            .map(|entry| entry.path().join("bin"))
            .collect();
    packaged.sort();
    let mut candidates =
        listed.iter().flat_map(std::env::split_paths).chain(packaged.into_iter().rev());
    candidates.find(|directory| directory.is_absolute() && directory.join("initdb").is_file())
}
