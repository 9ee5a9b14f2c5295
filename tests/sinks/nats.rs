//! NATS as it is deployed in practice: with TLS, authentication, permissions and clustering.

use std::process::Command;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nix::sys::signal::Signal;
use nkeys::KeyPair;
use pgcourier_lab::proxy::Fault;
use serde_json::{Value, json};

use crate::support::{
    Broker, Db, Kind, Process, assert_in_order, eventually, free_port, on_nats_versions, tls_file,
};

on_nats_versions!(
    tls_with_a_client_certificate_and_a_password,
    doctor_notices_a_server_without_jetstream,
    a_token_in_the_url_or_by_itself,
    a_credentials_file,
    a_wrong_password_parks_nothing_and_a_denied_subject_is_not_lost,
    shards_do_not_wait_for_each_others_round_trips,
    after_a_denial_a_flood_of_them_repeats_nothing_in_other_shards,
    more_channels_than_the_client_can_have_in_flight,
    an_account_that_requires_max_bytes,
    a_jetstream_cluster_that_loses_its_leader_stores_each_once,
    jetstream_drops_the_relays_repeats_and_nothing_else,
);

struct Nats {
    port: u16,
    file: String,
    process: Process,
}

impl Nats {
    async fn start(program: &str, db: &Db, settings: &str) -> Self {
        let port = free_port();
        let file = db.file(format!("listen: 127.0.0.1:{port}\n{settings}\n"));
        Self {
            port,
            process: Process::serve(Command::new(program).args(["-c", &file]), port).await,
            file,
        }
    }

    fn reconfigure(&self, from: &str, to: &str) {
        std::fs::write(&self.file, std::fs::read_to_string(&self.file).unwrap().replace(from, to))
            .unwrap();
        self.process.signal(Signal::SIGHUP);
    }

    /// Runs a relay whose sink has the extra `keys`, and asserts that a client with `options`
    /// receives its message.
    async fn carries(&self, db: &Db, login: &str, keys: &str, options: async_nats::ConnectOptions) {
        let client = options.connect(format!("localhost:{}", self.port)).await.unwrap();
        let mut subscriber = client.subscribe("a").await.unwrap();
        client.request("nobody", "".into()).await.unwrap_err();
        db.publish("a", 7).await;
        let relay = db.relay(&format!(
            "[sinks.s]\ntype = 'nats'\nurl = 'nats://{login}localhost:{}'\n{keys}",
            self.port
        ));
        db.drained().await;
        assert_eq!(futures_util::StreamExt::next(&mut subscriber).await.unwrap().payload, "7");
        assert!(!relay.stop().await.log().contains("SECRET"));
    }
}

fn jetstream(db: &Db, name: &str) -> String {
    format!("server_name: {name}\njetstream {{ store_dir: {:?} }}", db.directory.path().join(name))
}

async fn tls_with_a_client_certificate_and_a_password(program: &str) {
    let db = Db::new().await;
    let [ca, cert, key, client_cert, client_key] =
        ["ca.crt", "server.crt", "server.key", "client.crt", "client.key"].map(tls_file);
    let tls = format!(
        "tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true, timeout: 20 }}"
    );
    let nats = Nats::start(
        program,
        &db,
        &format!("{tls}\nauthorization {{ user: relay, password: \"SECRET@\" }}"),
    )
    .await;
    let keys = format!("ca_file = '{ca}'\ncert_file = '{client_cert}'\nkey_file = '{client_key}'");
    let options =
        async_nats::ConnectOptions::with_user_and_password("relay".into(), "SECRET@".into());
    let options = options
        .add_root_certificates(ca.into())
        .add_client_certificate(client_cert.into(), client_key.into());
    nats.carries(&db, "relay:SECRET%40@", &keys, options).await;
}

async fn doctor_notices_a_server_without_jetstream(program: &str) {
    let db = Db::new().await;
    let nats = Nats::start(program, &db, "").await;
    let sink =
        format!("sinks.s = {{ type = 'jetstream', url = 'nats://127.0.0.1:{}' }}", nats.port);
    let doctor = db.command(&["doctor", "--config", &db.file(sink)]).ends_with(1).await;
    assert!(doctor.output().contains("JetStream"), "{}", doctor.output());
}

async fn a_token_in_the_url_or_by_itself(program: &str) {
    let db = Db::new().await;
    let nats = Nats::start(program, &db, "authorization { token: SECRET }").await;
    for (login, keys) in [("SECRET@", ""), ("", "token = 'SECRET'")] {
        nats.carries(&db, login, keys, async_nats::ConnectOptions::with_token("SECRET".into()))
            .await;
    }
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, nats: Value) -> String {
    let claims =
        json!({"iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats});
    let signed = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

async fn a_credentials_file(program: &str) {
    let db = Db::new().await;
    let (operator, account, user) =
        (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_user());
    let operator_jwt = jwt(&operator, &operator, json!({"type": "operator", "version": 2}));
    let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "wildcards": true});
    let account_jwt =
        jwt(&operator, &account, json!({"type": "account", "version": 2, "limits": limits}));
    let user_jwt = jwt(
        &account,
        &user,
        json!({"type": "user", "version": 2, "subs": -1, "data": -1, "payload": -1}),
    );
    let block = |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
    let credentials =
        db.file(block("NATS USER JWT", user_jwt) + &block("USER NKEY SEED", user.seed().unwrap()));
    let trust = format!(
        "operator: {operator_jwt}\nresolver: MEMORY\nresolver_preload {{ {}: {account_jwt} }}",
        account.public_key()
    );
    let options = async_nats::ConnectOptions::with_credentials_file(&credentials).await.unwrap();
    Nats::start(program, &db, &trust)
        .await
        .carries(&db, "", &format!("credentials_file = '{credentials}'"), options)
        .await;
}

async fn a_wrong_password_parks_nothing_and_a_denied_subject_is_not_lost(program: &str) {
    for kind in [Kind::Nats, Kind::JetStream] {
        let db = Db::new().await;
        let users = "users: [{ user: test, password: test }, { user: relay, password: other, permissions: { publish: { deny: \"*.denied\" } } }]";
        let nats = Nats::start(
            program,
            &db,
            &format!("{}\nno_auth_user: test\nauthorization {{ {users} }}", jetstream(&db, "n")),
        )
        .await;
        let broker = Broker::on(kind, &db, nats.port);
        broker.create_topic(None).await;
        broker.listen().await;
        db.exec("SELECT courier.publish('denied', to_jsonb(n)) FROM generate_series(1, 300) n")
            .await;
        db.publish_many(100, 20).await;
        let relay =
            db.relay(&format!("{}username = 'relay'\npassword = 'SECRET'", broker.sink("s")));
        db.until("SELECT count(last_error) > 1 FROM courier.cursors").await;
        let log = relay.log();
        assert!(
            log.matches("ERROR").count() == 1
                && log.contains("authorization violation")
                && !log.contains("SECRET")
                && !log.contains("parked"),
            "{log}"
        );
        nats.reconfigure("other", "SECRET");
        db.drained().await;
        assert_eq!(
            db.value::<i64>("SELECT count(*) FROM courier.dead_letters WHERE channel = 'denied'")
                .await,
            300
        );
        nats.reconfigure("*.denied", "nothing");
        assert_in_order(&broker.sees(400).await);
    }
}

async fn shards_do_not_wait_for_each_others_round_trips(program: &str) {
    let db = Db::new().await;
    let nats = Nats::start(program, &db, "").await;
    let mut broker = Broker::on(Kind::Nats, &db, nats.port);
    broker.listen().await;
    let (proxy, _) = broker.behind_proxy().await;
    let _relay = db.relay(&broker.sink("s"));
    db.publish("first", 0).await;
    db.drained().await;
    proxy.set(Fault::DropReplies);
    db.publish_many(40, 40).await;
    assert!(db.value::<i64>("SELECT count(DISTINCT shard) FROM courier.stream").await > 1);
    assert_in_order(&broker.sees(41).await);
}

async fn after_a_denial_a_flood_of_them_repeats_nothing_in_other_shards(program: &str) {
    let db = Db::new().await;
    let users = "users: [{ user: u, permissions: { publish: { deny: '*.denied.*' } } }]";
    let nats =
        Nats::start(program, &db, &format!("no_auth_user: u\nauthorization {{ {users} }}")).await;
    let mut broker = Broker::on(Kind::Nats, &db, nats.port);
    broker.listen().await;
    let (proxy, _) = broker.behind_proxy().await;
    proxy.set(Fault::Delay(20));
    let _relay = db.relay(&broker.sink("s"));
    db.publish("denied.first", 0).await;
    db.until("EXISTS (SELECT FROM courier.dead_letters)").await;
    db.exec(
        "SELECT courier.publish(channel, '0')
         FROM generate_series(1, 800) n, unnest(ARRAY['denied.' || n, 'allowed.' || n]) channel
         WHERE (courier.shard_of(channel) = 0) = (channel LIKE 'denied%')",
    )
    .await;
    db.drained().await;
    db.publish("last", 0).await;
    let allowed = "SELECT count(*) FROM courier.stream WHERE channel NOT LIKE 'denied%'";
    let allowed = db.value::<i64>(allowed).await as usize;
    assert_eq!(broker.sees(allowed).await.len(), allowed);
}

async fn more_channels_than_the_client_can_have_in_flight(program: &str) {
    let db = Db::new().await;
    let nats = Nats::start(program, &db, &jetstream(&db, "n")).await;
    let broker = Broker::on(Kind::JetStream, &db, nats.port);
    db.publish_many(12_000, 12_000).await;
    let config = format!(
        "{}create_stream = {{ name = '{1}', subjects = '{1}.>' }}",
        broker.sink("s"),
        broker.prefix
    );
    let client = async_nats::connect(format!("127.0.0.1:{}", broker.port)).await.unwrap();
    let streams = async_nats::jetstream::new(client);
    db.run(&format!("doctor --config {}", db.file(&config))).await;
    assert!(streams.get_stream(&broker.prefix).await.is_err(), "doctor changes nothing");
    let _relay = db.relay(&config);
    db.drained().await;
    let stream = streams.get_stream(&broker.prefix).await.unwrap();
    assert_eq!(stream.cached_info().state.messages, 12_000);
}

async fn an_account_that_requires_max_bytes(program: &str) {
    let db = Db::new().await;
    let account =
        "accounts { a { jetstream { max_bytes_required: true }, users = [{ user: u }] } }";
    let settings = format!("{}\n{account}\nno_auth_user: u", jetstream(&db, "n"));
    let nats = Nats::start(program, &db, &settings).await;
    let broker = Broker::on(Kind::JetStream, &db, nats.port);
    let (sink, name) = (broker.sink("s"), &broker.prefix);
    let relay = |more| {
        db.relay(&format!(
            "{sink}create_stream = {{ name = '{name}', subjects = '{name}.>'{more} }}"
        ))
    };
    db.publish("c", 1).await;
    relay("").logs("max bytes").await;
    let creator = relay(", max_bytes = '2MiB'");
    db.drained().await;
    creator.stop().await;
    let _relay = relay("");
    db.publish("c", 2).await;
    db.drained().await;
    let client = async_nats::connect(format!("127.0.0.1:{}", nats.port)).await.unwrap();
    let stream = async_nats::jetstream::new(client).get_stream(name).await.unwrap();
    let info = stream.cached_info();
    assert_eq!((info.config.max_bytes, info.state.messages), (2 << 20, 2));
}

async fn a_jetstream_cluster_that_loses_its_leader_stores_each_once(program: &str) {
    let db = Db::new().await;
    let mut cluster =
        pgcourier_lab::nats::Nats::cluster(program, db.directory.path()).await.unwrap();
    let urls = cluster.urls();
    let stream = "create_stream = { name = 'S', subjects = ['s.>'], replicas = 3 }";
    let relay = db.relay(&format!(
        "[sinks.s]\ntype = 'jetstream'\nurl = {urls:?}\ntopic = 's.{{channel}}'\n{stream}"
    ));
    db.publish_many(20, 4).await;
    db.drained().await;
    let context = async_nats::jetstream::new(async_nats::connect(&urls[0]).await.unwrap());
    let info = async || Some(context.get_stream("S").await.ok()?.cached_info().clone());
    let leader = cluster.leader("S").await.unwrap();
    db.publish_many(1500, 4).await;
    eventually("it is under way", async || {
        info().await.is_some_and(|info| info.state.messages > 20)
    })
    .await;
    cluster.nodes.remove(leader);
    db.publish_many(80, 4).await;
    db.drained().await;
    let mut broker = Broker::on(Kind::JetStream, &db, cluster.nodes[0].port);
    broker.prefix = "S".into();
    let seen = broker.sees(1600).await;
    assert_eq!(seen.len(), 1600);
    assert_in_order(&seen);
    assert!(!relay.log().contains("parked"));
}

async fn jetstream_drops_the_relays_repeats_and_nothing_else(program: &str) {
    let db = Db::new().await;
    let nats = Nats::start(program, &db, &jetstream(&db, "n")).await;
    let broker = Broker::on(Kind::JetStream, &db, nats.port);
    broker.create_topic(None).await;
    let headers = json!({"X-Nats-Msg-Id": "Nats-Msg-Id"});
    let id = uuid::Uuid::nil();
    db.exec(&format!("SELECT courier.publish('c' || n, '1', id => '{id}', headers => '{headers}') FROM generate_series(1, 40) n")).await;
    for _ in 0..2 {
        let relay = db.relay(&broker.sink("s"));
        db.drained().await;
        relay.stop().await;
        db.exec("UPDATE courier.cursors SET highest = 0").await;
        assert_eq!(broker.seen().await.len(), 40);
    }
}
