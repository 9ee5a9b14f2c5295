//! Where the tests find servers, programs and files, and how they keep out of each other's way.

use std::path::PathBuf;

/// An environment variable that `scripts/with-servers` sets. `name` omits `PGCOURIER_TEST_`.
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

/// The path of a test certificate or key: `ca`, `other-ca`, `server` or `client`, with `.crt` or
/// `.key`.
pub fn tls_file(name: &str) -> String {
    format!("{}/tls/{name}", setting("DIR"))
}

/// The contents of a file in `config/`.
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
