//! A command needs only the secrets that it uses.

use crate::support::{Db, Process, eventually, free_port, pgcourier};

/// Parts of a file that `run` cannot use in this environment, each with what its error says.
fn unusable() -> [(String, &'static str); 7] {
    let port = free_port();
    [
        ("database.replicas = ['${REPLICA_URL}']".into(), "REPLICA_URL"),
        (
            "database.url = '${POOLER_URL}'\ndatabase.direct_url = '${DATABASE_URL}'".into(),
            "POOLER_URL",
        ),
        ("http.token = '${HTTP_TOKEN}'".into(), "HTTP_TOKEN"),
        ("telemetry.otlp_endpoint = '${COLLECTOR_URL}'".into(), "COLLECTOR_URL"),
        ("sinks.a = { type = 'redis-pubsub', url = '${REDIS_URL}' }".into(), "REDIS_URL"),
        ("sinks.b = { type = 'inbox', path = 'x' }".into(), "unknown type"),
        (
            format!(
                "sinks.c = {{ type = 'nats', url = 'tls://127.0.0.1:{port}', cert_file = '/missing', credentials_file = '/missing' }}"
            ),
            "cert_file",
        ),
    ]
}

#[tokio::test]
async fn a_command_that_uses_no_sink_works_without_the_other_secrets() {
    let db = Db::new().await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY); SELECT courier.register_sink('a', false, NULL, NULL, NULL)").await;
    let file = db.file(unusable().map(|(text, _)| text).join("\n"));
    for command in [
        "status",
        "migrate",
        "migrate --check",
        "publish c 1",
        "dead-letters list",
        "replay a --from earliest --no-wait",
        "sinks list",
        "capture add t",
        "rotate-epoch",
        "reshard 9",
    ] {
        db.run(&format!("{command} --config {file}")).await;
    }
    let tail = db.command(&["tail", "--config", &file]);
    eventually("tail prints a message", async || {
        db.publish("tailed", 1).await;
        tail.output().contains("tailed")
    })
    .await;
}

#[tokio::test]
async fn run_and_doctor_need_every_secret() {
    let db = Db::empty().await;
    for (text, cause) in unusable() {
        for command in ["run", "doctor"] {
            let log = db.command(&[command, "--config", &db.file(&text)]).ends_with(2).await.log();
            assert!(log.contains(cause), "{command}: {log}");
        }
    }
}

#[tokio::test]
async fn only_a_command_that_connects_needs_the_database_url() {
    let db = Db::empty().await;
    let file = db.file("database = { url = '${SHOP_URL}', schema = 'mail' }");
    let migrate = |flag| Process::spawn(pgcourier().args(["migrate", flag, "--config", &file]));
    assert!(migrate("--print").ends_with(0).await.output().contains("\"mail\""));
    assert!(migrate("--check").ends_with(2).await.log().contains("SHOP_URL"));
}
