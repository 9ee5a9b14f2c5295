//! A position in one shard: the highest `seq` read, and the holes below it.
//!
//! `seq` is drawn before commit, so values appear out of order and some never appear. "Everything
//! above the highest" would lose the late ones. A value that a read jumped over is a hole, and is
//! asked for again until its row comes or [`Suspects`] proves that it never will.

mod in_flight;

use std::collections::BTreeMap;

pub(crate) use in_flight::{InFlight, Transaction};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(crate) type Seq = i64;

/// A `seq`'s higher bits are its era, which each reshard raises. SQL has this as `era_start`.
pub(crate) const SHARD_MAP_SHIFT: u32 = 48;

/// How a cursor's rows are read at present.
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
    /// The `id` of the row at `highest`, which tells whether a database is the one it was read from.
    highest_id: Option<Uuid>,
    /// Disjoint ranges, from their start to just past their end.
    holes: BTreeMap<Seq, Seq>,
}

impl Serialize for Cursor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

/// A copy comes from a broker, where anyone may have written it.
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
        holes: impl IntoIterator<Item = (Seq, Seq)>,
    ) -> Self {
        Self { highest, highest_id, holes: holes.into_iter().collect() }
    }

    pub(crate) fn highest(&self) -> Seq {
        self.highest
    }

    pub(crate) fn highest_id(&self) -> Option<Uuid> {
        self.highest_id
    }

    pub(crate) fn gaps(&self) -> impl Iterator<Item = (Seq, Seq)> {
        self.holes.iter().map(|(start, end)| (*start, *end))
    }

    pub(crate) fn has_gaps(&self) -> bool {
        !self.holes.is_empty()
    }

    /// The ranges still to read, in order: the holes, then all above the highest.
    pub(crate) fn pending(&self) -> impl Iterator<Item = (Seq, Seq)> {
        self.gaps().chain([(self.highest + 1, Seq::MAX)])
    }

    /// Whether the row at `seq` has been read.
    pub(crate) fn covers(&self, seq: Seq) -> bool {
        seq <= self.highest && self.gap_around(seq).is_none()
    }

    /// Whether `other` owes everything that this cursor does.
    pub(crate) fn is_pending_within(&self, other: &Self) -> bool {
        self.pending().all(|(first, past)| {
            first > other.highest || other.gap_around(first).is_some_and(|(_, end)| past <= end)
        })
    }

    fn gap_around(&self, seq: Seq) -> Option<(Seq, Seq)> {
        let (start, end) = self.holes.range(..=seq).next_back()?;
        (seq < *end).then_some((*start, *end))
    }

    /// Takes in a row. Returns false if it was read before.
    pub(crate) fn accept(&mut self, seq: Seq, id: Uuid) -> bool {
        if seq > self.highest {
            if seq > self.highest + 1 {
                self.holes.insert(self.highest + 1, seq);
            }
            (self.highest, self.highest_id) = (seq, Some(id));
            return true;
        }
        let Some((start, end)) = self.gap_around(seq) else { return false };
        self.holes.remove(&start);
        self.holes
            .extend([(start, seq), (seq + 1, end)].into_iter().filter(|(start, end)| start < end));
        true
    }

    /// Makes a row that was read before owed again.
    pub(crate) fn reopen(&mut self, seq: Seq) {
        if self.covers(seq) {
            self.holes.insert(seq, seq + 1);
        }
    }

    /// Forgets the holes up to `through`. Only for those that [`Suspects`] had settled before a
    /// read which reached them. Returns whether there were any.
    pub(crate) fn close_gaps(&mut self, through: Seq) -> bool {
        let kept = self.holes.split_off(&through.saturating_add(1));
        let dropped = std::mem::replace(&mut self.holes, kept);
        if let Some((_, end)) = dropped.last_key_value().filter(|(_, end)| **end - 1 > through) {
            self.holes.insert(through + 1, *end);
        }
        !dropped.is_empty()
    }

    /// The holes as an `int8multirange`.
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
            let holder =
                |prepared| Transaction { transaction: format!("{}", self.drawn), prepared };
            match *step {
                Step::Draw(writer) => {
                    let (holder, seqs) =
                        self.open[writer].get_or_insert((holder(false), Vec::new()));
                    if !holder.prepared {
                        self.drawn += 1;
                        seqs.push(self.drawn);
                    }
                }
                Step::Prepare(writer) => {
                    if let Some((holder, seqs)) = &mut self.open[writer] {
                        *holder =
                            Transaction { transaction: format!("-1/{}", seqs[0]), prepared: true };
                    }
                }
                Step::End(writer, commit) => {
                    let ended = self.open[writer].take().filter(|_| commit);
                    self.table.extend(ended.into_iter().flat_map(|(_, seqs)| seqs));
                }
                Step::Read(limit) => {
                    let owed =
                        self.cursor.pending().flat_map(|(start, end)| self.table.range(start..end));
                    let rows: Vec<_> = owed.take(limit).copied().collect();
                    assert!(rows.iter().all(|seq| self.cursor.accept(*seq, Uuid::nil())));
                    let reached = if rows.len() < limit { Seq::MAX } else { rows[limit - 1] };
                    self.cursor.close_gaps(reached.min(self.in_flight.settled()));
                    self.delivered.extend(rows);
                }
                Step::Observe => {
                    let holders = self.open.iter().flatten().map(|(holder, _)| holder.clone());
                    self.in_flight.observe(self.cursor.highest(), &holders.collect());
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
        fn every_committed_row_is_read_once_and_no_hole_stays(steps in proptest::collection::vec(step(), 0..150)) {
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
