//! The writers, which play the application. They use every way of publishing, and record each
//! message in the ledger before they try to publish it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tokio::sync::RwLock;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_util::sync::CancellationToken;

use super::ledger::{Expect, Ledger, Outcome, SharedLedger};
use crate::postgres;
use crate::process::sleep;

pub const WRITERS: u64 = 5;
/// About how many messages a transaction publishes.
const MEAN_SIZE: u64 = 10;

pub const TABLES: &str = "
    CREATE TABLE commit_markers (id bigint PRIMARY KEY);
    CREATE TABLE by_trigger (n bigint PRIMARY KEY);
    CREATE TABLE by_slot (n bigint PRIMARY KEY);
    CREATE TABLE outbox (id uuid DEFAULT gen_random_uuid(), aggregatetype text, aggregateid text, payload jsonb)";

/// A transaction whose SQL is being built.
pub struct Draft<'a> {
    ledger: &'a mut Ledger,
    transaction: usize,
    sql: String,
}

impl Draft<'_> {
    /// Adds one message, published by the SQL in `call`. There, `$c` stands for the channel and
    /// `$n` for the message's number. `channel` may contain `$n` too.
    pub fn add(&mut self, expect: Expect, channel: &str, call: &str) {
        let number = self
            .ledger
            .add(self.transaction, expect, |number| channel.replace("$n", &number.to_string()));
        self.sql += &format!("{call};").replace("$c", channel).replace("$n", &number.to_string());
    }

    pub fn publish(&mut self, channel: &str) {
        self.add(Expect::Delivery, channel, "SELECT courier.publish('$c', '$n', key => '$n')");
    }

    pub fn batch(&mut self, channels: impl Iterator<Item = String>) {
        let items = channels.map(|channel| {
            let number = self.ledger.add(self.transaction, Expect::Delivery, |_| channel.clone());
            format!(r#"{{"channel": "{channel}", "key": "{number}", "payload": {number}}}"#)
        });
        let items = items.collect::<Vec<_>>().join(",");
        self.sql += &format!("SELECT count(*) FROM courier.publish_batch('[{items}]');");
    }

    fn insert_by_slot(&mut self) {
        self.add(Expect::DeliveryFromSlot, "public.by_slot:$n", "INSERT INTO by_slot VALUES ($n)");
    }

    /// Adds one randomly chosen kind of work. Channels are locked in sorted order, so writers
    /// cannot deadlock.
    fn add_random_work(&mut self, writer: u64, random: &mut Rng) {
        let (shared, timer) =
            (format!("app:shared:{}", random.u8(..40)), format!("app:timer:{}", self.ledger.round));
        match random.u8(..14) {
            // Enough changes for the relay to append them by COPY, and deliver them from memory.
            0 if random.u8(..16) == 0 => (0..250).for_each(|_| self.insert_by_slot()),
            0..3 => self.batch(
                (0..random.usize(10..70)).map(|_| format!("app:shared:{}", random.u8(..40))),
            ),
            3 => self.publish(&format!("app:replayed:{}", random.u8(..4))),
            4 => self.add(
                Expect::Delivery,
                &shared,
                "SELECT courier.publish_bytes('$c', '$n', key => '$n')",
            ),
            5 => self.add(
                Expect::Delivery,
                &format!("app:own:{writer}"),
                "SELECT courier.publish('$c', '$n', key => '$n', sequenced => false)",
            ),
            6 => {
                let twice = "SELECT courier.publish('$c', '$n', key => '$n', idempotency_key => '$n') FROM generate_series(1, 2)";
                self.add(Expect::Delivery, &shared, twice);
            }
            7 => {
                self.add(Expect::Delivery, &shared, "SELECT courier.put('$c', '$n', '$n')");
                self.add(Expect::Delivery, &shared, "SELECT courier.remove('$c', ($n - 1)::text)");
            }
            8 => {
                self.add(
                    Expect::Delivery,
                    &timer,
                    "SELECT courier.put('$c', '$n', '$n', ttl => '0.3 s')",
                );
                self.add(Expect::Delivery, &timer, "");
            }
            9 => {
                let schedule = "SELECT courier.schedule('$c', '$n', now() + '0.3 s', key => '$n')";
                self.add(Expect::Delivery, &timer, schedule);
                self.add(
                    Expect::Nothing,
                    &timer,
                    &format!("{schedule}; SELECT courier.cancel('$c', '$n')"),
                );
            }
            10 => {
                self.add(
                    Expect::Delivery,
                    "public.by_trigger:$n",
                    "INSERT INTO by_trigger VALUES ($n)",
                );
                self.insert_by_slot();
                self.add(
                    Expect::Delivery,
                    "app:$n",
                    "INSERT INTO outbox VALUES (DEFAULT, 'app', '$n', '$n')",
                );
            }
            _ => {
                self.publish(&shared);
                self.add(
                    Expect::Nothing,
                    &shared,
                    "SAVEPOINT s; SELECT courier.publish('$c', '$n', key => '$n'); ROLLBACK TO s",
                );
                self.sql += &format!("SELECT pg_sleep({});", random.f64() * 0.03);
                self.publish(&shared);
            }
        }
    }
}

/// Publishes a message that is too large for every broker, between two normal ones.
pub fn poison(draft: &mut Draft<'_>) {
    draft.publish("app:poison");
    draft.add(
        Expect::Rejection,
        "app:poison",
        "SELECT courier.publish('$c', to_jsonb(repeat('x', 1100000)), key => '$n')",
    );
    draft.publish("app:poison");
}

/// Builds a transaction. Returns its number, and its SQL without the final COMMIT or ROLLBACK.
pub fn draft(
    ledger: &SharedLedger,
    durable: bool,
    fill: impl FnOnce(&mut Draft<'_>),
) -> (usize, String) {
    let ledger = &mut *ledger.lock();
    let transaction = ledger.begin(durable);
    let setting = if durable { "" } else { "SET LOCAL synchronous_commit = off;" };
    let mut draft = Draft {
        ledger,
        transaction,
        sql: format!("BEGIN; {setting} INSERT INTO commit_markers VALUES ({transaction});"),
    };
    fill(&mut draft);
    (transaction, draft.sql)
}

/// Runs the rest of a transaction. After an error the connection must not be used again.
pub async fn finish(
    ledger: &SharedLedger,
    client: &Client,
    transaction: usize,
    sql: &str,
    outcome: Outcome,
) -> Result<()> {
    let ending = if outcome == Outcome::Committed { "COMMIT" } else { "ROLLBACK" };
    let result = tokio::time::timeout(
        Duration::from_secs(30),
        client.batch_execute(&format!("{sql} {ending}")),
    )
    .await;
    if matches!(result, Ok(Ok(()))) || outcome == Outcome::RolledBack {
        ledger.lock().end(transaction, outcome);
    }
    Ok(result??)
}

/// Publishes until `stop` is cancelled. Writer 0 has a channel to itself, so it is a violation if
/// it ever waits long for a lock.
pub async fn write(
    port: u16,
    ledger: Arc<SharedLedger>,
    writing: Arc<RwLock<()>>,
    writer: u64,
    mut random: Rng,
    rate: u64,
    stop: CancellationToken,
) {
    let pause = Duration::from_micros(1_000_000 * MEAN_SIZE * (WRITERS - 1) / rate);
    let mut pace = tokio::time::interval(pause);
    while !stop.is_cancelled() {
        let Ok(client) = postgres::connect(port).await else {
            sleep(50).await;
            pace.reset();
            continue;
        };
        while !stop.is_cancelled() {
            pace.tick().await;
            if writing.try_read().is_err() {
                drop(writing.read().await);
                pace.reset();
            }
            let _writing = writing.read().await;
            let (transaction, sql) = draft(&ledger, random.u8(..6) > 0, |draft| {
                match writer {
                0 => draft.add(Expect::Delivery, "app:alone", "SET LOCAL lock_timeout = '2s'; SELECT courier.publish('$c', '$n', key => '$n')"),
                _ => draft.add_random_work(writer, &mut random),
            }
            });
            let outcome =
                if random.u8(..8) == 0 { Outcome::RolledBack } else { Outcome::Committed };
            let Err(error) = finish(&ledger, &client, transaction, &sql, outcome).await else {
                continue;
            };
            let refusal = error.downcast_ref().and_then(tokio_postgres::Error::as_db_error);
            // SQLSTATE classes 57 and 25 are expected: the server is stopping, or is still a
            // standby.
            if let Some(refusal) =
                refusal.filter(|refusal| !["57", "25"].contains(&&refusal.code().code()[..2]))
            {
                let what = if *refusal.code() == SqlState::LOCK_NOT_AVAILABLE {
                    "had to wait"
                } else {
                    "failed"
                };
                ledger
                    .lock()
                    .violations
                    .push(format!("a publish of writer {writer} {what}: {}", refusal.message()));
            }
            break;
        }
    }
}
