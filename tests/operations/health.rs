//! Whatever is lost, late or stuck shows in `status`, `doctor`, the metrics and the console.

use nix::sys::signal::Signal;

use crate::database::load::{drop_partitions, past_days};
use crate::sinks::redis::Redis;
use crate::support::{
    Broker, Browser, Db, Fault, Kind, Listener, Mode, Proxy, by_both_routes, eventually, example,
};

async fn has_problems(listener: &Listener, kind: &str, count: usize) {
    let line = format!("pgcourier_problems{{kind=\"{kind}\"}} {count}");
    eventually(&line, async || listener.metrics().await.contains(&line)).await;
}

#[tokio::test]
async fn overdue_work_shows_everywhere_until_it_is_done() {
    let db = Db::new().await;
    db.exec(&format!("{}; {}", past_days(10, 10), drop_partitions("starts > now()"))).await;
    db.exec(
        "SELECT courier.put('c', 'k', '1', ttl => '1 ms'), courier.schedule('c', '1', now() - interval '1 hour');
         UPDATE courier.keys SET expires_at = now() - interval '1 hour';
         UPDATE courier.stream SET created_at = now() - interval '10 days'",
    )
    .await;
    let texts = [
        "no partition for tomorrow",
        "retention is overdue",
        "timers are late",
        "keys are not expiring",
    ];
    let shows_all =
        |output: String| assert!(texts.iter().all(|text| output.contains(text)), "{output}");
    shows_all(db.status_says("start a relay, which").await);

    let dump = db
        .begin("SELECT count(*) FROM courier.stream; SELECT courier.schedule('c', '1', now())")
        .await;
    let pid: i32 = dump.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
    let listener = Listener::start(&db, &Mode::Polling.to_stdout()).await;
    db.drained().await;
    assert!(db.status_says("the relay reports: cannot").await.contains(&pid.to_string()));
    shows_all(db.command(&["status", "--check"]).ends_with(1).await.output());
    shows_all(db.command(&["status", "--check", "--json"]).ends_with(1).await.output());
    shows_all(db.run("doctor").await);
    for (kind, count) in [("partitions", 1), ("retention", 1), ("timers", 2)] {
        has_problems(&listener, kind, count).await;
    }
    let alerts = example("alerts.yml");
    assert!(
        ["kind=\"partitions\"", "kind=\"retention\"", "schedule_lag"]
            .iter()
            .all(|it| alerts.contains(it))
    );
    let browser = Browser::start().await;
    browser.open(&listener.url("/")).await;
    for text in texts {
        browser.shows("#problems", text).await;
    }
    dump.batch_execute("COMMIT").await.unwrap();
    browser.shows("#health", "nothing needs attention").await;
    db.run("status --check").await;
}

#[tokio::test]
async fn messages_that_retention_max_deleted_are_reported_until_the_loss_is_accepted() {
    let db = Db::new().await;
    db.exec(&format!(
        "{}; SELECT courier.register_sink('out', false, NULL, NULL, NULL)",
        past_days(40, 40)
    ))
    .await;
    db.publish("a", 1).await;
    db.exec("UPDATE courier.stream SET created_at = now() - interval '40 days'; SELECT courier.drop_partition('7 days', '30 days')").await;
    let _relay = db.relay_in(Mode::Polling).await;
    db.status_says("retention.max deleted them").await;
    db.run("sinks accept-loss out").await;
    db.run("status --check").await;
}

#[tokio::test]
async fn a_replay_that_does_not_move_is_reported_as_stuck() {
    let db = Db::new().await;
    let relay = db.relay(&format!("relay.lease = '10m'\n{}", Mode::Polling.to_stdout()));
    db.publish("a", 1).await;
    db.drained().await;
    relay.signal(Signal::SIGSTOP);
    db.exec(
        "UPDATE courier.stream SET created_at = now() - interval '1 minute';
         SELECT courier.ask_replay('out', NULL, NULL, NULL);
         SELECT courier.turn_replay(sink, shard, term) FROM courier.cursors;
         UPDATE courier.cursors SET updated_at = now() - interval '1 minute'",
    )
    .await;
    assert_eq!(db.status().await["problems"][0]["kind"], "stuck");
}

#[tokio::test]
async fn a_sinks_error_is_said_once_and_logged_when_its_cause_changes() {
    let (db, server) = (Db::new().await, Redis::start("requirepass old").await);
    let port = server.port;
    let link = Proxy::to(port).await;
    let relay = db.relay(&format!(
        "sinks.r = {{ type = 'redis-pubsub', url = 'redis://default:old@127.0.0.1:{}' }}",
        link.port
    ));
    db.publish("a", 1).await;
    db.drained().await;
    link.set(Fault::Down);
    db.publish_many(100, 100).await;
    relay.logs("failing").await;
    let mut admin = redis::Client::open(format!("redis://:old@127.0.0.1:{port}")).unwrap();
    redis::cmd("CONFIG").arg(&["SET", "requirepass", "new"]).exec(&mut admin).unwrap();
    link.set(Fault::None);
    db.until("SELECT bool_and(last_error LIKE '%WRONGPASS%') FROM courier.cursors").await;
    assert!(relay.log().contains("WRONGPASS"), "{}", relay.log());
    let status = db.run("status").await;
    assert_eq!(status.matches("WRONGPASS").count(), 1, "{status}");
}

#[tokio::test]
async fn a_broker_that_has_lost_everything_is_reported_even_if_no_relay_was_running() {
    let (db, server) = (Db::new().await, Redis::start("").await);
    let port = server.port;
    let broker = Broker::on(Kind::RedisStreams, &db, port);
    let flush = || redis::cmd("FLUSHALL").exec(&mut broker.redis()).unwrap();
    let relay = db.relay(&broker.sink("s"));
    db.publish_many(50, 50).await;
    db.drained().await;
    db.run("status --check").await;
    relay.stop().await;
    flush();
    let _relay = db.relay(&broker.sink("s"));
    db.until("SELECT count(*) = 8 AND bool_and(b.delivered > 0) FROM courier.broker_cursors b")
        .await;
    db.status_says("no longer has the relay's cursor").await;
    db.run("replay s --from earliest").await;
    broker.sees(50).await;
    db.status_says("nothing needs attention").await;
    flush();
    db.status_says("no longer has the relay's cursor").await;
}

#[tokio::test]
async fn a_redelivered_dead_letter_counts_as_delivered() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::Nats, &db).await;
    let listener = Listener::start(&db, &broker.sink("s").replace("{channel}", "{key}")).await;
    db.exec("SELECT courier.publish('c', '1'), courier.publish('c', '2', key => 'k')").await;
    db.drained().await;
    db.exec("UPDATE courier.dead_letters SET key = 'k'").await;
    db.run("dead-letters retry --all").await;
    db.until("SELECT sum(delivered) = 2 FROM courier.cursors").await;
    assert!(listener.metrics().await.contains("pgcourier_delivered_total{sink=\"s\"} 2"));
}

#[tokio::test]
async fn a_debugging_run_to_stdout_leaves_no_problem_or_alert_behind() {
    let db = Db::new().await;
    let trial = db.command(&["run", "--sink", "stdout"]);
    db.led_in(Mode::Polling, &trial).await;
    drop(trial);
    let listener = Listener::start(&db, &Mode::Polling.to_stdout()).await;
    db.exec("SELECT courier.publish('a', '1'); UPDATE courier.stream SET created_at = created_at - interval '1 hour'").await;
    assert!(
        db.status_says("nothing needs attention")
            .await
            .contains("left from a run with --sink stdout")
    );
    eventually("it has no metrics", async || !listener.metrics().await.contains("stdout")).await;
    db.run("reshard 4").await;
}

by_both_routes!(a_capture_that_sees_nothing_is_reported);

async fn a_capture_that_sees_nothing_is_reported(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE orders (id serial PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF orders DEFAULT").await;
    db.run(&format!("capture add orders --via {via}")).await;
    // Neither change is one that `status` knows to look for.
    let blind = match via {
        "trigger" => {
            "CREATE OR REPLACE FUNCTION courier.is_unaltered(relation regclass, digest bigint, version integer) RETURNS boolean
                 LANGUAGE sql AS 'SELECT false';
             CREATE OR REPLACE FUNCTION courier.publish_row(
                 spec jsonb, changed oid, operation text, old_row anyelement, new_row anyelement, superseded boolean
             ) RETURNS void LANGUAGE sql AS ''"
        }
        _ => "UPDATE courier.capture_slot SET commit_lsn = 'FF/0'",
    };
    db.exec(blind).await;
    let listener = Listener::start(&db, &Mode::Polling.to_stdout()).await;
    eventually("the capture is reported", async || {
        db.connect().await.batch_execute("INSERT INTO orders DEFAULT VALUES").await.unwrap();
        db.run("status").await.contains("has captured nothing")
    })
    .await;
    has_problems(&listener, "capture", 1).await;
    assert!(listener.metrics().await.contains("pgcourier_captures_failing 1"));
    db.command(&["doctor"]).ends_with(1).await;
}

#[tokio::test]
async fn a_capture_whose_table_was_swapped_or_lost_a_trigger_is_reported() {
    let db = Db::new().await;
    db.exec(
        "CREATE TABLE a (id integer PRIMARY KEY); CREATE TABLE b (id integer PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE b1 PARTITION OF b DEFAULT",
    )
    .await;
    db.run("capture add a").await;
    db.run("capture add b").await;
    db.run("status --check").await;
    db.exec("ALTER TABLE a RENAME TO old; CREATE TABLE a (LIKE old); ALTER TABLE b1 DISABLE TRIGGER USER").await;
    let captures = db.status().await["captures"].take();
    assert_eq!([&captures[0]["state"], &captures[1]["state"]], ["replaced", "detached"]);
}
