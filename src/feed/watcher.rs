//! Telling polling feeds when to read, with one statement for all shards and sinks.
//!
//! While rows flow, the watcher probes every few milliseconds and writers send no NOTIFY. When all
//! is quiet it sleeps by the [`bell`]. `poll_interval` is the safety net under all of this.

use std::convert::Infallible;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::Feeds;
use super::pace::{PAUSE_PER_SHARD, Pace};
use super::wakeup::{self, Wakeup};
use super::wal::Wal;
use crate::cursor::Seq;
use crate::postgres::{Client, explain, within};
use crate::retry::{Alarm, Retry};
use crate::store::Shard;
use crate::store::centrifugo::Centrifugo;

/// A shard's sequence is read first, so the table is touched only if a value was drawn.
const PROBE: &str = "
    SELECT drawn, CASE WHEN drawn > known THEN
        (SELECT max(seq) FROM @schema@.stream WHERE shard = (place - 1)::smallint AND seq > known) END AS head,
        current_setting('synchronous_standby_names') = '' AS commits_are_local
    FROM unnest($1::bigint[]) WITH ORDINALITY AS u (known, place),
         coalesce(pg_sequence_last_value(@schema@.sequence_of(place::integer - 1)), 0) AS drawn";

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
    pub(super) async fn news(&mut self, has_gaps: bool) {
        tokio::select! {
            _ = self.news.changed() => {}
            _ = self.probes.changed(), if has_gaps => {}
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

    pub(super) async fn run(&self, feeds: &Feeds) {
        let mut retry = Alarm::new("watching the stream").retry();
        loop {
            let Err(error) = match feeds.layout.centrifugo() {
                Some(table) => self.watch_centrifugo(feeds, table, &mut retry).await,
                None => self.watch(feeds, &mut retry).await,
            };
            self.shards.iter().for_each(|shard| self.announce(&shard.news));
            tokio::time::sleep(retry.failed(&explain(&error))).await;
        }
    }

    /// Centrifugo notifies at every publish, so there is no bell.
    async fn watch_centrifugo(
        &self,
        feeds: &Feeds,
        table: &Centrifugo,
        retry: &mut Retry,
    ) -> Result<Infallible> {
        let (mut client, settings) = (feeds.pool.connect().await?, feeds.settings);
        let limit = settings.poll_interval + feeds.pool.lease;
        let listen =
            if settings.notify { format!("LISTEN \"{}\"", table.notify) } else { String::new() };
        within(
            limit,
            client.batch(&format!("SET idle_session_timeout = {}; {listen}", limit.as_millis())),
        )
        .await?;
        let probe = table.probe();
        loop {
            while client.notifications.try_recv().is_ok() {}
            let moved = within(limit, self.probe(&client, &probe, &feeds.wal)).await?.moved;
            retry.worked();
            tokio::time::sleep(PAUSE_PER_SHARD * moved).await;
            tokio::select! {
                _ = client.notifications.recv(), if self.probes.receiver_count() > 0 => {}
                () = self.poller_joined.notified() => {}
                () = tokio::time::sleep(settings.poll_interval) => {}
            }
        }
    }

    async fn watch(&self, feeds: &Feeds, retry: &mut Retry) -> Result<Infallible> {
        let (Feeds { pool, wal, .. }, settings) = (feeds, feeds.settings);
        let mut client = pool.connect().await?;
        let limit = settings.poll_interval + pool.lease;
        let can_notify = within(limit, wakeup::prepare(&client, settings, limit)).await?;
        let (mut wakeup, mut pace) = (Wakeup::Awake, Pace::new(settings));
        loop {
            let asked = Instant::now();
            let probe = within(limit, self.probe(&client, PROBE, wal)).await?;
            pace.note(asked.elapsed(), probe.drawn, probe.moved);
            retry.worked();
            let polling = self.probes.receiver_count() > 0;
            let may_sleep = can_notify && polling && probe.commits_are_local;
            match wakeup {
                Wakeup::Awake if !polling => {
                    let _ = timeout(settings.poll_interval, self.poller_joined.notified()).await;
                }
                Wakeup::Awake => {
                    if may_sleep && pace.is_quiet() {
                        wakeup = within(limit, wakeup::take(&mut client)).await?;
                    }
                    if wakeup == Wakeup::Awake {
                        tokio::time::sleep(pace.pause()).await;
                    }
                }
                Wakeup::Held | Wakeup::Guest => {
                    let pass_on = |shard: usize| {
                        self.shards.get(shard).map(|shard| self.announce(&shard.news)).is_some()
                    };
                    let stays = may_sleep
                        && wakeup.sleep(&mut client, settings.poll_interval, pass_on).await;
                    if !stays {
                        wakeup = within(limit, wakeup.release(&client)).await?;
                    }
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
}
