//! The brief faults of a round. Each undoes itself, and is counted only if it took effect.

use anyhow::{Result, ensure};
use fastrand::Rng;
use nix::sys::signal::Signal;
use serde_json::json;

use super::destinations::jetstream::MAIN;
use super::destinations::webhook::Failing;
use super::kinds::Brief;
use super::ledger::Outcome;
use super::links::Link;
use super::sinks::{DATABASE, KAFKA, NATS, PUBSUB_REDIS, REDIS, SINKS};
use super::world::World;
use super::writers::{draft, finish, poison};
use crate::kafka_proxy::Api;
use crate::postgres;
use crate::process::{Process, retry, sleep};
use crate::proxy::Fault;

pub struct Plan {
    kind: Brief,
    /// How long to wait before the fault, in milliseconds. `length` is how long it then lasts.
    delay: u64,
    length: u64,
    choice: usize,
}

impl Plan {
    pub fn random(kind: Brief, random: &mut Rng) -> Self {
        // A quarter of the faults last longer than the relays' lease of 2 s.
        let length =
            if random.u8(..4) == 0 { random.u64(2500..4000) } else { random.u64(50..1500) };
        Self { kind, delay: random.u64(..10_000), length, choice: random.usize(..1 << 20) }
    }

    pub async fn inject(&self, world: &World) -> Result<Option<Brief>> {
        sleep(self.delay).await;
        let (relay, pick, sink) =
            (self.choice % 3, self.choice / 3, SINKS[self.choice % SINKS.len()].name);
        let link = match pick % 10 {
            9 => &world.writers,
            service => &world.links[relay][service.min(DATABASE)],
        };
        let terminate = |whom| {
            format!(
                "SELECT 1 / count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = 'pgcourier' AND {whom}"
            )
        };
        let mut took_effect = true;
        match self.kind {
            Brief::RelayKilled
            | Brief::RelayStopped
            | Brief::ModeChanged
            | Brief::RelayOutlived => self.replace(world, relay).await?,
            Brief::SinkReloaded => world.change_sink(relay, sink).await?,
            Brief::RelayFrozen => self.pause(&*world.relays[relay].lock().await).await?,
            Brief::ConnectionsReset => self.disrupt(link, Fault::Down).await,
            Brief::ConnectionsBlackHoled => self.disrupt(link, Fault::BlackHole).await,
            Brief::ConnectionsDelayed => {
                self.disrupt(link, Fault::Delay(10 + pick as u64 % 400)).await
            }
            Brief::RepliesDropped => self.disrupt(link, Fault::DropReplies).await,
            Brief::ConnectionsThrottled => {
                self.disrupt(link, Fault::Throttle(20_000 + pick as u64 % 200_000)).await
            }
            Brief::KafkaRequestsDelayed => took_effect = self.delay_kafka_requests(world).await,
            Brief::BackendsTerminated => {
                took_effect =
                    postgres::run(world.database(), &terminate("random() < 0.3")).await.is_ok()
            }
            Brief::WalsendersTerminated => {
                took_effect =
                    postgres::run(world.database(), &terminate("backend_type = 'walsender'"))
                        .await
                        .is_ok()
            }
            Brief::PostgresCrashed => {
                world.cluster.lock().await.primary.ctl("restart -m immediate").await?
            }
            Brief::Failover => fail_over(world, None).await?,
            Brief::LossyFailover => fail_over(world, Some(self.length)).await?,
            Brief::BrokerRestarted => match pick % 3 {
                REDIS => world.streams.lock().await.master.restart(Signal::SIGKILL).await?,
                NATS => took_effect = world.jetstream.lock().await.restart().await?,
                _ => world.kafka.lock().await.restart(relay, Signal::SIGKILL).await?,
            },
            Brief::BrokerPaused => self.pause_broker(world, pick % 5, relay).await?,
            Brief::BrokerRefusing => took_effect = self.refuse(world, pick % 3).await?,
            Brief::EndpointFailing => {
                let ways = [
                    Failing::Always([401, 500, 503][pick / 5 % 3]),
                    Failing::Throttling,
                    Failing::AtRandom,
                    Failing::AfterAccepting,
                    Failing::Slowly(std::time::Duration::from_millis(pick as u64 % 3000)),
                ];
                world.webhook.set(Some(ways[pick % ways.len()]));
                sleep(self.length).await;
                world.webhook.set(None);
            }
            Brief::RedisFailover => {
                let (broker, redis) =
                    [(REDIS, &world.streams), (PUBSUB_REDIS, &world.pubsub)][pick % 2];
                let redis = &mut *redis.lock().await;
                redis.fail_over().await?;
                world.redirect(broker, redis.master.port);
            }
            Brief::JetstreamLeaderChanged => world.jetstream.lock().await.change_leader().await?,
            Brief::KafkaLeaderChanged => {
                world.kafka.lock().await.restart(relay, Signal::SIGTERM).await?
            }
            Brief::Rollover => took_effect = self.roll_over(world).await?,
            Brief::Reshard => {
                took_effect = world
                    .command(&format!("reshard {} --timeout 3s", 2 + pick % 7))
                    .await
                    .is_ok_and(|said| said.starts_with("resharded"))
            }
            Brief::Replay => {
                took_effect = world
                    .command(&format!(
                        "replay {sink} --from 15s --channel app:replayed:* --no-wait"
                    ))
                    .await
                    .is_ok()
            }
            Brief::SinkPaused => {
                let set = |paused| {
                    format!("UPDATE courier.sinks SET paused = {paused} WHERE name = '{sink}'")
                };
                let _guard = world.cluster.lock().await;
                postgres::run(world.database(), &set(true)).await?;
                sleep(self.length).await;
                postgres::run(world.database(), &set(false)).await?;
            }
            Brief::SlowTransaction
            | Brief::PreparedTransaction
            | Brief::GiantTransaction
            | Brief::PoisonMessage => took_effect = self.run_transaction(world).await.is_ok(),
        }
        if matches!(self.kind, Brief::PreparedTransaction | Brief::Failover | Brief::LossyFailover)
        {
            world.commit_prepared().await?;
        }
        Ok(took_effect.then_some(self.kind))
    }

    async fn disrupt(&self, link: &Link, fault: Fault) {
        link.set(fault);
        sleep(self.length).await;
        link.set(Fault::None);
    }

    /// Delays several requests in a row. A late EndTxn does harm only if it arrives in the middle
    /// of a later transaction, so those get the most tries.
    async fn delay_kafka_requests(&self, world: &World) -> bool {
        let others = [Api::Produce, Api::Produce, Api::AddPartitionsToTxn, Api::InitProducerId];
        let mut took_effect = world.kafka_network.delay(others[self.choice % 4], self.length).await;
        for part in 1..=4 {
            took_effect |= world.kafka_network.delay(Api::EndTxn, self.length * part / 10).await;
        }
        took_effect
    }

    async fn pause(&self, process: &Process) -> Result<()> {
        process.signal(Signal::SIGSTOP)?;
        sleep(self.length).await;
        process.signal(Signal::SIGCONT)
    }

    async fn pause_broker(&self, world: &World, broker: usize, node: usize) -> Result<()> {
        match broker {
            REDIS => self.pause(&world.streams.lock().await.master.process).await,
            PUBSUB_REDIS => self.pause(&world.pubsub.lock().await.master.process).await,
            NATS => {
                let jetstream = world.jetstream.lock().await;
                self.pause(jetstream.process(node)).await?;
                jetstream.wait_for_replicas().await
            }
            KAFKA => {
                let kafka = world.kafka.lock().await;
                self.pause(kafka.process(node)).await?;
                kafka.wait_for_replicas().await
            }
            _ => self.pause(&world.core_nats.lock().await.nodes[0].process).await,
        }
    }

    /// Makes a broker refuse nearly every message for a while. Redis is made to run out of memory.
    /// The others get a size limit below any message's size, though Kafka's transaction markers
    /// must still fit.
    async fn refuse(&self, world: &World, broker: usize) -> Result<bool> {
        match broker {
            REDIS => {
                let redis = world.streams.lock().await;
                retry("refusing", || redis.set_full(true)).await?;
                sleep(self.length).await;
                retry("accepting", || redis.set_full(false)).await?;
            }
            NATS => {
                let jetstream = world.jetstream.lock().await;
                // A replicated stream's limits cannot safely change under load.
                if jetstream.is_cluster() {
                    return Ok(false);
                }
                jetstream.limit(MAIN, json!({"max_msg_size": 64})).await?;
                sleep(self.length).await;
                jetstream.limit(MAIN, json!({})).await?;
            }
            _ => {
                let kafka = world.kafka.lock().await;
                kafka.configure("app", Some(("max.message.bytes", "200"))).await?;
                sleep(self.length).await;
                kafka.configure("app", None).await?;
            }
        }
        Ok(true)
    }

    async fn replace(&self, world: &World, number: usize) -> Result<()> {
        let mut relay = world.relays[number].lock().await;
        ensure!(relay.is_running(), "relay {number} ended by itself");
        let was_logical =
            std::fs::read_to_string(relay.log.with_extension("toml"))?.contains("'logical'");
        // Delay the relay's last requests, so that they reach the brokers after those of the relay
        // that takes over.
        let late =
            if self.kind == Brief::RelayOutlived { &world.links[number][..KAFKA] } else { &[] };
        late.iter().for_each(|link| link.set(Fault::Delay(2500)));
        sleep(200).await;
        relay
            .end(if [Brief::RelayStopped, Brief::ModeChanged].contains(&self.kind) {
                Signal::SIGTERM
            } else {
                Signal::SIGKILL
            })
            .await?;
        sleep(if late.is_empty() { self.length } else { 2500 }).await;
        late.iter().for_each(|link| link.set(Fault::None));
        *relay = world.relay(number, was_logical != (self.kind == Brief::ModeChanged))?;
        Ok(())
    }

    async fn run_transaction(&self, world: &World) -> Result<()> {
        let (client, own) =
            (postgres::connect(world.database()).await?, format!("app:held:{}", self.choice));
        let (transaction, sql) = draft(&world.ledger, true, |draft| match self.kind {
            Brief::GiantTransaction => draft.batch(
                (0..10_000 + self.choice % 20_000).map(|n| format!("app:giant:{}", n % 500)),
            ),
            Brief::PoisonMessage => poison(draft),
            _ => draft.publish(&own),
        });
        client.batch_execute(&sql).await?;
        if self.kind == Brief::PreparedTransaction {
            client.batch_execute(&format!("PREPARE TRANSACTION '{transaction}'")).await?;
            sleep(self.length).await;
            return Ok(());
        }
        sleep(if self.kind == Brief::SlowTransaction { self.length } else { 0 }).await;
        finish(
            &world.ledger,
            &client,
            transaction,
            "",
            if self.choice.is_multiple_of(5) { Outcome::RolledBack } else { Outcome::Committed },
        )
        .await
    }

    /// For a while, stamps new rows with a date far in the past. They go to a partition for that
    /// day if it could be created, and otherwise to the DEFAULT partition. Retention then deletes
    /// them as soon as it believes that every sink has them, so a mistake in that belief loses
    /// messages.
    async fn roll_over(&self, world: &World) -> Result<bool> {
        let _guard = world.cluster.lock().await;
        let (year, month) = (1000 + self.choice % 1000, 10 + self.choice / 1000 % 3);
        let clock = |time| {
            format!(
                "CREATE OR REPLACE FUNCTION courier.stream_time() RETURNS timestamptz LANGUAGE sql AS $$ SELECT {time} $$"
            )
        };
        let partition = format!(
            "SET lock_timeout = '50ms'; CREATE TABLE courier.stream_{year}{month}01 PARTITION OF courier.stream
             FOR VALUES FROM ('{year}-{month}-01Z') TO ('{year}-{month}-02Z')"
        );
        let _ = postgres::run(world.database(), &partition).await;
        let began =
            postgres::run(world.database(), &clock(format!("timestamptz '{year}-{month}-01Z'")))
                .await
                .is_ok();
        sleep(self.length).await;
        let present = clock("clock_timestamp()".into());
        retry("the clock", || postgres::run(world.database(), &present)).await?;
        Ok(began)
    }
}

/// Promotes the standby. With `behind`, it misses that many milliseconds of the primary's last
/// writes. Without, the primary stops cleanly and the standby has everything.
async fn fail_over(world: &World, behind: Option<u64>) -> Result<()> {
    let cluster = &mut *world.cluster.lock().await;
    let end: String = postgres::connect(cluster.primary.port)
        .await?
        .query_one("SELECT pg_current_wal_flush_lsn()::text", &[])
        .await?
        .get(0);
    let caught_up = format!("SELECT 1 / (pg_last_wal_replay_lsn() >= '{end}')::integer");
    retry("the standby", || postgres::run(cluster.standby.port, &caught_up)).await?;
    {
        let ledger = &mut *world.ledger.lock();
        ledger.slot_losses.insert(ledger.round);
        ledger.lossy_failovers.extend(behind.map(|_| ledger.round));
    }
    if let Some(milliseconds) = behind {
        cluster.proxy.set(Fault::Down);
        sleep(milliseconds).await;
    }
    cluster
        .primary
        .ctl(if behind.is_some() { "stop -m immediate" } else { "stop -m fast" })
        .await?;
    cluster.standby.ctl("promote").await?;
    std::mem::swap(&mut cluster.primary, &mut cluster.standby);
    world.move_to(cluster);
    cluster.proxy.set(Fault::None);
    world.commit_prepared().await?;
    // Creating the slot waits for any prepared transaction. The fault that prepared one also
    // commits it.
    retry("a new slot", || world.command("capture add by_slot")).await?;
    cluster.standby = cluster.primary.standby(cluster.proxy.port).await?;
    Ok(())
}
