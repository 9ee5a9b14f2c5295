//! How far a shard has been read: the highest `seq` seen, and the gaps below it.
//!
//! A message gets its `seq` before its transaction commits, so rows become visible out of order,
//! and a rollback leaves a number unused. For example, A takes 7 and B takes 8, and B commits
//! first. A read then sees 6 and 8. Asking only for "everything above 8" would lose 7 when A
//! commits. So the cursor records 7 as a gap, and every later read asks for it too, until its row
//! arrives or [`InFlight`] proves that it never will.

mod in_flight;
mod seq_set;

use std::collections::BTreeMap;

pub(crate) use in_flight::{InFlight, Running, Skip, Transaction, Xid};
pub(crate) use seq_set::SeqSet;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A shard's number, as the database has it.
pub(crate) type Shard = i16;

/// A row's place in its shard.
pub(crate) type Seq = i64;

/// The bits of a `seq` above this many are its shard-map version, which each reshard raises. SQL
/// calls that version the era, and has this shift in `era_start`.
pub(crate) const SHARD_MAP_SHIFT: u32 = 48;

/// Where a shard's rows are coming from at present: the table or the WAL.
#[derive(Clone, Copy, Default)]
pub(crate) enum FeedMode {
    #[default]
    Polling,
    Logical,
}

impl FeedMode {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Polling => "polling",
            Self::Logical => "logical",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub(crate) struct Cursor {
    highest: Seq,
    /// The `id` of the row at `highest`. If a database has another `id` there, it is not the one
    /// that this cursor was read from.
    highest_id: Option<Uuid>,
    /// Disjoint half-open ranges, keyed by their start. Brokers store them under the name `holes`.
    #[serde(rename = "holes")]
    gaps: BTreeMap<Seq, Seq>,
}

impl Serialize for Cursor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

/// Checks the ranges, because the text comes from a broker, where anyone may have written it.
impl<'de> Deserialize<'de> for Cursor {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let cursor = Self::deserialize(deserializer)?;
        let is_sound = (0..Seq::MAX - 1).contains(&cursor.highest)
            && cursor
                .pending()
                .try_fold(0, |end, (first, past)| (end <= first && first < past).then_some(past))
                .is_some();
        is_sound
            .then_some(cursor)
            .ok_or_else(|| serde::de::Error::custom("the cursor's ranges are out of order"))
    }
}

impl Cursor {
    pub(crate) fn new(
        highest: Seq,
        highest_id: Option<Uuid>,
        gaps: impl IntoIterator<Item = (Seq, Seq)>,
    ) -> Self {
        Self { highest, highest_id, gaps: gaps.into_iter().collect() }
    }

    pub(crate) fn highest(&self) -> Seq {
        self.highest
    }

    pub(crate) fn highest_id(&self) -> Option<Uuid> {
        self.highest_id
    }

    pub(crate) fn gaps(&self) -> impl Iterator<Item = (Seq, Seq)> {
        self.gaps.iter().map(|(start, end)| (*start, *end))
    }

    pub(crate) fn has_gaps(&self) -> bool {
        !self.gaps.is_empty()
    }

    /// The half-open ranges still to be read, in order: the gaps, then everything above `highest`.
    pub(crate) fn pending(&self) -> impl Iterator<Item = (Seq, Seq)> {
        self.gaps().chain([(self.highest + 1, Seq::MAX)])
    }

    /// The parts of [`pending`](Self::pending) that are above `seq`.
    fn pending_above(&self, seq: Seq) -> impl Iterator<Item = (Seq, Seq)> {
        let around = self.gap_around(seq).map(|(_, past)| (seq + 1, past));
        let later = self.gaps.range(seq + 1..).map(|(first, past)| (*first, *past));
        let rest = (self.highest.max(seq) + 1, Seq::MAX);
        around.into_iter().filter(|(first, past)| first < past).chain(later).chain([rest])
    }

    /// This cursor, with nothing pending up to `seq`. Use it only for a read: storing it would lose its gaps.
    pub(crate) fn above(&self, seq: Seq) -> Self {
        let gaps = self.pending_above(seq).filter(|(_, past)| *past < Seq::MAX);
        Self::new(self.highest.max(seq), None, gaps)
    }

    pub(crate) fn gap_count(&self) -> usize {
        self.gaps.len()
    }

    /// Whether the row at `seq` has been read.
    pub(crate) fn covers(&self, seq: Seq) -> bool {
        seq <= self.highest && self.gap_around(seq).is_none()
    }

    /// Whether every row that is pending for this cursor is pending for `other` too.
    pub(crate) fn is_pending_within(&self, other: &Self) -> bool {
        self.pending().all(|(first, past)| {
            first > other.highest || other.gap_around(first).is_some_and(|(_, end)| past <= end)
        })
    }

    fn gap_around(&self, seq: Seq) -> Option<(Seq, Seq)> {
        let (start, end) = self.gaps.range(..=seq).next_back()?;
        (seq < *end).then_some((*start, *end))
    }

    /// Marks a row as read. Returns false if it had been read before.
    pub(crate) fn accept(&mut self, seq: Seq, id: Uuid) -> bool {
        if seq > self.highest {
            if seq > self.highest + 1 {
                self.gaps.insert(self.highest + 1, seq);
            }
            (self.highest, self.highest_id) = (seq, Some(id));
            return true;
        }
        let Some((start, end)) = self.gap_around(seq) else { return false };
        self.gaps.remove(&start);
        self.gaps
            .extend([(start, seq), (seq + 1, end)].into_iter().filter(|(start, end)| start < end));
        true
    }

    /// Makes a row that was read before pending again.
    pub(crate) fn reopen(&mut self, seq: Seq) {
        if self.covers(seq) {
            self.gaps.insert(seq, seq + 1);
        }
    }

    /// This cursor, with `rows` pending again. It must cover all of them.
    pub(crate) fn reopened(&self, rows: &SeqSet) -> Self {
        Self::new(self.highest, self.highest_id, self.gaps().chain(rows.ranges()))
    }

    /// A cursor for which only `rows` are pending.
    pub(crate) fn only(rows: &SeqSet) -> Self {
        Self::new(Seq::MAX - 1, None, rows.ranges())
    }

    /// Forgets the gaps up to `through`, and returns whether there were any. This is safe only if
    /// [`InFlight`] had settled them before a read that got past them and found nothing.
    pub(crate) fn close_gaps(&mut self, through: Seq) -> bool {
        let kept = self.gaps.split_off(&through.saturating_add(1));
        let dropped = std::mem::replace(&mut self.gaps, kept);
        if let Some((_, end)) = dropped.last_key_value().filter(|(_, end)| **end - 1 > through) {
            self.gaps.insert(through + 1, *end);
        }
        !dropped.is_empty()
    }

    /// The gaps as an `int8multirange`.
    pub(crate) fn gaps_text(&self) -> String {
        let ranges: Vec<_> = self.gaps().map(|(start, end)| format!("[{start},{end})")).collect();
        format!("{{{}}}", ranges.join(","))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Draw(usize),
        Prepare(usize),
        End(usize, bool),
        Read(usize),
        Observe,
        Restart,
    }

    /// Four writers, a table, and a reader that works as the feed does.
    #[derive(Default)]
    struct Model {
        drawn: Seq,
        open: [Option<(Transaction, Vec<Seq>)>; 4],
        table: BTreeSet<Seq>,
        delivered: Vec<Seq>,
        cursor: Cursor,
        in_flight: InFlight,
    }

    impl Model {
        fn take(&mut self, step: &Step) {
            let running = |prepared| Transaction { id: format!("{}", self.drawn), prepared };
            match *step {
                Step::Draw(writer) => {
                    let (transaction, seqs) =
                        self.open[writer].get_or_insert((running(false), Vec::new()));
                    if !transaction.prepared {
                        self.drawn += 1;
                        seqs.push(self.drawn);
                    }
                }
                Step::Prepare(writer) => {
                    if let Some((transaction, seqs)) = &mut self.open[writer] {
                        *transaction =
                            Transaction { id: format!("-1/{}", seqs[0]), prepared: true };
                    }
                }
                Step::End(writer, commit) => {
                    let ended = self.open[writer].take().filter(|_| commit);
                    self.table.extend(ended.into_iter().flat_map(|(_, seqs)| seqs));
                }
                Step::Read(limit) => {
                    let read = |cursor: &Cursor| {
                        let rows = cursor.pending().flat_map(|(a, b)| self.table.range(a..b));
                        Vec::from_iter(rows.take(limit).copied())
                    };
                    let rows = read(&self.cursor);
                    let is_running =
                        |xid: &Xid| self.open.iter().flatten().any(|(_, seqs)| seqs[0] == *xid);
                    if let Some(Skip { through, xids }) = self.in_flight.skip(&self.cursor)
                        && xids.iter().all(is_running)
                    {
                        assert_eq!(read(&self.cursor.above(through)), rows);
                    }
                    assert!(rows.iter().all(|seq| self.cursor.accept(*seq, Uuid::nil())));
                    let reached = if rows.len() < limit { Seq::MAX } else { rows[limit - 1] };
                    self.cursor.close_gaps(reached.min(self.in_flight.settled()));
                    self.in_flight.read_through(reached);
                    self.delivered.extend(rows);
                }
                Step::Observe => {
                    let open = self.open.iter().flatten();
                    let open = open.map(|(transaction, seqs)| (transaction.clone(), Some(seqs[0])));
                    let highest =
                        if self.drawn % 2 == 0 { self.drawn } else { self.cursor.highest() };
                    self.in_flight.observe(highest.max(self.in_flight.observed()), open.collect());
                }
                Step::Restart => {
                    self.cursor =
                        serde_json::from_str(&serde_json::to_string(&self.cursor).unwrap())
                            .unwrap();
                    self.in_flight = InFlight::default();
                }
            }
        }
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            6 => (0..4usize).prop_map(Step::Draw),
            1 => (0..4usize).prop_map(Step::Prepare),
            4 => (0..4usize, any::<bool>()).prop_map(|(writer, commit)| Step::End(writer, commit)),
            4 => (1..5usize).prop_map(Step::Read),
            3 => Just(Step::Observe),
            1 => Just(Step::Restart),
        ]
    }

    #[test]
    fn a_stored_cursor_with_impossible_ranges_is_refused() {
        for (highest, holes) in
            [(9, r#"{"5":5}"#), (9, r#"{"5":12}"#), (9, r#"{"1":4,"3":6}"#), (Seq::MAX, "{}")]
        {
            assert!(
                serde_json::from_str::<Cursor>(&format!(
                    r#"{{"highest":{highest},"holes":{holes}}}"#
                ))
                .is_err()
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn every_committed_row_is_read_once_and_no_gap_stays(steps in proptest::collection::vec(step(), 0..150)) {
            let mut model = Model::default();
            let finish = (0..4).map(|writer| Step::End(writer, true));
            let drain = [Step::Read(999), Step::Observe, Step::Read(999)];
            steps.into_iter().chain(finish).chain(drain).for_each(|step| model.take(&step));
            model.delivered.sort();
            prop_assert_eq!(&model.delivered, &Vec::from_iter(model.table.clone()));
            prop_assert!(!model.cursor.has_gaps());
            prop_assert!(model.table.iter().all(|seq| !model.cursor.accept(*seq, Uuid::nil())));
        }
    }
}
