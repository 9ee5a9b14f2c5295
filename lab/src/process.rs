//! Child processes that are killed when the experiment ends, and the directory for their files.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

pub fn scratch() -> Result<TempDir> {
    let directory = tempfile::Builder::new().prefix("pgcourier-lab-").tempdir()?;
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o755))?;
    Ok(directory)
}

/// A free port. It is lower than the ports that `scripts/with-servers` uses and those that the
/// kernel gives to clients, so nothing takes it while its server restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let base = 10_000 + (std::process::id() % 28) as u16 * 500;
    loop {
        let port = base + TAKEN.fetch_add(1, Ordering::Relaxed);
        // Probe by connecting, not by binding. A child that is being spawned could inherit a
        // probing listener, and would then be mistaken for the server.
        if std::net::TcpStream::connect(("127.0.0.1", port)).is_err() {
            return port;
        }
    }
}

/// An environment variable that the scripts set.
pub fn setting(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| {
        format!("{name} is not set; use scripts/test, scripts/torture or scripts/bench")
    })
}

pub async fn sleep(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// Retries `step` until it succeeds, for at most two minutes.
pub async fn retry<T, F: Future<Output = Result<T>>>(
    what: &str,
    mut step: impl FnMut() -> F,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match step().await {
            Err(_) if start.elapsed() < Duration::from_secs(120) => sleep(50).await,
            result => return result.with_context(|| format!("gave up on {what}")),
        }
    }
}

/// Runs `command` until it exits, and returns its standard output.
pub async fn output(command: Command) -> Result<String> {
    let mut command = tokio::process::Command::from(command);
    let done = command.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    ensure!(done.status.success(), "{command:?}: {}", String::from_utf8_lossy(&done.stderr));
    Ok(String::from_utf8_lossy(&done.stdout).into())
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    pub log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        command.stdout(File::options().create(true).append(true).open(log)?);
        Self::spawn_with_output(command, log)
    }

    /// Like [`spawn`](Self::spawn), but standard output goes wherever `command` already sends it.
    pub fn spawn_with_output(command: &mut Command, log: &Path) -> Result<Self> {
        command.stdin(Stdio::null()).stderr(File::options().create(true).append(true).open(log)?);
        Ok(Self {
            child: command.spawn().with_context(|| format!("cannot run {command:?}"))?,
            log: log.into(),
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.id() as i32), signal)?)
    }

    /// Waits for the process to exit. Returns `None` if a signal killed it.
    pub fn exit_code(&mut self) -> Result<Option<i32>> {
        Ok(self.child.wait()?.code())
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Sends `signal`, and waits for the process to exit.
    pub async fn end(&mut self, signal: Signal) -> Result<()> {
        let start = Instant::now();
        if self.is_running() {
            self.signal(signal)?;
        }
        while self.is_running() {
            ensure!(
                start.elapsed() < Duration::from_secs(90),
                "the process of {} does not stop",
                self.log.display()
            );
            sleep(10).await;
        }
        Ok(())
    }

    /// A memory field of `/proc/PID/status`, in MB: `VmRSS` for the current use, or `VmHWM` for the
    /// peak.
    pub fn memory(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let figure = status
            .lines()
            .find(|line| line.starts_with(field))
            .and_then(|line| line.split_whitespace().nth(1));
        Ok(figure.context("the process has ended")?.parse::<f64>()? / 1024.0)
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/fd", self.id()))?.count())
    }

    /// The processor time that it has used, in seconds.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id()))?;
        let ticks = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
        Ok(ticks.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
