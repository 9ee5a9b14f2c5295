//! The faults of a round. Each undoes itself, and is counted only if it took effect.

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use nix::sys::signal::Signal;
use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, ResourceSpecifier};

use super::ledger::Outcome;
use super::sinks::{DATABASE, KAFKA, NATS, REDIS, SINKS};
use super::world::{World, stream_config};
use super::writers::{draft, finish, poison};
use crate::process::{retry, sleep};
use crate::proxy::{Fault, Proxy};
use crate::{brokers, postgres};

/// Each fault's name, and its weight in the random choice.
const FAULTS: [(&str, u32); 25] = [
    ("relay killed", 16),
    ("relay frozen", 14),
    ("relay stopped", 8),
    ("mode changed", 8),
    ("relay outlived by its requests", 8),
    ("connections reset", 22),
    ("connections black-holed", 16),
    ("connections delayed", 14),
    ("replies dropped", 22),
    ("backends terminated", 14),
    ("walsenders terminated", 8),
    ("PostgreSQL crashed", 3),
    ("failover", 1),
    ("failover to a standby that was behind", 1),
    ("broker restarted", 4),
    ("broker paused", 10),
    ("broker refusing", 6),
    ("slow transaction", 14),
    ("prepared transaction", 10),
    ("giant transaction", 2),
    ("poison message", 5),
    ("partition rollover and retention", 6),
    ("reshard", 4),
    ("replay", 6),
    ("sink paused", 3),
];

pub struct Plan {
    name: &'static str,
    /// How long to wait before the fault, in milliseconds. `length` is how long it then lasts.
    delay: u64,
    length: u64,
    choice: usize,
}

impl Plan {
    pub fn random(random: &mut Rng) -> Self {
        let weighted = Vec::from_iter(
            FAULTS.iter().flat_map(|(name, weight)| (0..*weight).map(move |_| *name)),
        );
        // A quarter of the faults last longer than the relays' lease of 2 s.
        let length =
            if random.u8(..4) == 0 { random.u64(2500..4000) } else { random.u64(50..1500) };
        Self {
            name: weighted[random.usize(..weighted.len())],
            delay: random.u64(..10_000),
            length,
            choice: random.usize(..1 << 20),
        }
    }

    pub async fn inject(&self, world: &World) -> Result<Option<&'static str>> {
        sleep(self.delay).await;
        let (relay, pick, sink) =
            (self.choice % 3, self.choice / 3, SINKS[self.choice % SINKS.len()].name);
        let proxy = match pick % 9 {
            8 => &world.writers,
            proxy => &*world.proxies[relay][proxy.min(DATABASE)],
        };
        let terminate = |whom| {
            format!(
                "SELECT 1 / count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = 'pgcourier' AND {whom}"
            )
        };
        let mut took_effect = true;
        match self.name {
            "relay killed"
            | "relay stopped"
            | "mode changed"
            | "relay outlived by its requests" => self.replace(world, relay).await?,
            "relay frozen" => self.pause(&*world.relays[relay].lock().await).await?,
            "connections reset" => self.disrupt(proxy, Fault::Down).await,
            "connections black-holed" => self.disrupt(proxy, Fault::BlackHole).await,
            "connections delayed" => {
                self.disrupt(proxy, Fault::Delay(10 + pick as u64 % 400)).await
            }
            "replies dropped" => self.disrupt(proxy, Fault::DropReplies).await,
            "backends terminated" => {
                took_effect =
                    postgres::run(world.database(), &terminate("random() < 0.3")).await.is_ok()
            }
            "walsenders terminated" => {
                took_effect =
                    postgres::run(world.database(), &terminate("backend_type = 'walsender'"))
                        .await
                        .is_ok()
            }
            "PostgreSQL crashed" => {
                world.cluster.lock().await.primary.ctl("restart -m immediate").await?
            }
            "failover" => fail_over(world, None).await?,
            "failover to a standby that was behind" => fail_over(world, Some(self.length)).await?,
            // NATS 2.9 does not promise to keep what it acknowledged through a kill.
            "broker restarted" => {
                world.brokers[pick % 3]
                    .lock()
                    .await
                    .restart(if pick % 3 == NATS { Signal::SIGINT } else { Signal::SIGKILL })
                    .await?
            }
            "broker paused" => self.pause(&world.brokers[pick % 5].lock().await.process).await?,
            "broker refusing" => {
                let _guard = world.brokers[pick % 3].lock().await;
                retry("refusing", || refuse(world, pick % 3, true)).await?;
                sleep(self.length).await;
                retry("accepting", || refuse(world, pick % 3, false)).await?;
            }
            "partition rollover and retention" => took_effect = self.roll_over(world).await?,
            "reshard" => {
                took_effect = world
                    .command(&format!("reshard {} --timeout 3s", 2 + pick % 7))
                    .await
                    .is_ok_and(|said| said.starts_with("resharded"))
            }
            "replay" => {
                took_effect = world
                    .command(&format!("replay {sink} --from 15s --channel replayed:* --no-wait"))
                    .await
                    .is_ok()
            }
            "sink paused" => {
                let set = |paused| {
                    format!("UPDATE courier.sinks SET paused = {paused} WHERE name = '{sink}'")
                };
                let _guard = world.cluster.lock().await;
                postgres::run(world.database(), &set(true)).await?;
                sleep(self.length).await;
                postgres::run(world.database(), &set(false)).await?;
            }
            _ => took_effect = self.run_transaction(world).await.is_ok(),
        }
        if self.name == "prepared transaction" || self.name.starts_with("failover") {
            world.commit_prepared().await?;
        }
        Ok(took_effect.then_some(self.name))
    }

    async fn disrupt(&self, proxy: &Proxy, fault: Fault) {
        proxy.set(fault);
        sleep(self.length).await;
        proxy.set(Fault::None);
    }

    async fn pause(&self, process: &crate::process::Process) -> Result<()> {
        process.signal(Signal::SIGSTOP)?;
        sleep(self.length).await;
        process.signal(Signal::SIGCONT)
    }

    async fn replace(&self, world: &World, number: usize) -> Result<()> {
        let mut relay = world.relays[number].lock().await;
        ensure!(relay.is_running(), "relay {number} ended by itself");
        let was_logical =
            std::fs::read_to_string(relay.log.with_extension("toml"))?.contains("'logical'");
        // Delay the relay's last requests, so that they reach the brokers after those of the relay
        // that takes over.
        let late =
            if self.name.contains("outlived") { &world.proxies[number][..KAFKA] } else { &[] };
        late.iter().for_each(|proxy| proxy.set(Fault::Delay(2500)));
        sleep(200).await;
        relay
            .end(if ["relay stopped", "mode changed"].contains(&self.name) {
                Signal::SIGTERM
            } else {
                Signal::SIGKILL
            })
            .await?;
        sleep(if late.is_empty() { self.length } else { 2500 }).await;
        late.iter().for_each(|proxy| proxy.set(Fault::None));
        *relay = world.relay(number, was_logical != (self.name == "mode changed"))?;
        Ok(())
    }

    async fn run_transaction(&self, world: &World) -> Result<()> {
        let (client, own) =
            (postgres::connect(world.database()).await?, format!("held:{}", self.choice));
        let (transaction, sql) = draft(&world.ledger, true, |draft| match self.name {
            "giant transaction" => draft
                .batch((0..10_000 + self.choice % 20_000).map(|n| format!("giant:{}", n % 500))),
            "poison message" => poison(draft),
            _ => draft.publish(&own),
        });
        client.batch_execute(&sql).await?;
        if self.name == "prepared transaction" {
            client.batch_execute(&format!("PREPARE TRANSACTION '{transaction}'")).await?;
            sleep(self.length).await;
            return Ok(());
        }
        sleep(if self.name == "slow transaction" { self.length } else { 0 }).await;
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
        ledger.failovers.insert(ledger.round);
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

/// Makes a broker refuse every message, or accept them again. Redis is made to run out of memory.
/// The others get a size limit below any message's size, though Kafka's transaction markers must
/// still fit.
async fn refuse(world: &World, broker: usize, refusing: bool) -> Result<()> {
    let port = world.ports[broker];
    match broker {
        REDIS => {
            let mut limit = redis::cmd("CONFIG");
            limit
                .arg(&["SET", "maxmemory"])
                .arg(u8::from(refusing))
                .exec_async(&mut brokers::redis(port).await?)
                .await?;
        }
        NATS => drop(
            async_nats::jetstream::new(brokers::nats(port).await?)
                .update_stream(stream_config(if refusing { 64 } else { -1 }))
                .await?,
        ),
        _ => {
            let (admin, limit) = (
                brokers::kafka(port).create::<AdminClient<_>>()?,
                if refusing { "200" } else { "1048588" },
            );
            let topics = ["kafka", "kafka-once"].map(|name| {
                AlterConfig::new(ResourceSpecifier::Topic(name)).set("max.message.bytes", limit)
            });
            let results = admin.alter_configs(&topics, &AdminOptions::new()).await?;
            results
                .into_iter()
                .try_for_each(|result| result.map(drop).map_err(|(_, code)| anyhow!(code)))?;
        }
    }
    Ok(())
}
