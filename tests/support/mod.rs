//! What the tests are built from. Servers are real; a test whose server is missing fails.

mod broker;
mod browser;
mod cluster;
mod database;
mod listener;
mod process;
mod seen;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use broker::{Broker, Kind};
pub use browser::Browser;
pub use cluster::{Cluster, pg_command};
pub use database::{Db, Mode, pgcourier};
pub use listener::{Listener, http_client, json_answer};
pub use pgcourier_lab::process::free_port;
pub use pgcourier_lab::proxy::{Fault, Proxy};
pub use process::Process;
pub use seen::{Seen, assert_in_order, first_deliveries};

/// Far longer than anything takes; it only turns a hang into a failure.
pub const TIMEOUT: Duration = Duration::from_secs(90);

/// Waits until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(5));
    while !condition().await {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// A variable that `scripts/with-servers` sets, without its prefix.
pub fn setting(name: &str) -> String {
    pgcourier_lab::process::setting(&format!("PGCOURIER_TEST_{name}")).unwrap()
}

/// A program that Cargo built with the tests, by its path in the profile's directory.
pub fn built(program: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_BIN_EXE_pgcourier")).with_file_name("").join(program)
}

/// The port of a shared server.
pub fn port_of(server: &str) -> u16 {
    setting(server).parse().unwrap()
}

/// A file of the private authority: `ca`, `other-ca`, `server` or `client`, `.crt` or `.key`.
pub fn tls_file(name: &str) -> String {
    format!("{}/tls/{name}", setting("DIR"))
}

/// A file in `config/`.
pub fn example(name: &str) -> String {
    std::fs::read_to_string(format!("{}/config/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A name that no other test uses, valid as a database, a topic and a subject.
pub fn unique() -> String {
    format!("t{:012x}", fastrand::u64(..) >> 16)
}

/// A directory that any user may enter, removed when dropped.
pub fn scratch() -> tempfile::TempDir {
    let directory = tempfile::tempdir_in(PathBuf::from(setting("DIR"))).unwrap();
    std::fs::set_permissions(&directory, std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    directory
}

/// Makes `name::polling` and `name::logical` of each `async fn name(mode: Mode)`.
macro_rules! in_both_modes {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn polling() {
                super::$test($crate::support::Mode::Polling).await;
            }

            #[tokio::test]
            async fn logical() {
                super::$test($crate::support::Mode::Logical).await;
            }
        }
    )+};
}
pub(crate) use in_both_modes;

/// Makes `name::trigger` and `name::logical` of each `async fn name(via: &str)`.
macro_rules! by_both_routes {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn trigger() {
                super::$test("trigger").await;
            }

            #[tokio::test]
            async fn logical() {
                super::$test("logical").await;
            }
        }
    )+};
}
pub(crate) use by_both_routes;

/// Makes a test of `async fn name(kind: Kind)` for each kind of sink that is listed.
macro_rules! on_sinks {
    ($test:ident: $($name:ident),+ $(,)?) => {
        mod $test {$(
            #[tokio::test]
            async fn $name() {
                super::$test($crate::support::Kind::named(stringify!($name))).await;
            }
        )+}
    };
}
pub(crate) use on_sinks;
