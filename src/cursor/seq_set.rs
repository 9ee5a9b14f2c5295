//! A set of `seq` values that is cheap for long runs of them.

use std::collections::BTreeMap;

use super::Seq;

/// Half-open ranges that do not overlap, keyed by their start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SeqSet(BTreeMap<Seq, Seq>);

impl SeqSet {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn first(&self) -> Option<Seq> {
        self.0.keys().next().copied()
    }

    pub(crate) fn ranges(&self) -> impl ExactSizeIterator<Item = (Seq, Seq)> {
        self.0.iter().map(|(first, past)| (*first, *past))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Seq> {
        self.ranges().flat_map(|(first, past)| first..past)
    }

    pub(crate) fn contains(&self, seq: Seq) -> bool {
        self.range_around(seq).is_some()
    }

    fn range_around(&self, seq: Seq) -> Option<(Seq, Seq)> {
        let (first, past) = self.0.range(..=seq).next_back()?;
        (seq < *past).then_some((*first, *past))
    }

    pub(crate) fn insert(&mut self, seq: Seq) {
        if !self.contains(seq) {
            let first = self.range_around(seq - 1).map_or(seq, |(first, _)| first);
            let past = self.0.remove(&(seq + 1)).unwrap_or(seq + 1);
            self.0.insert(first, past);
        }
    }

    /// Returns whether `seq` was in the set.
    pub(crate) fn remove(&mut self, seq: Seq) -> bool {
        let Some((first, past)) = self.range_around(seq) else { return false };
        self.0.remove(&first);
        self.0.extend([(first, seq), (seq + 1, past)].into_iter().filter(|(a, b)| a < b));
        true
    }

    /// The values of this set that are also in `ranges`, which must be in order.
    pub(crate) fn within(&self, ranges: impl IntoIterator<Item = (Seq, Seq)>) -> Self {
        let overlaps = |(first, past): (Seq, Seq)| {
            let start = self.range_around(first).map_or(first, |(start, _)| start);
            let overlapping = self.0.range(start..).take_while(move |(start, _)| **start < past);
            overlapping.map(move |(start, end)| (first.max(*start), past.min(*end)))
        };
        ranges.into_iter().flat_map(overlaps).collect()
    }
}

impl FromIterator<(Seq, Seq)> for SeqSet {
    /// The ranges must not overlap. Empty ones are left out.
    fn from_iter<I: IntoIterator<Item = (Seq, Seq)>>(ranges: I) -> Self {
        Self(ranges.into_iter().filter(|(first, past)| first < past).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_plain_set(
            steps in prop::collection::vec((any::<bool>(), 0..24i64), 0..80),
            bounds in prop::collection::btree_set(0..25i64, 0..8),
        ) {
            let (mut set, mut plain) = (SeqSet::default(), BTreeSet::new());
            for (inserts, seq) in steps {
                if inserts {
                    set.insert(seq);
                    plain.insert(seq);
                } else {
                    assert_eq!(set.remove(seq), plain.remove(&seq));
                }
            }
            assert!(set.iter().eq(plain.iter().copied()));
            let runs = plain.iter().filter(|seq| !plain.contains(&(*seq - 1))).count();
            assert_eq!(set.ranges().len(), runs);
            let bounds = Vec::from_iter(bounds);
            let ranges = Vec::from_iter(bounds.chunks_exact(2).map(|pair| (pair[0], pair[1])));
            plain.retain(|seq| ranges.iter().any(|(first, past)| (first..past).contains(&seq)));
            assert!(set.within(ranges).iter().eq(plain));
        }
    }
}
