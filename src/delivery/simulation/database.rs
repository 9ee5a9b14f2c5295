//! A model of the tables and SQL functions that delivery depends on, for one sink.
//!
//! Each method mirrors the SQL function or statement that its comment names.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pgcourier_sinks::Message;
use tokio::time::Instant;
use uuid::Uuid;

use crate::cursor::{Cursor, SHARD_MAP_SHIFT, Seq, SeqSet, Shard};
use crate::store::cursors::{DeadLetterCounts, Term, TermStart};
use crate::store::dead_letters::{DeadLetter, Due};
use crate::store::replay::Replay;

#[derive(Clone, Default)]
pub(super) struct Database {
    /// The committed rows, in the order of their commits.
    pub(super) stream: Vec<Message>,
    /// The rows of each transaction that has not ended.
    pub(super) open: Vec<Vec<Message>>,
    pub(super) shards: Vec<ShardRow>,
    pub(super) shards_in_use: usize,
    pub(super) version: Seq,
    /// By `seq` and shard, so that each channel's are in order.
    pub(super) dead_letters: BTreeMap<(Seq, Shard), Parked>,
    /// For the checker: every message that was ever parked.
    pub(super) ever_parked: BTreeSet<Uuid>,
    /// The table `discards`. For the checker, each has its cursor's generation at the time.
    pub(super) discarded: BTreeMap<Uuid, i64>,
    /// For the checker: every replay that was started.
    pub(super) replays: Vec<StartedReplay>,
}

#[derive(Clone)]
pub(super) struct ShardRow {
    pub(super) sequence: Seq,
    pub(super) cursor: Cursor,
    pub(super) term: Term,
    pub(super) counts: DeadLetterCounts,
    pub(super) error: Option<String>,
    /// What each of an exactly-once sink's redeliveries contained.
    pub(super) redeliveries: Vec<Vec<Seq>>,
    pub(super) replay: Option<(ReplayState, Replay)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReplayState {
    Asked,
    Begun,
    Cancelled,
}

#[derive(Clone)]
pub(super) struct StartedReplay {
    pub(super) shard: Shard,
    pub(super) generation: i64,
    pub(super) selected: Vec<Uuid>,
    pub(super) is_cancelled: bool,
}

#[derive(Clone)]
pub(super) struct Parked {
    pub(super) message: Message,
    pub(super) holds: bool,
    pub(super) is_rejected: bool,
    pub(super) retry_at: Option<Instant>,
    pub(super) is_discarded: bool,
    attempts: u32,
}

impl ShardRow {
    /// With the trigger `advance_replay`.
    pub(super) fn set_cursor(&mut self, cursor: Cursor) {
        if let Some((_, replay)) = &mut self.replay {
            replay.remaining = replay.remaining.within(cursor.gaps());
        }
        self.cursor = cursor;
    }
}

impl Parked {
    pub(super) fn is_due(&self) -> bool {
        self.retry_at.is_some_and(|at| at <= Instant::now())
    }

    /// `next_attempt`.
    fn record(&mut self, outcome: &DeadLetter) {
        (self.holds, self.is_rejected) = (outcome.holds, outcome.rejection.is_some());
        let is_timed =
            self.holds && outcome.rejection.as_ref().is_some_and(|why| why.is_transient());
        let pause = Duration::from_secs(60.min(1 << self.attempts.min(6)));
        self.retry_at = match self.is_discarded {
            true => Some(Instant::now()),
            false => is_timed.then(|| Instant::now() + pause),
        };
        self.attempts += u32::from(self.is_rejected);
    }
}

impl Database {
    pub(super) fn new(shards: usize) -> Self {
        let mut database = Self::default();
        database.use_shards(shards);
        database
    }

    /// `reshard`. No transaction may be open.
    pub(super) fn reshard(&mut self, count: usize) {
        self.version += 1;
        self.use_shards(count);
    }

    fn use_shards(&mut self, count: usize) {
        self.shards_in_use = count;
        self.shards.resize_with(count.max(self.shards.len()), || ShardRow {
            sequence: 0,
            cursor: Cursor::default(),
            term: Term { number: 0, generation: 0, copied_since: None },
            counts: DeadLetterCounts::default(),
            error: None,
            redeliveries: Vec::new(),
            replay: None,
        });
        self.shards[..count]
            .iter_mut()
            .for_each(|row| row.sequence = self.version << SHARD_MAP_SHIFT);
    }

    pub(super) fn rows(&self, shard: Shard) -> impl Iterator<Item = &Message> {
        self.stream.iter().filter(move |message| message.shard == shard as u16)
    }

    /// The highest `seq` of `shard` below which no transaction is open.
    pub(super) fn settled(&self, shard: Shard) -> Seq {
        let open = self.open.iter().flatten().filter(|message| message.shard == shard as u16);
        open.map(|message| message.seq - 1).min().unwrap_or(self.shards[shard as usize].sequence)
    }

    pub(super) fn is_covered(&self, message: &Message) -> bool {
        self.shards[usize::from(message.shard)].cursor.covers(message.seq)
    }

    /// `owes_before`.
    pub(super) fn has_pending_before(&self, version: i32) -> bool {
        let is_before = |seq: Seq| seq >> SHARD_MAP_SHIFT < version.into();
        let mut replays = self.shards.iter().filter_map(|row| row.replay.as_ref());
        self.stream.iter().any(|message| is_before(message.seq) && !self.is_covered(message))
            || replays.any(|(state, replay)| {
                *state == ReplayState::Asked && replay.span.first().is_some_and(is_before)
            })
    }

    /// `begin_term`.
    pub(super) fn begin_term(&mut self, shard: Shard, above: i64, copied: bool) -> TermStart {
        let ShardRow { term, cursor, counts, .. } = &mut self.shards[shard as usize];
        term.number = term.number.max(above) + 1;
        term.copied_since = copied.then(|| term.copied_since.unwrap_or(term.number));
        TermStart { term: *term, cursor: cursor.clone(), counts: *counts }
    }

    /// The shard's row, unless `term` is over.
    pub(super) fn in_term(&mut self, shard: Shard, term: i64) -> Option<&mut ShardRow> {
        Some(&mut self.shards[shard as usize]).filter(|row| row.term.number == term)
    }

    pub(super) fn parked_in(&self, shard: Shard) -> impl Iterator<Item = &Parked> {
        self.dead_letters.values().filter(move |parked| parked.message.shard == shard as u16)
    }

    /// The first dead letter that holds `channel`.
    pub(super) fn first_held(&mut self, channel: &str) -> Option<&mut Parked> {
        self.dead_letters
            .values_mut()
            .find(|parked| parked.holds && parked.message.channel == channel)
    }

    /// `park`.
    pub(super) fn park(&mut self, shard: Shard, term: i64, all: &[DeadLetter]) -> Option<i64> {
        let counts = &mut self.in_term(shard, term)?.counts;
        counts.parkings += 1;
        let parkings = counts.parkings;
        for one in all {
            let message = self.rows(shard).find(|row| row.seq == one.message.seq).unwrap().clone();
            self.ever_parked.insert(message.id);
            let mut parked = Parked {
                message,
                holds: false,
                is_rejected: false,
                retry_at: None,
                is_discarded: false,
                attempts: 0,
            };
            parked.record(one);
            self.dead_letters.entry((one.message.seq, shard)).or_insert(parked);
        }
        for one in all {
            if self.version > 0
                && let Some(first) = self.first_held(&one.message.channel)
                && !first.is_rejected
            {
                first.retry_at = Some(Instant::now());
            }
        }
        Some(parkings)
    }

    /// `settle_letters`.
    pub(super) fn settle(
        &mut self,
        shard: Shard,
        term: i64,
        gone: &[Seq],
        committed: bool,
        failed: &[DeadLetter],
    ) -> Option<i64> {
        let row = self.in_term(shard, term)?;
        if committed {
            row.counts.releases += 1;
            row.redeliveries.push(gone.to_vec());
        }
        let releases = row.counts.releases;
        let deleted = gone.iter().filter_map(|seq| self.dead_letters.remove(&(*seq, shard)));
        let mut moved = Vec::from_iter(
            deleted.filter(|parked| parked.holds).map(|parked| parked.message.channel),
        );
        for one in failed {
            if let Some(parked) = self.dead_letters.get_mut(&(one.message.seq, shard)) {
                parked.record(one);
                moved.push(one.message.channel.clone());
            }
        }
        let has_failed = |message: &Message| failed.iter().any(|one| one.message.id == message.id);
        for parked in self.dead_letters.values_mut() {
            let Parked { message, holds, is_discarded, .. } = &*parked;
            let is_blocked =
                failed.iter().any(|one| one.holds && one.message.channel == message.channel);
            if message.shard == shard as u16
                && *holds
                && !is_discarded
                && is_blocked
                && !has_failed(message)
            {
                parked.retry_at = None;
            }
        }
        for channel in moved {
            if let Some(first) =
                self.first_held(&channel).filter(|first| !has_failed(&first.message))
            {
                first.retry_at = Some(Instant::now());
            }
        }
        Some(releases)
    }

    /// The query behind `DeadLetterStore::due`, for messages of no size.
    pub(super) fn due(&self, shard: Shard, rows: usize) -> Vec<Due> {
        let mut marked = Vec::from_iter(
            self.parked_in(shard).filter(|parked| parked.is_due() && !parked.is_discarded),
        );
        marked.sort_by_key(|parked| parked.retry_at);
        marked.truncate(rows);
        // A group is a held channel, or else one skipped message. It keeps its lowest `seq`.
        let mut groups = BTreeMap::new();
        for Parked { message, holds, .. } in marked {
            let lowest = groups
                .entry((&message.channel, (!holds).then_some(message.seq)))
                .or_insert(message.seq);
            *lowest = message.seq.min(*lowest);
        }
        let mut due = Vec::new();
        for ((channel, skipped), lowest) in &groups {
            let is_in_group = |Parked { message, holds, is_discarded, .. }: &&Parked| match skipped
            {
                Some(seq) => message.seq == *seq,
                None => {
                    *holds
                        && !is_discarded
                        && message.seq >> SHARD_MAP_SHIFT == lowest >> SHARD_MAP_SHIFT
                }
            };
            let of_channel =
                self.dead_letters.values().filter(|parked| parked.message.channel == **channel);
            let share = of_channel.filter(is_in_group).take(rows / groups.len());
            due.extend(share.map(|parked| Due {
                message: parked.message.clone(),
                holds: parked.holds,
                was_rejected: parked.is_rejected,
            }));
        }
        due.sort_by_key(|due| due.message.seq);
        due
    }

    /// `forget_finished_replay`.
    fn forget_finished_replay(&mut self) {
        for ShardRow { replay, .. } in &mut self.shards {
            replay.take_if(|(state, replay)| {
                *state != ReplayState::Asked && replay.remaining.is_empty()
            });
        }
    }

    /// `ask_replay`. It does nothing while an earlier replay is unfinished.
    pub(super) fn ask_replay(&mut self, replay: &Replay) {
        self.forget_finished_replay();
        if self.shards.iter().any(|row| row.replay.is_some()) {
            return;
        }
        for shard in 0..self.shards.len() {
            let in_time = self
                .rows(shard as Shard)
                .filter(|row| replay.since.is_none_or(|since| row.time >= since));
            let seqs = BTreeSet::from_iter(in_time.map(|row| row.seq));
            let span = seqs
                .first()
                .zip(seqs.last())
                .map(|(first, last)| SeqSet::from_iter([(*first, last + 1)]));
            self.shards[shard].replay =
                span.map(|span| (ReplayState::Asked, Replay { span, ..replay.clone() }));
        }
    }

    /// `cancel_replay`.
    pub(super) fn cancel_replay(&mut self) {
        self.forget_finished_replay();
        for ShardRow { replay, .. } in &mut self.shards {
            replay.take_if(|(state, _)| *state == ReplayState::Asked);
            replay.iter_mut().for_each(|(state, _)| *state = ReplayState::Cancelled);
        }
    }

    /// `turn_replay`. Returns the state that the replay was in, if it acted on it.
    pub(super) fn apply_replay_request(&mut self, shard: Shard, term: i64) -> Option<ReplayState> {
        let row = self.in_term(shard, term)?;
        let (state, mut replay) = row.replay.take_if(|(state, _)| *state != ReplayState::Begun)?;
        let (gaps, pending) =
            (Vec::from_iter(row.cursor.gaps()), Vec::from_iter(row.cursor.pending()));
        let is_start = state == ReplayState::Asked;
        if is_start {
            let asked = Vec::from_iter(replay.span.ranges());
            replay.span =
                SeqSet::from_iter(combine(&asked, &pending, |asked, pending| asked && !pending));
            replay.remaining = replay.span.clone();
            row.replay = Some((ReplayState::Begun, replay.clone()));
        }
        let remaining = Vec::from_iter(replay.remaining.ranges());
        let gaps =
            combine(&gaps, &remaining, |gap, replayed| if replayed { is_start } else { gap });
        row.cursor = Cursor::new(row.cursor.highest(), row.cursor.highest_id(), gaps);
        row.term.number += 1;
        row.term.generation += 1;
        let generation = row.term.generation;
        if is_start {
            let selects = |row: &&Message| {
                replay.span.contains(row.seq)
                    && replay.since.is_none_or(|since| row.time >= since)
                    && replay.pattern.as_ref().is_none_or(|channel| *channel == row.channel)
            };
            let selected = self.rows(shard).filter(selects).map(|row| row.id).collect();
            self.replays.push(StartedReplay { shard, generation, selected, is_cancelled: false });
        } else {
            self.replays.iter_mut().rfind(|started| started.shard == shard).unwrap().is_cancelled =
                true;
        }
        Some(state)
    }
}

fn contains(ranges: &[(Seq, Seq)], seq: Seq) -> bool {
    ranges.iter().any(|(first, past)| (*first..*past).contains(&seq))
}

/// The values for which `keeps` is true, given whether they are in `a` and in `b`.
fn combine(
    a: &[(Seq, Seq)],
    b: &[(Seq, Seq)],
    keeps: impl Fn(bool, bool) -> bool,
) -> Vec<(Seq, Seq)> {
    let bounds = BTreeSet::from_iter(a.iter().chain(b).flat_map(|(first, past)| [*first, *past]));
    let pieces = bounds.iter().copied().zip(bounds.iter().copied().skip(1));
    pieces.filter(|(first, _)| keeps(contains(a, *first), contains(b, *first))).collect()
}
