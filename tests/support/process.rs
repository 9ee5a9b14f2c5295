//! A child process that ends with its test.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::{eventually, scratch};

pub struct Process {
    child: Child,
    directory: TempDir,
    output: PathBuf,
}

impl Process {
    /// Keeps standard output and standard error in files.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_into(command, None)
    }

    /// Appends standard output to `output`, which several processes may share.
    pub fn spawn_into(command: &mut Command, output: Option<&Path>) -> Self {
        let directory = scratch();
        let output = output.map_or_else(|| directory.path().join("out"), Into::into);
        let append = |path: &Path| File::options().create(true).append(true).open(path).unwrap();
        command
            .stdin(Stdio::null())
            .stdout(append(&output))
            .stderr(append(&directory.path().join("log")));
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { child, directory, output }
    }

    /// Spawns a server and waits until it listens on `port`.
    pub async fn serve(command: &mut Command, port: u16) -> Self {
        let server = Self::spawn(command);
        eventually("the server listens", async || {
            std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
        })
        .await;
        server
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.directory.path().join("log")).unwrap()).into()
    }

    pub fn output(&self) -> String {
        std::fs::read_to_string(&self.output).unwrap()
    }

    pub async fn logs(&self, text: &str) {
        eventually(&format!("the log says {text:?}"), async || self.log().contains(text)).await;
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the end, and returns the exit status, if not ended by a signal.
    pub async fn exit_code(&mut self) -> Option<i32> {
        eventually("the process ends", async || !self.is_running()).await;
        self.child.wait().unwrap().code()
    }

    /// Waits for the end, and checks the exit status.
    pub async fn ends_with(mut self, code: i32) -> Self {
        assert_eq!(self.exit_code().await, Some(code));
        self
    }

    /// Sends SIGTERM and expects a clean end.
    pub async fn stop(self) -> Self {
        self.signal(Signal::SIGTERM);
        self.ends_with(0).await
    }

    /// The most memory that it has had resident, in MB.
    pub fn peak_memory(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
    }
}

/// SIGKILL.
impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- process {}\n{}",
                self.id(),
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}
