//! Avro, with a real schema registry and a reader that is not ours.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{debezium_sink, values};
use crate::support::{
    Db, Fault, Process, Proxy, Record, eventually, free_port, http_client, records, records_until,
    setting, unique,
};

/// Reads a file of `[schema, base64]` pairs, and prints their values as JSON with bytes in base64. Unless it is
/// given `logical`, it leaves logical types as numbers and bytes.
const READER: &str = r#"
import base64, io, json, math, sys, fastavro
if sys.argv[2] != "logical": fastavro.read.LOGICAL_READERS.clear()
def plain(v):
    if isinstance(v, dict): return {name: plain(field) for name, field in v.items()}
    if isinstance(v, list): return [plain(item) for item in v]
    if isinstance(v, bytes): return base64.b64encode(v).decode()
    return json.dumps(v) if isinstance(v, float) and not math.isfinite(v) else v
def read(schema, data):
    data = io.BytesIO(base64.b64decode(data))
    value = fastavro.schemaless_reader(data, json.loads(schema))
    assert data.read() == b""
    return plain(value)
print(json.dumps([read(*pair) for pair in json.load(open(sys.argv[1]))], default=str))
"#;

struct Registry {
    _process: Process,
    port: u16,
}

impl Registry {
    async fn start() -> Self {
        let (port, mut java) = (free_port(), Command::new("java"));
        java.args([
            "-Xmx512m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-Dquarkus.http.host=127.0.0.1",
        ]);
        java.arg(format!("-Dquarkus.http.port={port}")).args(["-jar", &setting("REGISTRY_JAR")]);
        let registry = Self { _process: Process::serve(&mut java, port).await, port };
        eventually("the registry answers", async || {
            http_client()
                .get(url(port, "/subjects"))
                .send()
                .await
                .is_ok_and(|answer| answer.status().is_success())
        })
        .await;
        registry
    }

    async fn call(&self, method: reqwest::Method, path: &str, body: Value) -> Value {
        let mut request = http_client().request(method, url(self.port, path));
        if !body.is_null() {
            request = request.json(&body);
        }
        request.send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
    }

    /// Decodes keys or values with the schemas that they name.
    async fn decode(
        &self,
        db: &Db,
        encoded: impl Iterator<Item = &Vec<u8>>,
        mode: &str,
    ) -> Vec<Value> {
        let mut pairs = Vec::new();
        for bytes in encoded {
            assert_eq!(bytes[0], 0);
            let schema = self
                .call(reqwest::Method::GET, &format!("/schemas/ids/{}", id_of(bytes)), Value::Null)
                .await;
            pairs.push(json!([schema["schema"], BASE64_STANDARD.encode(&bytes[5..])]));
        }
        let mut python = Command::new(setting("PYTHON"));
        python.args(["-c", READER, &db.file(json!(pairs).to_string()), mode]);
        serde_json::from_str(&Process::spawn(&mut python).ends_with(0).await.output()).unwrap()
    }
}

fn id_of(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(bytes[1..5].try_into().unwrap())
}

fn url(port: u16, path: &str) -> String {
    format!("http://127.0.0.1:{port}/apis/ccompat/v6{path}")
}

fn avro_sink(prefix: &str, port: u16) -> String {
    format!(
        "{}converter = 'avro'\nschema_registry = {{ url = '{}' }}\n",
        debezium_sink("avro", prefix),
        url(port, "/")
    )
}

/// Avro's floats have 32 bits, where JSON has their shortest digits.
fn with_short_floats(name: &str, value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(name, field)| (name.clone(), with_short_floats(name, field)))
            .collect(),
        Value::Array(items) => items.iter().map(|item| with_short_floats(name, item)).collect(),
        Value::Number(number) if name.ends_with("_real") => json!(number.as_f64().unwrap() as f32),
        other => other.clone(),
    }
}

#[tokio::test]
async fn an_independent_reader_gets_the_same_values_as_from_json() {
    let (db, registry, [as_avro, as_json]) =
        (Db::new().await, Registry::start().await, [unique() + "-1", unique()]);
    let (mut random, columns) = (fastrand::Rng::with_seed(3), values::columns());
    db.exec(&format!("{}; {}", values::TYPE_DEFINITIONS, values::create("t", &columns))).await;
    db.exec("ALTER TABLE t ADD price numeric(6, 2) DEFAULT -1.5, ADD label text DEFAULT 'new'; SELECT courier.capture('t')").await;
    for id in 0..20 {
        db.exec(&values::insert("t", &columns, id, &mut random, false)).await;
    }
    db.exec("UPDATE t SET required_numeric = 'NaN', label = NULL WHERE id = 0; DELETE FROM t WHERE id = 1").await;
    let options =
        "debezium = { 'replace.null.with.default' = false, 'time.precision.mode' = 'connect' }\n";
    let _relay = db.relay(&format!(
        "{}{options}{}{options}",
        avro_sink(&as_avro, registry.port),
        debezium_sink("json", &as_json)
    ));
    let [mut avro, mut plain] =
        [records_until(&as_avro, 23).await, records_until(&as_json, 23).await];
    for records in [&mut avro, &mut plain] {
        records.retain(|record| record.value.is_some());
        records.sort_by_key(|record| record.headers["courier-id"].clone());
    }
    let keys = registry.decode(&db, avro.iter().flat_map(|record| &record.key), "plain").await;
    let decoded = registry.decode(&db, avro.iter().flat_map(|record| &record.value), "plain").await;
    assert_eq!(decoded.len(), 22);
    for ((key, value), record) in keys.iter().zip(&decoded).zip(&plain) {
        assert_eq!(key.to_string(), record.key_text().unwrap());
        for field in ["op", "before", "after"] {
            assert_eq!(
                with_short_floats("", &value[field]),
                with_short_floats("", &record.json()[field])
            );
        }
    }

    db.exec(r#"CREATE TABLE "9 odd" ("a-b" integer PRIMARY KEY, n numeric(6, 2), day date); SELECT courier.capture('"9 odd"')"#).await;
    db.exec(r#"INSERT INTO "9 odd" VALUES (1, -12.5, '2020-01-02')"#).await;
    let odd = records_until(&format!("{as_avro}.public.9_odd"), 1).await;
    let value = registry.decode(&db, odd[0].value.iter(), "logical").await.remove(0);
    assert_eq!(value["after"], json!({"a_b": 1, "n": "-12.50", "day": "2020-01-02"}));
}

#[tokio::test]
async fn a_registry_that_is_down_is_an_outage_and_a_refused_schema_parks_the_message() {
    let (db, registry, prefix) = (Db::new().await, Registry::start().await, unique());
    let proxy = Proxy::to(registry.port).await;
    // Debezium's converter has registered the key, with fewer annotations than ours.
    let key = json!({"type": "record", "name": "Key", "namespace": format!("{prefix}.public.t"),
                     "fields": [{"name": "id", "type": "int"}], "connect.name": format!("{prefix}.public.t.Key")});
    let path = format!("/subjects/{prefix}.public.t-key/versions");
    let key_id =
        registry.call(reqwest::Method::POST, &path, json!({"schema": key.to_string()})).await["id"]
            .clone();
    db.exec("CREATE TABLE t (id serial PRIMARY KEY, n integer); CREATE TABLE other (id serial PRIMARY KEY)").await;
    db.run("capture add t other").await;

    proxy.set(Fault::Down);
    let config = avro_sink(&prefix, proxy.port);
    assert!(
        db.command(&["doctor", "--config", &db.file(&config)])
            .ends_with(1)
            .await
            .output()
            .contains("schema registry")
    );
    let _relay = db.relay(&config);
    db.exec("INSERT INTO t (n) VALUES (1)").await;
    db.status_says("the schema registry at").await;
    assert_eq!(db.value::<i64>("SELECT count(*) FROM courier.dead_letters").await, 0);
    proxy.set(Fault::None);
    let first = records_until(&prefix, 1).await;
    assert_eq!(json!(id_of(first[0].key.as_ref().unwrap())), key_id);

    let rule = async |level| {
        registry
            .call(
                reqwest::Method::PUT,
                &format!("/config/{prefix}.public.t-value"),
                json!({"compatibility": level}),
            )
            .await
    };
    rule("BACKWARD").await;
    db.exec(
        "ALTER TABLE t ALTER n TYPE text; UPDATE t SET n = 'one'; INSERT INTO other DEFAULT VALUES",
    )
    .await;
    db.until("SELECT count(*) = 1 FROM courier.dead_letters").await;
    let reason = db.run("dead-letters list --json").await;
    assert!(
        reason.contains("the schema registry refuses the schema for subject")
            && reason.contains("409"),
        "{reason}"
    );
    records_until(&format!("{prefix}.public.other"), 1).await;
    rule("NONE").await;
    let topic = format!("{prefix}.public.t");
    eventually("the dead letter is delivered", async || {
        db.command(&["dead-letters", "retry", "--all"]).exit_code().await;
        records(&topic).await.len() >= 2
    })
    .await;
    let values = registry
        .decode(
            &db,
            records(&topic).await.iter().flat_map(|record: &Record| &record.value),
            "plain",
        )
        .await;
    assert_eq!([&values[0]["after"]["n"], &values[1]["after"]["n"]], [&json!(1), &json!("one")]);
}
