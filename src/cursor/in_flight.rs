//! Deciding when a gap can no longer be filled.
//!
//! A transaction that takes a `seq` holds a lock on the shard's sequence until it ends. So only the
//! transactions that hold that lock just after a read can fill the gaps which that read left. When
//! all of them have ended, those gaps are *settled*: every row that they will ever have is visible.
//! No timeout is involved, so a transaction may stay open for days and still be delivered.

use std::collections::{BTreeSet, VecDeque};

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
    settled: i64,
    /// In rising order. Rows up to each `seq` can come only from the transactions beside it.
    open: VecDeque<(i64, BTreeSet<Transaction>)>,
}

impl InFlight {
    /// No `seq` up to this one belongs to an unfinished transaction.
    pub(crate) fn settled(&self) -> i64 {
        self.settled
    }

    /// Records which transactions were `running` at a moment when the shard's sequence was known to
    /// have reached `highest`.
    pub(crate) fn observe(&mut self, highest: i64, running: &BTreeSet<Transaction>) {
        for (_, waited_for) in &mut self.open {
            // PREPARE TRANSACTION can change a transaction's id. So one that has vanished from the
            // list may not have ended: it may now be any of the prepared ones.
            if waited_for.difference(running).any(|gone| !gone.prepared) {
                waited_for.extend(running.iter().filter(|other| other.prepared).cloned());
            }
            waited_for.retain(|transaction| running.contains(transaction));
        }
        self.open.push_back((highest, running.clone()));
        // Neighbours that wait for the same transactions are merged, so the list is never longer
        // than the number of transactions.
        let mut merged = VecDeque::<(i64, BTreeSet<Transaction>)>::new();
        for (bound, waited_for) in self.open.drain(..) {
            match merged.back_mut() {
                Some(last) if last.1 == waited_for => last.0 = last.0.max(bound),
                None if waited_for.is_empty() => self.settled = self.settled.max(bound),
                _ => merged.push_back((bound, waited_for)),
            }
        }
        self.open = merged;
    }
}
