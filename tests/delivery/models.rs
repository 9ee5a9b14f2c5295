//! The real relay, in this process, against simple models under seeded random interleavings.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use pgcourier::Loader;
use pgcourier::sinks::{Failure, InFlightWindow, Message, Rejection, Report, Sink, async_trait};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Db, eventually};

/// For each channel, its payloads in order.
type Channels = BTreeMap<String, Vec<i64>>;

#[derive(Default)]
struct Script {
    rejected: HashSet<i64>,
    /// If set, now and then a call fails before or after storing.
    flaky: Option<Rng>,
    stalled: bool,
    stored: Channels,
}

#[derive(Clone, Default)]
struct Scripted(Arc<Mutex<Script>>);

#[async_trait]
impl Sink for Scripted {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let (script, mut window) = (&mut *self.0.lock().unwrap(), InFlightWindow::default());
        for (index, message) in messages.iter().enumerate() {
            let n = message.key.as_ref().unwrap().parse().unwrap();
            let luck = script.flaky.as_mut().map_or(u8::MAX, |random| random.u8(..12));
            if script.stalled || luck == 0 {
                return Err(Failure::unavailable("refused"));
            } else if !window.admits(message) {
                continue;
            } else if script.rejected.contains(&n) {
                report.reject(index, Rejection::permanent("poison"));
                window.close(message);
                continue;
            }
            let stored = script.stored.entry(message.channel.clone()).or_default();
            if script.flaky.is_none() || !stored.contains(&n) {
                stored.push(n);
            }
            if luck == 1 {
                return Err(Failure::unavailable("the reply was lost"));
            }
            report.acknowledge(index);
        }
        Ok(())
    }
}

impl Scripted {
    /// Dropping the handle is as good as a kill.
    fn relay(&self, db: &Db, source: &str) -> AbortOnDropHandle<()> {
        let (sink, file) =
            (self.clone(), db.file(format!("source = {{ {source} }}\nsinks.s.type = 'scripted'")));
        let config = Loader::new()
            .file(file)
            .database(&db.url)
            .sink_type("scripted", move |_| Ok(sink.clone()))
            .load()
            .unwrap();
        AbortOnDropHandle::new(tokio::spawn(async {
            pgcourier::run(config, std::future::pending()).await.unwrap()
        }))
    }

    async fn stores(&self, expected: &Channels, context: &str) {
        let count = |channels: &Channels| channels.values().map(Vec::len).sum::<usize>();
        eventually(context, async || count(&self.0.lock().unwrap().stored) >= count(expected))
            .await;
        assert!(self.0.lock().unwrap().stored == *expected, "{context}");
    }
}

/// The model: each channel is a queue, which moves until a rejected message is at its head.
#[tokio::test]
async fn holding_matches_a_queue_for_each_channel() {
    for seed in 0..3 {
        let (db, sink, mut random) = (Db::new().await, Scripted::default(), Rng::with_seed(seed));
        sink.0.lock().unwrap().flaky = Some(random.fork());
        let mut _relay = sink.relay(&db, "batch_size = 3");
        let (mut queues, mut delivered) =
            (BTreeMap::<String, VecDeque<i64>>::new(), Channels::new());
        for n in 0..120 {
            let channel = format!("c{}", random.u8(..4));
            let (queue, step) = (queues.entry(channel.clone()).or_default(), random.u8(..40));
            match (step, queue.front().copied()) {
                (0..5, Some(head)) => {
                    let letter =
                        format!("courier.dead_letters WHERE key = '{head}' AND error IS NOT NULL");
                    db.until(&format!("EXISTS (SELECT FROM {letter} AND retry_at IS NULL)")).await;
                    match step {
                        0 | 1 => _ = sink.0.lock().unwrap().rejected.remove(&head),
                        2 | 3 => _ = queue.pop_front(),
                        _ => {}
                    }
                    let verb = if queue.front() == Some(&head) { "retry" } else { "discard" };
                    db.run(&format!(
                        "dead-letters {verb} {}",
                        db.value::<i64>(&format!("SELECT letter FROM {letter}")).await
                    ))
                    .await;
                }
                (5, _) => _relay = sink.relay(&db, "batch_size = 3"),
                (6, _) => drop(db.run(&format!("reshard {}", random.u8(1..5))).await),
                _ => {
                    sink.0.lock().unwrap().rejected.extend((random.u8(..6) == 0).then_some(n));
                    db.exec(&format!("SELECT courier.publish('{channel}', '0', key => '{n}')"))
                        .await;
                    queue.push_back(n);
                }
            }
            while queue.front().is_some_and(|head| !sink.0.lock().unwrap().rejected.contains(head))
            {
                delivered.entry(channel.clone()).or_default().extend(queue.pop_front());
            }
        }
        let parked: i64 = queues.values().flatten().map(|n| n * n + 1).sum();
        db.until(&format!(
            "SELECT coalesce(sum(key::bigint ^ 2 + 1), 0) = {parked} FROM courier.dead_letters"
        ))
        .await;
        sink.stores(&delivered, &format!("seed {seed}")).await;
    }
}

/// The model: a commit appends to its channel. Whatever makes the feed change, nothing even repeats.
#[tokio::test]
async fn switching_feeds_matches_the_order_of_commits() {
    let (db, sink, mut random) = (Db::alone("").await, Scripted::default(), Rng::with_seed(1));
    db.run("reshard 1").await;
    let (_relay, mut committed, mut switches) =
        (sink.relay(&db, "mode = 'logical', batch_size = 5"), Channels::new(), 0);
    let mut writers = Vec::new();
    for _ in 0..4 {
        writers.push((db.connect().await, Vec::new()));
    }
    let (on_wal, mut n) =
        ("EXISTS (SELECT FROM courier.cursors WHERE shard = 0 AND feed = 'logical')", 0);
    while switches < 6 {
        let (writer, was_on_wal) =
            (random.usize(..4), db.value::<bool>(&format!("SELECT {on_wal}")).await);
        let ((client, open), channel) = (&mut writers[writer], format!("c{writer}"));
        match random.u8(..60) {
            0 if was_on_wal => {
                db.exec("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots").await;
                db.until(&format!("NOT {on_wal}")).await;
                switches += 1;
            }
            1 if was_on_wal => {
                sink.0.lock().unwrap().stalled = true;
                let flood = format!(
                    "SELECT courier.publish('flood', to_jsonb(repeat('x', 500000)), key => n::text) FROM generate_series({n}, {n} + 39) n"
                );
                db.exec(&flood).await;
                committed.entry("flood".into()).or_default().extend(n..n + 40);
                sink.0.lock().unwrap().stalled = false;
                (n, switches) = (n + 40, switches + 1);
            }
            2..8 => drop((client.batch_execute("ROLLBACK").await.unwrap(), open.drain(..))),
            8..30 => {
                client.batch_execute("COMMIT").await.unwrap();
                open.drain(..).for_each(|n| committed.entry(channel.clone()).or_default().push(n));
            }
            _ => {
                client.batch_execute(&format!("BEGIN; SELECT courier.publish('{channel}', '0', key => '{n}'), pg_sleep(0.004)")).await.unwrap();
                open.push(n);
                n += 1;
            }
        }
        assert!(n < 20_000, "the feed does not move to the WAL");
    }
    sink.stores(&committed, "all has arrived").await;
}
