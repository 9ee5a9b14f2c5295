//! Telling polling feeds when to read, with one statement for all shards and sinks.
//!
//! While rows flow, the watcher probes every few milliseconds and writers send no NOTIFY. When all
//! is quiet it takes the *bell*, an advisory key that every writer tries to share. A writer that
//! fails notifies; one that succeeds keeps the bell from being taken until it has committed. So
//! one probe after taking the bell misses nothing, and the watcher can sleep.
//!
//! Only one process can hold the bell. Others sleep as its guests, and the holder notifies them
//! when it lets go. `poll_interval` is the safety net under all of this.

use std::convert::Infallible;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::{Notify, watch};

use super::Sources;
use super::wal::Wal;
use crate::config::Source;
use crate::cursor::Seq;
use crate::postgres::{Client, explain};
use crate::retry::{Alarm, Retry};
use crate::store::Shard;
use crate::store::centrifugo::Centrifugo;

/// The pause for each shard that had rows, which keeps reads near 1,000 a second at any load.
const PAUSE_PER_SHARD: Duration = Duration::from_millis(1);
/// The longest pause while awake, as when a long transaction shares the bell.
const LONGEST_PAUSE: Duration = Duration::from_millis(60);
/// This much quiet sends the watcher to sleep, and `DENSE_RINGS` rings within it wake it.
const QUIET: Duration = Duration::from_millis(50);
const DENSE_RINGS: u32 = 4;

/// A shard's sequence is read first, so the table is touched only if a value was drawn.
const PROBE: &str = "
    SELECT drawn, CASE WHEN drawn > known THEN
        (SELECT max(seq) FROM @schema@.stream WHERE shard = (place - 1)::smallint AND seq > known) END,
        current_setting('synchronous_standby_names') = ''
    FROM unnest($1::bigint[]) WITH ORDINALITY AS u (known, place),
         coalesce(pg_sequence_last_value(@schema@.sequence_of(place::integer - 1)), 0) AS drawn";

const TAKE_BELL: &str = "
    SELECT CASE WHEN pg_try_advisory_lock(@schema@.lock_key('bell')) THEN 'held'
                WHEN pg_try_advisory_xact_lock_shared(@schema@.lock_key('bell')) THEN 'shared'
                ELSE 'guest' END";
const RELEASE_BELL: &str = "SELECT pg_advisory_unlock(@schema@.lock_key('bell')), pg_notify('pgcourier @schema@', '')::text";

pub(super) struct Watcher {
    shards: Vec<ShardNews>,
    /// Sent at every probe, for feeds with holes: a filled hole does not move the head.
    probes: watch::Sender<()>,
    poller_joined: Notify,
    /// Raised before any news is sent.
    ticks: AtomicU64,
}

struct ShardNews {
    head: AtomicI64,
    news: watch::Sender<()>,
}

/// One polling feed's line to the watcher.
pub(super) struct Poller {
    news: watch::Receiver<()>,
    probes: watch::Receiver<()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Bell {
    Awake,
    Held,
    Guest,
}

struct Probe {
    /// The sum of the sequences.
    drawn: Seq,
    /// How many shards had new rows.
    moved: u32,
    /// With a synchronous standby, a writer that notified would hold NOTIFY's cluster-wide lock
    /// until the standby answers. So there nobody is made to ring.
    commits_are_local: bool,
}

impl Poller {
    /// Waits until there may be something that the last read did not see.
    pub(super) async fn news(&mut self, has_holes: bool) {
        tokio::select! {
            _ = self.news.changed() => {}
            _ = self.probes.changed(), if has_holes => {}
        }
    }

    /// Call just before a read.
    pub(super) fn forget_news(&mut self) {
        self.news.mark_unchanged();
        self.probes.mark_unchanged();
    }
}

impl Watcher {
    pub(super) fn new(shards: usize) -> Self {
        let shard = |_| ShardNews { head: AtomicI64::new(0), news: watch::Sender::new(()) };
        Self {
            shards: (0..shards).map(shard).collect(),
            probes: watch::Sender::new(()),
            poller_joined: Notify::new(),
            ticks: AtomicU64::new(0),
        }
    }

    pub(super) fn poller(&self, shard: Shard) -> Poller {
        let poller = Poller {
            news: self.shards[shard as usize].news.subscribe(),
            probes: self.probes.subscribe(),
        };
        self.poller_joined.notify_one();
        poller
    }

    pub(super) fn pollers(&self, shard: Shard) -> usize {
        self.shards[shard as usize].news.receiver_count()
    }

    pub(super) fn ticks(&self) -> u64 {
        self.ticks.load(Ordering::SeqCst)
    }

    fn announce(&self, news: &watch::Sender<()>) {
        self.ticks.fetch_add(1, Ordering::SeqCst);
        news.send_replace(());
    }

    /// A `seq` that the table is known to have reached.
    pub(super) fn head(&self, shard: Shard) -> Seq {
        self.shards[shard as usize].head.load(Ordering::Relaxed)
    }

    pub(super) async fn run(&self, sources: &Sources) {
        let mut retry = Alarm::new("watching the stream").retry();
        loop {
            let Err(error) = match sources.layout.centrifugo() {
                Some(table) => self.watch_centrifugo(sources, table, &mut retry).await,
                None => self.watch(sources, &mut retry).await,
            };
            self.shards.iter().for_each(|shard| self.announce(&shard.news));
            tokio::time::sleep(retry.failed(&explain(&error))).await;
        }
    }

    /// Centrifugo notifies at every publish, so there is no bell.
    async fn watch_centrifugo(
        &self,
        sources: &Sources,
        table: &Centrifugo,
        retry: &mut Retry,
    ) -> Result<Infallible> {
        let (mut client, settings) = (sources.pool.connect().await?, sources.settings);
        let patience = settings.poll_interval + sources.pool.lease;
        let listen =
            if settings.notify { format!("LISTEN \"{}\"", table.notify) } else { String::new() };
        within(
            patience,
            client.batch(&format!("SET idle_session_timeout = {}; {listen}", patience.as_millis())),
        )
        .await?;
        let probe = format!(
            "SELECT 0::bigint, (SELECT max(id) FROM {} WHERE shard_id = (place - 1)::smallint AND id > known), true
             FROM unnest($1::bigint[]) WITH ORDINALITY AS u (known, place)",
            table.table
        );
        loop {
            while client.notifications.try_recv().is_ok() {}
            let moved = within(patience, self.probe(&client, &probe, &sources.wal)).await?.moved;
            retry.worked();
            tokio::time::sleep(PAUSE_PER_SHARD * moved).await;
            tokio::select! {
                _ = client.notifications.recv(), if self.probes.receiver_count() > 0 => {}
                () = self.poller_joined.notified() => {}
                () = tokio::time::sleep(settings.poll_interval) => {}
            }
        }
    }

    async fn watch(&self, sources: &Sources, retry: &mut Retry) -> Result<Infallible> {
        let (Sources { pool, wal, .. }, settings) = (sources, sources.settings);
        let mut client = pool.connect().await?;
        let patience = settings.poll_interval + pool.lease;
        let can_ring = within(patience, prepare(&client, settings, patience)).await?;
        let longest_pause = if settings.notify {
            LONGEST_PAUSE.min(settings.poll_interval)
        } else {
            settings.poll_interval
        };
        let (mut bell, mut drawn, mut active) = (Bell::Awake, 0, Instant::now());
        loop {
            let Probe { drawn: now_drawn, moved, commits_are_local } =
                within(patience, self.probe(&client, PROBE, wal)).await?;
            retry.worked();
            if std::mem::replace(&mut drawn, now_drawn) != now_drawn || moved > 0 {
                active = Instant::now();
            }
            let polling = self.probes.receiver_count() > 0;
            if bell != Bell::Awake {
                let wake = !polling
                    || !commits_are_local
                    || self.sleep(&mut client, bell, settings.poll_interval).await;
                if bell == Bell::Held && wake {
                    within(patience, client.query(RELEASE_BELL, &[])).await?;
                } else if bell == Bell::Held {
                    continue;
                }
                bell = Bell::Awake;
            } else if !polling {
                let _ = tokio::time::timeout(settings.poll_interval, self.poller_joined.notified())
                    .await;
            } else {
                if can_ring && commits_are_local && active.elapsed() > QUIET {
                    while client.notifications.try_recv().is_ok() {}
                    bell = within(patience, take_bell(&client)).await?;
                }
                if bell == Bell::Awake {
                    let pause = (PAUSE_PER_SHARD * moved.max(1)).max(active.elapsed() / 4);
                    tokio::time::sleep(pause.min(longest_pause)).await;
                }
            }
        }
    }

    /// Wakes the feeds of shards with new rows.
    async fn probe(&self, client: &Client, sql: &str, wal: &Wal) -> Result<Probe> {
        let known =
            (0..).zip(&self.shards).map(|(number, shard)| match shard.news.receiver_count() {
                0 => wal.head(number).map_or(Seq::MAX, |head| head.max(self.head(number))),
                _ => self.head(number),
            });
        let rows = client.query(sql, &[&known.collect::<Vec<_>>()]).await?;
        let mut moved = 0;
        // Once for all shards, or a read that the first one's news began would seem out of date.
        self.announce(&self.probes);
        for (row, shard) in rows.iter().zip(&self.shards) {
            if let Some(head) = row.get(1) {
                shard.head.store(head, Ordering::Relaxed);
                shard.news.send_replace(());
                moved += 1;
            }
        }
        let drawn = rows.iter().map(|row| row.get(0)).fold(0, Seq::wrapping_add);
        Ok(Probe { drawn, moved, commits_are_local: rows.iter().all(|row| row.get(2)) })
    }

    /// Passes rings on for `interval`. Returns early, and true, if they come so densely that
    /// probing is cheaper for the writers.
    async fn sleep(&self, client: &mut Client, bell: Bell, interval: Duration) -> bool {
        let deadline = tokio::time::Instant::now() + interval;
        let (mut rings, mut since) = (0, Instant::now());
        while let Ok(Some(payload)) =
            tokio::time::timeout_at(deadline, client.notifications.recv()).await
        {
            match payload.parse().ok().and_then(|shard: usize| self.shards.get(shard)) {
                Some(shard) => self.announce(&shard.news),
                None if bell == Bell::Guest => return false,
                None => continue,
            }
            if since.elapsed() > QUIET {
                (rings, since) = (0, Instant::now());
            }
            rings += 1;
            if rings == DENSE_RINGS {
                return true;
            }
        }
        false
    }
}

/// Returns whether writers may be made to ring. A transaction that notified cannot be prepared.
async fn prepare(client: &Client, settings: Source, patience: Duration) -> Result<bool> {
    // A frozen relay must not keep the bell, or stop the notification queue from being emptied.
    client.batch(&format!("SET idle_session_timeout = {}", patience.as_millis())).await?;
    let can_ring =
        settings.notify && client.text_row("SHOW max_prepared_transactions").await? == ["0"];
    if can_ring {
        client.batch(&format!("LISTEN \"pgcourier \"\"{}\"\"\"", client.schema.name())).await?;
    }
    Ok(can_ring)
}

async fn take_bell(client: &Client) -> Result<Bell> {
    Ok(match client.query_one(TAKE_BELL, &[]).await?.get(0) {
        "held" => Bell::Held,
        "guest" => Bell::Guest,
        _ => Bell::Awake,
    })
}

async fn within<T>(patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(patience, work).await.ok().context("the database did not answer")?
}
