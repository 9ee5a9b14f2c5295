//! Telling polling feeds when to read, with one statement for all shards and sinks.
//!
//! While messages are flowing, the watcher probes the table every few milliseconds and publishers
//! send no NOTIFY. When all is quiet, it sleeps until it is notified (see [`wakeup`]). Even then it
//! probes every `poll_interval`, so a lost notification only delays a message.

use std::convert::Infallible;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::feeds::Feeds;
use super::pace::{PAUSE_PER_SHARD, Pace};
use super::wakeup::{self, Sleep};
use crate::cursor::{Seq, Shard};
use crate::postgres::{Client, explain, within};
use crate::retry::{Alarm, Retry};
use crate::source::Notifications;
use crate::store::locks::end_session_when_idle;
use crate::store::read::Probe;
use crate::store::wakeup::listen;
use crate::tasks::catch_panic;

/// The most values of `seq` that the watcher's own read may have to search. A feed that needs more reads for itself,
/// so that it delays no other.
const MAX_GROUP_SEQS: Seq = 256;

pub(super) struct Watcher {
    shards: Vec<WatchedShard>,
    /// Fires at every probe. Feeds with gaps need that, because filling a gap does not move the head.
    probes: watch::Sender<()>,
    poller_joined: Notify,
    /// Incremented before any feed is woken. A feed compares it with a shared read's, to tell whether that
    /// read is recent enough.
    announcements: AtomicU64,
}

struct WatchedShard {
    head: AtomicI64,
    unsearched: AtomicI64,
    changed: watch::Sender<()>,
}

/// One polling feed's subscription to the watcher.
pub(super) struct Poller {
    changed: watch::Receiver<()>,
    probes: watch::Receiver<()>,
}

/// One connection's worth of watching.
struct Watch<'a> {
    feeds: &'a Feeds,
    client: Client,
    /// The time limit for each statement.
    limit: Duration,
    retry: &'a mut Retry,
}

impl Poller {
    /// Waits until there may be a row that the last read did not see.
    pub(super) async fn changed(&mut self, has_gaps: bool) {
        tokio::select! {
            _ = self.changed.changed() => {}
            _ = self.probes.changed(), if has_gaps => {}
        }
    }

    /// Call just before a read.
    pub(super) fn mark_unchanged(&mut self) {
        self.changed.mark_unchanged();
        self.probes.mark_unchanged();
    }
}

impl Watcher {
    pub(super) fn new(shards: usize) -> Self {
        let shard = |_| WatchedShard {
            head: AtomicI64::new(0),
            unsearched: AtomicI64::new(0),
            changed: watch::Sender::new(()),
        };
        Self {
            shards: (0..shards).map(shard).collect(),
            probes: watch::Sender::new(()),
            poller_joined: Notify::new(),
            announcements: AtomicU64::new(0),
        }
    }

    pub(super) fn poller(&self, shard: Shard) -> Poller {
        let poller = Poller {
            changed: self.shards[shard as usize].changed.subscribe(),
            probes: self.probes.subscribe(),
        };
        self.poller_joined.notify_one();
        poller
    }

    pub(super) fn pollers(&self, shard: Shard) -> usize {
        self.shards[shard as usize].changed.receiver_count()
    }

    pub(super) fn announcements(&self) -> u64 {
        self.announcements.load(Ordering::SeqCst)
    }

    fn announce(&self, to: &watch::Sender<()>) {
        self.announcements.fetch_add(1, Ordering::SeqCst);
        to.send_replace(());
    }

    /// A `seq` that the table is known to have reached.
    pub(super) fn head(&self, shard: Shard) -> Seq {
        self.shards[shard as usize].head.load(Ordering::Relaxed)
    }

    /// A `seq` that has been taken, and up to which rows may appear without moving the head. A feed
    /// has to treat what it has not read of that range like a gap.
    pub(super) fn unsearched(&self, shard: Shard) -> Seq {
        self.shards[shard as usize].unsearched.load(Ordering::Relaxed)
    }

    /// Runs for ever. While it is failing, every feed reads at each retry.
    pub(super) async fn run(&self, feeds: &Feeds) {
        let Feeds { pool, source, settings, .. } = feeds;
        let mut retry = Alarm::new("watching the stream").retry();
        loop {
            let attempt = async {
                let (client, limit) = (pool.connect().await?, settings.poll_interval + pool.lease);
                // A frozen relay must not keep the wakeup lock, or keep the server from emptying
                // its notification queue.
                within(limit, end_session_when_idle(&client, limit)).await?;
                let watch = Watch { feeds, client, limit, retry: &mut retry };
                match source.notifications() {
                    Notifications::OnRequest => watch.probe_or_sleep().await,
                    Notifications::Always(channel) => watch.probe_when_notified(channel).await,
                }
            };
            let Err(error) = catch_panic(attempt).await;
            self.shards.iter().for_each(|shard| self.announce(&shard.changed));
            tokio::time::sleep(retry.failed(&explain(&error))).await;
        }
    }
}

impl Watch<'_> {
    async fn probe_when_notified(mut self, channel: &str) -> Result<Infallible> {
        let Feeds { watcher, settings, .. } = self.feeds;
        if settings.notify {
            within(self.limit, listen(&self.client, channel)).await?;
        }
        loop {
            while self.client.notifications.try_recv().is_ok() {}
            let probe = self.probe().await?;
            let unread = self.wake(&probe).await?;
            tokio::time::sleep(PAUSE_PER_SHARD * unread).await;
            tokio::select! {
                _ = self.client.notifications.recv(), if watcher.probes.receiver_count() > 0 => {}
                () = watcher.poller_joined.notified() => {}
                () = tokio::time::sleep(settings.poll_interval) => {}
            }
        }
    }

    async fn probe_or_sleep(mut self) -> Result<Infallible> {
        let (Feeds { watcher, settings, .. }, limit) = (self.feeds, self.limit);
        let is_listening = settings.notify && within(limit, wakeup::listen(&self.client)).await?;
        let (mut sleep, mut pace) = (Sleep::Awake, Pace::new(*settings));
        loop {
            let asked = Instant::now();
            let probe = self.probe().await?;
            let took = asked.elapsed();
            pace.note(took, &probe, self.wake(&probe).await?);
            let has_pollers = watcher.probes.receiver_count() > 0;
            // With a synchronous standby, a publisher that notified would hold NOTIFY's cluster-wide
            // lock until the standby answered. So we never sleep there.
            let may_sleep = is_listening && has_pollers && probe.commits_are_local;
            match sleep {
                Sleep::Awake if !has_pollers => {
                    let _ = timeout(settings.poll_interval, watcher.poller_joined.notified()).await;
                }
                Sleep::Awake => {
                    if may_sleep && pace.is_quiet() {
                        sleep = within(limit, Sleep::try_begin(&mut self.client)).await?;
                    }
                    if sleep == Sleep::Awake {
                        tokio::time::sleep(pace.pause()).await;
                    }
                }
                Sleep::HoldingLock | Sleep::Following => {
                    let wake = |shard: usize| {
                        watcher
                            .shards
                            .get(shard)
                            .map(|shard| watcher.announce(&shard.changed))
                            .is_some()
                    };
                    if !(may_sleep
                        && sleep.wait(&mut self.client, settings.poll_interval, wake).await)
                    {
                        sleep = within(limit, sleep.end(&self.client)).await?;
                    }
                }
            }
        }
    }

    async fn probe(&mut self) -> Result<Probe> {
        let Feeds { watcher, wal, source, .. } = self.feeds;
        let known = (0..).zip(&watcher.shards).map(|(number, shard)| {
            match shard.changed.receiver_count() {
                0 => wal.head(number).map_or(Seq::MAX, |head| head.max(watcher.head(number))),
                _ => watcher.head(number),
            }
        });
        let known: Vec<_> = known.collect();
        let probe = within(self.limit, source.probe(&self.client, &known)).await?;
        self.retry.worked();
        Ok(probe)
    }

    /// Wakes the feeds of the shards that have new rows. Returns how many of those shards it has not read for them.
    async fn wake(&self, probe: &Probe) -> Result<u32> {
        let watcher = &self.feeds.watcher;
        let read = self.read_for_feeds(probe).await?;
        // One announcement covers all shards. With one for each, a read that began after the first
        // shard's would look out of date after the second's, and could not be shared.
        watcher.announce(&watcher.probes);
        let mut unread = 0;
        for ((number, head), shard) in (0..).zip(&probe.heads).zip(&watcher.shards) {
            if let Some(head) = head {
                shard.head.store(*head, Ordering::Relaxed);
                shard.changed.send_replace(());
                unread += u32::from(!read.contains(&number));
            }
        }
        for (unsearched, shard) in probe.unsearched.iter().zip(&watcher.shards) {
            if unsearched
                .is_some_and(|seq| shard.unsearched.fetch_max(seq, Ordering::Relaxed) < seq)
            {
                shard.changed.send_replace(());
            }
        }
        Ok(unread)
    }

    /// Reads the shards whose feeds are waiting for a few rows, and returns those that it has read.
    async fn read_for_feeds(&self, probe: &Probe) -> Result<Vec<Shard>> {
        let Feeds { watcher, source, settings, shared, .. } = self.feeds;
        let (mut wanted, mut room) = (Vec::new(), MAX_GROUP_SEQS);
        for ((shard, shared), (head, drawn)) in
            (0..).zip(shared).zip(probe.heads.iter().zip(&probe.drawn))
        {
            let Some(cursor) = shared.take_request(head.is_some()) else { continue };
            let gaps = cursor.gaps().map(|(first, past)| past - first);
            let seqs =
                gaps.fold(drawn.saturating_sub(cursor.highest()).max(0), Seq::saturating_add);
            if seqs <= room {
                room -= seqs;
                wanted.push((shard, cursor));
            }
        }
        if wanted.len() < 2 {
            return Ok(Vec::new());
        }
        let (began, mut read) = (tokio::time::Instant::now(), Vec::new());
        let limit = 2 * MAX_GROUP_SEQS as usize;
        let found = within(self.limit, source.read_shards(&self.client, &wanted, limit)).await?;
        for ((shard, cursor), rows) in wanted.into_iter().zip(found) {
            if let Some(rows) = rows.filter(|rows| rows.messages.len() <= settings.batch_size) {
                let (announcement, takers) = (watcher.announcements() + 1, watcher.pollers(shard));
                shared[shard as usize].put(rows, cursor, began, announcement, takers);
                read.push(shard);
            }
        }
        Ok(read)
    }
}
