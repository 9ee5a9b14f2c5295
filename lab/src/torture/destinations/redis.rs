//! A Redis master with one replica, which can trade places.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use redis::InfoDict;
use tokio::sync::{Mutex, mpsc};

use crate::brokers::{self, Broker};
use crate::process::{free_port, retry, sleep};

/// Published to mark the point at which the subscriber moves to the other server.
const MARKER: &[u8] = b"move";

pub struct Redis {
    pub master: Broker,
    replica: Broker,
    /// The port to read streams from. It is locked while the master has entries that it will lose.
    pub readable: Arc<Mutex<u16>>,
    subscriber: Option<Subscriber>,
}

struct Subscriber {
    channel: &'static str,
    /// Takes the subscription that is to be read once the marker has come.
    moves: mpsc::Sender<Subscription>,
}

type Subscription = BoxStream<'static, Vec<u8>>;

impl Redis {
    /// With `durable`, acknowledged writes survive a kill of the master.
    pub async fn start(directory: &Path, durable: bool) -> Result<Self> {
        let start = || async {
            let own = directory.join(format!("redis-{}", free_port()));
            std::fs::create_dir(&own)?;
            Broker::redis(&own, durable).await
        };
        let (master, replica) = tokio::try_join!(start(), start())?;
        run(replica.port, &format!("REPLICAOF 127.0.0.1 {}", master.port)).await?;
        Ok(Self { readable: Arc::new(master.port.into()), master, replica, subscriber: None })
    }

    /// What a subscriber gets that follows the master. Across a failover it gets everything that
    /// was published to a master once, and nothing that was published to a demoted one.
    pub async fn subscribe(&mut self, channel: &'static str) -> Result<Subscription> {
        let (moves, next) = mpsc::channel(1);
        self.subscriber = Some(Subscriber { channel, moves });
        let is_message = |body: &Vec<u8>| std::future::ready(body != MARKER);
        let later = futures_util::stream::unfold(next, move |mut next| async move {
            Some((next.recv().await?.skip_while(is_message).skip(1).take_while(is_message), next))
        });
        let first = subscribe(self.master.port, channel).await?.take_while(is_message);
        Ok(first.chain(later.flatten()).boxed())
    }

    /// Makes the master refuse whatever needs memory, or accept it again.
    pub async fn set_full(&self, full: bool) -> Result<()> {
        run(self.master.port, &format!("CONFIG SET maxmemory {}", u8::from(full))).await
    }

    /// Runs `FAILOVER`, which loses nothing, and leaves the clients connected to a replica.
    pub async fn fail_over(&mut self) -> Result<()> {
        self.wait_for_replica().await?;
        if let Some(Subscriber { channel, moves }) = &self.subscriber {
            moves.send(subscribe(self.replica.port, channel).await?).await.ok();
            let mut publish = redis::cmd("PUBLISH");
            publish.arg(*channel).arg(MARKER);
            publish.exec_async(&mut brokers::redis(self.master.port).await?).await?;
        }
        run(self.master.port, "FAILOVER").await?;
        retry("Redis's failover", || expect(self.replica.port, "role", "master")).await?;
        retry("Redis's failover", || {
            expect(self.master.port, "master_failover_state", "no-failover")
        })
        .await?;
        std::mem::swap(&mut self.master, &mut self.replica);
        *self.readable.lock().await = self.master.port;
        Ok(())
    }

    /// Promotes the replica, and demotes the master only `milliseconds` later. What it stored in
    /// between is lost, and no consumer has seen it.
    pub async fn fail_over_losing(&mut self, milliseconds: u64) -> Result<()> {
        let mut readable = self.readable.clone().lock_owned().await;
        self.wait_for_replica().await?;
        run(self.replica.port, "REPLICAOF NO ONE").await?;
        sleep(milliseconds).await;
        std::mem::swap(&mut self.master, &mut self.replica);
        *readable = self.master.port;
        run(self.replica.port, &format!("REPLICAOF 127.0.0.1 {}", self.master.port)).await
    }

    /// Waits until the replica has all that was written so far, and would keep it through a kill.
    async fn wait_for_replica(&self) -> Result<()> {
        retry("Redis's replica", || async {
            let mut wait = redis::pipe();
            wait.cmd("INCR").arg("lab").ignore().cmd("WAIT").arg(1).arg(1000);
            let mut master = brokers::redis(self.master.port).await?;
            let (replicas,): (usize,) = wait.query_async(&mut master).await?;
            ensure!(replicas == 1, "it is behind");
            expect(self.replica.port, "aof_rewrite_scheduled", "0").await?;
            expect(self.replica.port, "aof_rewrite_in_progress", "0").await
        })
        .await
    }
}

async fn subscribe(port: u16, channel: &str) -> Result<Subscription> {
    let mut subscriber = brokers::redis_client(port)?.get_async_pubsub().await?;
    subscriber.subscribe(channel).await?;
    Ok(subscriber.into_on_message().map(|message| message.get_payload_bytes().to_vec()).boxed())
}

async fn run(port: u16, words: &str) -> Result<()> {
    let mut command = redis::Cmd::new();
    command.arg(Vec::from_iter(words.split(' ')));
    Ok(command.exec_async(&mut brokers::redis(port).await?).await?)
}

/// Fails unless a field of `INFO` has this value.
async fn expect(port: u16, field: &str, value: &str) -> Result<()> {
    let info: InfoDict = redis::cmd("INFO").query_async(&mut brokers::redis(port).await?).await?;
    let found = info.get::<String>(field);
    ensure!(found.as_deref() == Some(value), "{field} is {found:?}");
    Ok(())
}
