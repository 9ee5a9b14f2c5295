//! A configuration that a program builds, with no file.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgcourier::config::{
    Custom, JetStream, Kafka, Layout, Mode, Nats, NewStream, OnReject, Redis, RedisStreams,
    Retention, SinkConfig, SinkKind, Start, Stdout, Telemetry,
};
use pgcourier::sinks::{Failure, Format, Message, Report, Sink, async_trait};
use pgcourier::{Config, ConfigError, Loader, Registry, RunError};

use crate::support::{Db, eventually};

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Message>>>);

#[async_trait]
impl Sink for Collector {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        self.0.lock().unwrap().extend_from_slice(messages);
        report.acknowledge_all();
        Ok(())
    }
}

impl Collector {
    fn registry(&self) -> Registry {
        let collector = self.clone();
        Registry::new().sink_type("collector", move |table| {
            table.required_text("password").map(|_| collector.clone())
        })
    }
}

fn collector_sink() -> SinkConfig {
    SinkConfig::new("mine", SinkKind::Custom(Custom::new("collector").with("password", "SECRET")))
}

fn load(text: &str, registry: &Registry) -> Result<Config, ConfigError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Loader::new().file(file.path()).registry(registry).load()
}

#[tokio::test]
async fn it_runs_with_a_custom_sink() {
    let (db, collector) = (Db::new().await, Collector::default());
    let mut sink = collector_sink();
    sink.channels = Some(vec!["orders:*".into()]);
    sink.add_headers.insert("region".into(), "eu".into());
    let mut config = Config::default();
    config.database.url = Some(db.url.as_str().into());
    config.sinks.push(sink);
    db.publish("users:1", 1).await;
    db.publish("orders:1", 2).await;
    pgcourier::run_with(config, &collector.registry(), db.drained()).await.unwrap();
    let seen = collector.0.lock().unwrap();
    let seen = Vec::from_iter(seen.iter().map(|it| (&*it.channel, &*it.headers["region"])));
    assert_eq!(seen, [("orders:1", "eu")]);
}

#[tokio::test]
async fn a_loaded_config_gives_its_sink_to_the_first_run_and_builds_another_for_the_next() {
    let (db, collector) = (Db::new().await, Collector::default());
    let text = format!(
        "database.url = '{}'\nsinks.mine = {{ type = 'collector', password = 'x' }}",
        db.url
    );
    let registry = collector.registry();
    let owners = Arc::strong_count(&collector.0);
    let config = load(&text, &registry).unwrap();
    assert_eq!(Arc::strong_count(&collector.0), owners + 1);
    for run in 1..=2 {
        db.publish("c", run as i64).await;
        let arrived = eventually("it arrives", async || collector.0.lock().unwrap().len() >= run);
        pgcourier::run(config.clone(), arrived).await.unwrap();
        eventually("the sink is dropped", async || Arc::strong_count(&collector.0) == owners).await;
    }
}

#[test]
fn it_equals_the_same_file_and_shows_no_secret() {
    let text = "
        database = { url = 'postgres://u:SECRET@db/a', replicas = 'host=b password=SECRET', max_payload = '1KiB' }
        source.mode = 'logical'
        retention.keep = '1h'
        http.token = 'SECRET'
        telemetry.otlp_endpoint = 'https://u:SECRET@collector/'
        [sinks]
        a = { type = 'redis-streams', url = 'redis://:SECRET@r', password = 'SECRET', max_len = 9 }
        b = { type = 'jetstream', url = 'nats://n', token = 'SECRET', create_stream = { name = 's', subjects = '>' } }
        c = { type = 'kafka', brokers = 'k:1', exactly_once = true, format = 'raw', properties.sasl.password = 'SECRET' }
        mine = { type = 'collector', password = 'SECRET', on_reject = 'skip', start = 'latest', add_headers.key = 'SECRET' }";

    let mut config = Config::default();
    config.database.url = Some("postgres://u:SECRET@db/a".into());
    config.database.replicas.push("host=b password=SECRET".into());
    config.database.max_payload = Some(1024);
    config.source.mode = Mode::Logical;
    config.retention.insert(Retention::default()).keep = Duration::from_secs(3600);
    config.http.token = Some("SECRET".into());
    config.telemetry = Telemetry::otlp_endpoint("https://u:SECRET@collector");
    let mut streams = RedisStreams::new(Redis::new(["redis://:SECRET@r"]));
    (streams.redis.password, streams.max_len) = (Some("SECRET".into()), Some(9));
    let mut jetstream = JetStream::new(Nats::new(["nats://n"]));
    jetstream.nats.token = Some("SECRET".into());
    jetstream.create_stream = Some(NewStream::new("s", [">"]));
    let mut kafka = Kafka::new(["k:1"]);
    (kafka.exactly_once, kafka.format) = (Some(true), Some(Format::Raw));
    kafka.properties.insert("sasl.password".into(), "SECRET".into());
    let mut mine = collector_sink();
    (mine.on_reject, mine.start) = (Some(OnReject::Skip), Start::Latest);
    mine.add_headers.insert("key".into(), "SECRET".into());
    config.sinks = vec![
        SinkConfig::new("a", SinkKind::RedisStreams(streams)),
        SinkConfig::new("b", SinkKind::JetStream(jetstream)),
        SinkConfig::new("c", SinkKind::Kafka(kafka)),
        mine,
    ];

    let registry = Collector::default().registry();
    assert_eq!(load(text, &registry).unwrap(), config);
    let rotated = text.replace("token = 'SECRET',", "token = 'NEW',");
    assert_ne!(load(&rotated, &registry).unwrap(), config);
    assert!(!format!("{config:#?}").contains("SECRET"), "{config:#?}");
}

#[tokio::test]
async fn run_checks_it_as_a_file_is_checked() {
    fn stdout(name: impl Into<String>) -> SinkConfig {
        SinkConfig::new(name, SinkKind::Stdout(Stdout::default()))
    }
    type Mistake = fn(&mut Config);
    let cases: [(Mistake, &str); 19] = [
        (|it| it.database.url = Some("mysql://u:SECRET@h".into()), "database.url: "),
        (|it| it.database.shards = 0, "database.shards: out of range"),
        (|it| it.database.max_connections = 1, "use 4 to 100"),
        (|it| it.database.max_payload = Some(-1), "database.max_payload: out of range"),
        (|it| it.source.batch_size = 0, "source.batch_size: out of range"),
        (|it| it.source.layout = Layout::Centrifugo("a b".into()), "source.table: "),
        (|it| it.relay.lease = Duration::ZERO, "use 1s to 10m"),
        (|it| it.retention.insert(Retention::default()).max = Some(Duration::ZERO), "use 7days"),
        (|it| it.http.token = Some(String::new()), "http.token: not a usable token"),
        (|it| it.telemetry = Telemetry::otlp_endpoint("SECRET"), "not an HTTP URL"),
        (|it| it.sinks.clear(), "no sink is configured"),
        (|it| it.sinks.push(stdout("a")), "the sink a is given twice"),
        (|it| it.sinks.push(stdout("stdout://")), "not a usable name"),
        (|it| it.sinks.extend((0..100).map(|n| stdout(n.to_string()))), "more than 100 sinks"),
        (|it| it.sinks[0].channels = Some(Vec::new()), "sinks.a.channels: selects nothing"),
        (|it| it.sinks[0].start = Start::At(jiff::Timestamp::MAX), "in the future"),
        (|it| it.sinks[0].kind = SinkKind::Kafka(Kafka::default()), "sinks.a.brokers: "),
        (|it| it.sinks.push(collector_sink()), "sinks.mine.type: unknown type of sink"),
        (
            |it| it.sinks[0].kind = SinkKind::Custom(Custom::new("x").with("start", "latest")),
            "set it on the SinkConfig",
        ),
    ];
    let db = Db::empty().await;
    for (make_mistake, expected) in cases {
        let mut config = Config::default();
        config.database.url = Some(db.url.as_str().into());
        config.sinks.push(stdout("a"));
        make_mistake(&mut config);
        let result = pgcourier::run(config, async {}).await;
        let Err(RunError::Config(error)) = result else { panic!("{expected}: {result:?}") };
        let text = error.to_string();
        assert!(text.contains(expected) && !text.contains("SECRET"), "{expected}: {text}");
    }
}

#[test]
fn load_reports_a_bad_sink() {
    for (text, expected) in [
        ("[sinks.a]\ntype = 'redis-pubsub'\nurl = 'SECRET'", "3 | url = …"),
        ("[sinks.a]\ntype = 'collector'", "sinks.a.password: missing"),
        (
            "[sinks.a]\ntype = 'jetstream'\nurl = 'n'\n[sinks.a.create_stream]\nname = 's'\nsubjects = 's'\nreplicas = 4294967297",
            "7 | replicas",
        ),
    ] {
        let error = load(text, &Collector::default().registry()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
