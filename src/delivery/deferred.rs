//! Channels that are set aside, so that they do not delay the rest of their shard.
//!
//! A channel is deferred when the sink is slow to take its messages, or has [refused](super::refusals)
//! one. Its messages are dropped from memory and stay in the stream, as gaps in the cursor. So do its
//! later ones, as the feed brings them. They are read again a page at a time, in turns with the
//! feed's batches, until none is left.
//!
//! Say that channel A has rows 1 to 6,000, row 6,001 is on channel B, and the broker takes one
//! message of a channel every 20 ms:
//!
//! | time | what happens | the stored cursor's gaps |
//! |---|---|---|
//! | 0.4 s | Of the first batch, 20 rows are sent. The rest would take 40 s, so A is deferred. | 21 to 2,000 |
//! | 0.6 s | A has a turn. | 31 to 2,000 |
//! | 0.7 s | The feed brings the other rows. Those of A are deferred, and B's is sent. | 31 to 6,000 |
//! | 120 s | A has had every turn since, and is done. | none |
//!
//! Nothing here outlives a term. The next one reads the gaps like any others.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use pgcourier_sinks::Message;
use tokio::sync::SemaphorePermit;
use tokio::time::Instant;

use super::context::ShardContext;
use super::redelivery::acquire_memory;
use super::refusals::Refusals;
use super::sink_state::REDELIVERY_PERMITS;
use super::visibility::query_until_visible;
use crate::cursor::{Cursor, SeqSet};
use crate::feed::LargePermit;
use crate::store::read::Rows;

/// At any of these bounds, the shard takes nothing more from its feed until it is back under it.
/// The first two bound memory, and the last one the size of the stored cursor.
const MAX_CHANNELS: usize = 4096;
const MAX_RANGES: usize = 32_768;
const MAX_GAPS: usize = 10_000;

const MIN_PAGE: usize = 16;

pub(super) struct Deferred<'a> {
    shard: &'a ShardContext,
    channels: BTreeMap<String, Channel>,
    /// How many ranges the channels have between them.
    ranges: usize,
    /// How many pages have been read.
    pages: u64,
    /// How many rows the next page may have. It follows what the sink takes in one turn.
    page_rows: usize,
    /// Until then it is the feed's turn.
    not_before: Instant,
    feed_has_more: bool,
}

struct Channel {
    /// Never empty.
    rows: SeqSet,
    /// The last page that had some of them, or that was read before the channel was deferred.
    last_page: u64,
    /// Whether one of them is [large](super::large), and on its way to the sink.
    is_in_call: bool,
    /// Whether the sink has reported the first of them as pending, since the channel was last in a page.
    is_pending: bool,
}

/// Deferred messages that have been read again, in order of `seq`.
pub(super) struct Page<'a> {
    pub(super) messages: Vec<Message>,
    /// Whether some of them have been refused before.
    pub(super) has_refused: bool,
    /// Whether it has fewer rows than were asked for, because of their size.
    pub(super) is_cut_short: bool,
    pub(super) memory: SemaphorePermit<'a>,
    pub(super) large: Option<LargePermit>,
}

impl Channel {
    fn is_refused(&self, refusals: &Refusals) -> bool {
        self.rows.first().is_some_and(|first| refusals.contains(first))
    }
}

impl<'a> Deferred<'a> {
    pub(super) fn new(shard: &'a ShardContext) -> Self {
        Self {
            shard,
            channels: BTreeMap::new(),
            ranges: 0,
            pages: 0,
            page_rows: shard.batch_size.min(4 * MIN_PAGE),
            not_before: Instant::now(),
            feed_has_more: false,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.channels.is_empty()
    }

    /// `all` are the rows of all the channels.
    pub(super) fn is_full(&self, all: &SeqSet) -> bool {
        self.channels.len() >= MAX_CHANNELS
            || self.ranges >= MAX_RANGES
            || all.ranges().len() >= MAX_GAPS
    }

    /// Whether `message` has to wait for an earlier one of its channel.
    pub(super) fn blocks(&self, message: &Message) -> bool {
        self.channels.get(&message.channel).is_some_and(|channel| {
            channel.is_in_call || channel.rows.first().is_some_and(|first| first < message.seq)
        })
    }

    pub(super) fn is_in_call(&self, channel: &str) -> bool {
        self.channels.get(channel).is_some_and(|channel| channel.is_in_call)
    }

    /// Gives the channel of `message`, which is deferred, no turn until its call has ended.
    pub(super) fn mark_in_flight(&mut self, message: &Message) {
        self.channels.entry(message.channel.clone()).and_modify(|it| it.is_in_call = true);
    }

    pub(super) fn call_ended(&mut self, message: &Message) {
        self.channels.entry(message.channel.clone()).and_modify(|it| it.is_in_call = false);
        self.remove(message);
    }

    pub(super) fn add(&mut self, message: &Message) {
        let new = || Channel {
            rows: SeqSet::default(),
            last_page: self.pages,
            is_in_call: false,
            is_pending: false,
        };
        let rows = &mut self.channels.entry(message.channel.clone()).or_insert_with(new).rows;
        self.ranges -= rows.ranges().len();
        rows.insert(message.seq);
        self.ranges += rows.ranges().len();
    }

    /// Adds a message that the sink is still sending.
    pub(super) fn add_pending(&mut self, message: &Message) {
        self.add(message);
        self.channels.entry(message.channel.clone()).and_modify(|it| it.is_pending = true);
    }

    /// Returns whether `message` was deferred.
    fn remove(&mut self, message: &Message) -> bool {
        let Some(Channel { rows, last_page, is_pending, .. }) =
            self.channels.get_mut(&message.channel)
        else {
            return false;
        };
        self.ranges -= rows.ranges().len();
        let was_deferred = rows.remove(message.seq);
        self.ranges += rows.ranges().len();
        (*last_page, *is_pending) = (self.pages, false);
        if rows.is_empty() {
            self.channels.remove(&message.channel);
        }
        was_deferred
    }

    /// Call with each batch of the feed, and whether another follows at once.
    pub(super) fn feed_delivered(&mut self, more: bool) {
        self.feed_has_more = more;
        if !more && !self.is_empty() {
            self.not_before = self.not_before.min(Instant::now());
        }
    }

    /// Call after a turn that `began` then, and in which `done` rows were sent or parked.
    ///
    /// A feed with a backlog gets as much time as the turn took, to look for other channels. But if
    /// the sink is quick again, it gets only one batch, so that the deferred channels catch up with it.
    pub(super) fn turn_ended(&mut self, began: Instant, done: usize) {
        if self.feed_has_more && done < 2 * self.shard.batch_size {
            self.not_before = Instant::now() + began.elapsed();
        }
    }

    /// When the deferred channels should next have a turn, if there are any.
    pub(super) fn next_turn(&self, refusals: &Refusals, is_full: bool) -> Option<Instant> {
        let ready_at = self.ready_at(refusals)?;
        Some(if is_full { ready_at } else { ready_at.max(self.not_before) })
    }

    /// When there will be something to put in a page.
    pub(super) fn ready_at(&self, refusals: &Refusals) -> Option<Instant> {
        self.waiting().next()?;
        match self.waiting().all(|channel| channel.is_refused(refusals)) {
            true => Some(refusals.retry_at()),
            false => Some(Instant::now()),
        }
    }

    fn waiting(&self) -> impl Iterator<Item = &Channel> {
        self.channels.values().filter(|channel| !channel.is_in_call)
    }

    /// The rows for the next page: an equal share for each of the channels that have waited longest.
    /// Of a refused channel, only the refused message is tried. Channels with a pending message come on top,
    /// so that its outcome is collected soon, however many others are waiting.
    fn choose(&self, refusals: &Refusals) -> SeqSet {
        let is_retry_due = refusals.retry_at() <= Instant::now();
        let is_ready = |channel: &&Channel| is_retry_due || !channel.is_refused(refusals);
        let mut ready = Vec::from_iter(self.waiting().filter(is_ready));
        // A refusal can end the term, and with it the count of pages. If the next term then began with the same
        // channels, those that did not fit in the page would never be tried.
        let tried_at = |channel: &Channel| refusals.tried_at(channel.rows.first()?);
        ready.sort_by_key(|channel| (!channel.is_pending, channel.last_page, tried_at(channel)));
        ready.truncate(self.page_rows + ready.partition_point(|channel| channel.is_pending));
        let equal_share = (self.page_rows / ready.len().max(1)).max(1);
        let mut rows = SeqSet::default();
        for channel in &ready {
            let share = if channel.is_refused(refusals) { 1 } else { equal_share };
            channel.rows.iter().take(share).for_each(|seq| rows.insert(seq));
        }
        rows
    }

    /// Like [`next_page`](Self::next_page), with only the messages that are pending. `None` if there is none.
    pub(super) async fn pending_page(&mut self, refusals: &Refusals) -> Result<Option<Page<'a>>> {
        let mut wanted = SeqSet::default();
        let pending = self.waiting().filter(|channel| channel.is_pending);
        pending.filter_map(|channel| channel.rows.first()).for_each(|seq| wanted.insert(seq));
        match wanted.is_empty() {
            true => Ok(None),
            false => self.read_page(wanted, refusals).await,
        }
    }

    /// Reads the next page, and takes its rows out of their channels. Returns `None` if the sink's
    /// other shards have all the memory for now.
    pub(super) async fn next_page(&mut self, refusals: &Refusals) -> Result<Option<Page<'a>>> {
        self.read_page(self.choose(refusals), refusals).await
    }

    async fn read_page(&mut self, wanted: SeqSet, refusals: &Refusals) -> Result<Option<Page<'a>>> {
        let shard = self.shard;
        let (cursor, count) = (Cursor::only(&wanted), wanted.iter().count());
        let Some(mut memory) = acquire_memory(shard, 1).await else { return Ok(None) };
        let is_complete = |rows: &Rows| {
            let expected = wanted.iter().take_while(|seq| *seq <= rows.reached);
            rows.messages.iter().map(|message| message.seq).eq(expected)
        };
        let read = || shard.store.read(&cursor, count, shard.sink.budget.batch_bytes);
        let mut rows = query_until_visible(read, is_complete).await?;
        let mut large = None;
        if let Some(bytes) = rows.oversized.filter(|_| rows.messages.is_empty()) {
            drop(memory);
            let Some(all) = acquire_memory(shard, REDELIVERY_PERMITS).await else {
                return Ok(None);
            };
            if shard.sink.budget.is_large(bytes) {
                let Some(permit) = shard.sink.budget.large.acquire_soon(bytes).await else {
                    return Ok(None);
                };
                large = Some(permit);
            }
            (memory, rows) = (all, shard.store.read(&cursor, 1, bytes).await?);
        }
        self.pages += 1;
        // Only `retention.max` deletes a pending row. The next term will find that its gap is empty.
        ensure!(
            is_complete(&rows) && rows.messages.iter().all(|message| self.remove(message)),
            "messages that were waiting have been deleted from the stream"
        );
        let messages = rows.messages;
        let has_refused = messages.iter().any(|message| refusals.contains(message.seq));
        Ok(Some(Page {
            is_cut_short: messages.len() < count,
            messages,
            has_refused,
            memory,
            large,
        }))
    }

    /// Sizes the next page, given that the last one had `read` rows. `done` is how many of them were sent
    /// or refused, if the turn ended before the others were tried.
    pub(super) fn resize_pages(&mut self, read: usize, is_cut_short: bool, done: Option<usize>) {
        let rows = match done {
            _ if is_cut_short => read,
            Some(done) => MIN_PAGE.max(2 * done),
            None => self.page_rows.max(2 * read),
        };
        self.page_rows = rows.clamp(1, self.shard.batch_size);
    }
}
