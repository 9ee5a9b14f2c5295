//! The crate `pgcourier-client`: it stays small, and `pgcourier::channels` still offers all of it.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Arc;

use futures_util::StreamExt;
use pgcourier::Loader;
use pgcourier::channels::{Connections, PgStore, Position, Publish, Store, Subscribe};
use serde_json::json;

use crate::support::Db;

/// Crates that an application should not have to compile in order to publish.
const HEAVY: [&str; 7] =
    ["async-nats", "axum", "clap", "openssl", "opentelemetry", "rdkafka", "redis"];

/// Those of [`HEAVY`] that Cargo builds for a package, directly or not. `openssl-sys` counts as
/// `openssl`, and so on.
fn heavy_dependencies(package: &[&str]) -> BTreeSet<&'static str> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--frozen", "--edges", "normal,build", "--prefix", "none", "--package"])
        .args(package)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    HEAVY.into_iter().filter(|name| tree.lines().any(|line| line.starts_with(name))).collect()
}

#[test]
fn the_client_needs_no_server_code_broker_client_or_openssl() {
    assert_eq!(heavy_dependencies(&["pgcourier-client"]), [].into());
    assert_eq!(
        heavy_dependencies(&["pgcourier-client", "--features", "connect"]),
        ["openssl"].into()
    );
    // The relay needs them all, which shows that the check can find each.
    assert_eq!(heavy_dependencies(&["pgcourier"]), HEAVY.into());
}

#[tokio::test]
async fn code_written_for_the_first_release_still_works() {
    let db = Db::new().await;
    let config = Arc::new(Loader::new().database(&db.url).load().unwrap());
    let boxed = Box::new(config.clone());
    // `configured` once took `&Config`, to which all of these coerce.
    PgStore::configured(&config).await.unwrap();
    PgStore::configured(config.as_ref()).await.unwrap();
    PgStore::configured(&boxed).await.unwrap();
    let connect = tokio::spawn(async move { PgStore::<Connections>::configured(&config).await });
    let store = connect.await.unwrap().unwrap();

    let published = store.publish(Publish::new("c", json!(1))).await.unwrap();
    #[expect(deprecated)]
    let pgcourier::channels::Publication { id, .. } =
        store.subscribe("c", Position::default()).next().await.unwrap().unwrap();
    assert_eq!(Some(id), published.id);
}
