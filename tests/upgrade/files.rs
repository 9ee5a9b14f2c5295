//! The release's own files. `scripts/check-release-api` compiles its examples and tests.

use super::release;
use crate::support::{Db, Process, pgcourier, port_of};

/// Unlike the checksums, this cannot be satisfied by editing a second file.
#[test]
fn the_released_migrations_are_unchanged() {
    let mut count = 0;
    for file in std::fs::read_dir(release::source("migrations")).unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        if name.ends_with(".sql") {
            let current =
                std::fs::read(format!("{}/migrations/{name}", env!("CARGO_MANIFEST_DIR")));
            assert!(current.unwrap() == std::fs::read(file.path()).unwrap(), "{name} has changed");
            count += 1;
        }
    }
    assert_eq!(count, release::VERSION);
}

#[tokio::test]
async fn a_relay_starts_with_each_released_configuration_file() {
    let db = Db::alone("").await;
    let files = std::fs::read_dir(release::source("config")).unwrap();
    let files = files.map(|file| file.unwrap().path());
    let files = Vec::from_iter(files.filter(|file| file.extension().unwrap() == "toml"));
    assert!(!files.is_empty());
    for file in files {
        let address = |server| format!("127.0.0.1:{}", port_of(server));
        let relay = Process::spawn(pgcourier().args(["run", "--config"]).arg(&file).envs([
            ("DATABASE_URL", db.url.clone()),
            ("REDIS_URL", format!("redis://{}", address("REDIS"))),
            ("NATS_URL", format!("nats://{}", address("NATS"))),
            ("KAFKA_BROKERS", address("KAFKA")),
        ]));
        if file.ends_with("centrifugo.toml") {
            // The relay has accepted the file, and waits for Centrifugo to create its table.
            relay.logs("there is no table cf_stream").await;
            continue;
        }
        db.until("SELECT bool_and(leader IS NOT NULL) FROM courier.cursors").await;
        relay.stop().await;
        db.exec("DELETE FROM courier.sinks").await;
    }
}
