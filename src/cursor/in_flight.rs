//! Deciding when a gap can no longer be filled.
//!
//! A transaction that takes a `seq` holds a lock on the shard's sequence until it ends. So only the
//! transactions that hold that lock just after a read can fill the gaps which that read left. When
//! all of them have ended, those gaps are *settled*: every row that they will ever have is visible.
//! No timeout is involved, so a transaction may stay open for days and still be delivered.
//!
//! The same reasoning keeps such a transaction cheap. Say that T takes 5 and stays open, and 20,000
//! other transactions roll back. Any of their gaps could be T's, so none can be closed. But once a
//! read has found them empty, they stay empty until T ends. So later reads *skip* them, and only
//! check that T is still running in their snapshot.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Cursor, Seq};

/// A 64-bit transaction id.
pub(crate) type Xid = i64;

/// The transactions that are running, with the id of each that has one.
pub(crate) type Running = BTreeMap<Transaction, Option<Xid>>;

/// Skipping costs a further read whenever a writer ends, so it is only done for more gaps than this,
const MANY_GAPS: usize = if cfg!(test) { 1 } else { 32 };
/// or for more values of `seq`, each of which may be an invisible row that a read has to step over.
const MANY_ROWS: Seq = if cfg!(test) { 2 } else { 1000 };

/// An unfinished transaction that may have added rows to a shard.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Transaction {
    /// Its virtual transaction id, from `pg_locks`.
    pub(crate) id: String,
    pub(crate) prepared: bool,
}

/// The transactions that may still fill a cursor's gaps. It is never stored: after a restart, the
/// first observation finds them again.
#[derive(Debug, Default)]
pub(crate) struct InFlight {
    settled: Seq,
    /// A read has found every row that there will ever be up to this `seq`.
    exhausted: Seq,
    /// In rising order.
    open: VecDeque<Span>,
    running: Running,
}

/// Rows up to `through` can come only from `writers`.
#[derive(Debug)]
struct Span {
    through: Seq,
    writers: BTreeSet<Transaction>,
    /// Whether a read has found the rows of all other transactions.
    is_read: bool,
}

/// No pending row up to `through` is visible in a snapshot in which all of `xids` are running.
#[derive(Debug, Default)]
pub(crate) struct Skip {
    pub(crate) through: Seq,
    pub(crate) xids: Vec<Xid>,
}

impl InFlight {
    /// No `seq` up to this one belongs to an unfinished transaction.
    pub(crate) fn settled(&self) -> Seq {
        self.settled
    }

    pub(crate) fn exhausted(&self) -> Seq {
        self.exhausted
    }

    /// The highest `seq` that any observation has covered.
    pub(crate) fn observed(&self) -> Seq {
        self.open.back().map_or(self.settled, |span| span.through)
    }

    /// Records which transactions were `running` at a moment when the shard's sequence was known to
    /// have reached `highest`.
    pub(crate) fn observe(&mut self, highest: Seq, running: Running) {
        for Span { writers, is_read, .. } in &mut self.open {
            let gone: BTreeSet<_>;
            (*writers, gone) =
                std::mem::take(writers).into_iter().partition(|it| running.contains_key(it));
            // PREPARE TRANSACTION can change a transaction's id. So one that has vanished from the
            // list may not have ended: it may now be any of the prepared ones.
            if gone.iter().any(|gone| !gone.prepared) {
                writers.extend(running.keys().filter(|other| other.prepared).cloned());
            }
            *is_read &= gone.is_empty();
        }
        let writers = running.keys().cloned().collect();
        self.open.push_back(Span { through: highest, writers, is_read: false });
        self.running = running;
        // Neighbours that are alike are merged, so the list is never much longer than the number of
        // transactions.
        let mut merged = VecDeque::<Span>::new();
        for span in self.open.drain(..) {
            match merged.back_mut() {
                Some(last) if (&last.writers, last.is_read) == (&span.writers, span.is_read) => {
                    last.through = last.through.max(span.through)
                }
                None if span.writers.is_empty() => self.settled = self.settled.max(span.through),
                _ => merged.push_back(span),
            }
        }
        self.open = merged;
    }

    /// Records that a read, which began after the last observation, found every row up to `reached`.
    pub(crate) fn read_through(&mut self, reached: Seq) {
        self.exhausted = self.exhausted.max(self.settled.min(reached));
        for span in self.open.iter_mut().take_while(|span| span.through <= reached) {
            span.is_read = true;
        }
    }

    /// What the next read of `cursor` can skip, if that is worth it.
    pub(crate) fn skip(&self, cursor: &Cursor) -> Option<Skip> {
        let (mut skip, mut xids) = (Skip::default(), BTreeSet::new());
        let mut extend = |through: Seq, xids: &BTreeSet<Xid>| {
            let ranges = cursor.pending_above(skip.through).take_while(|it| it.0 <= through);
            let sizes = ranges.map(|(first, past)| past.min(through + 1) - first);
            let sizes = Vec::from_iter(sizes.take(MANY_GAPS + 1));
            if sizes.len() > MANY_GAPS || sizes.iter().sum::<Seq>() > MANY_ROWS {
                skip = Skip { through, xids: xids.iter().copied().collect() };
            }
        };
        extend(self.exhausted, &xids);
        for span in self.open.iter().take_while(|it| it.is_read && self.exhausted == self.settled) {
            let known = span.writers.iter().map(|writer| self.running[writer]);
            let Some(known) = known.collect::<Option<Vec<_>>>() else { break };
            xids.extend(known);
            extend(span.through, &xids);
        }
        (skip.through > 0).then_some(skip)
    }
}
