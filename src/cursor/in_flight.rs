//! Which holes can still be filled.
//!
//! A transaction that drew a value holds a lock on the sequence until it ends. So the holders seen
//! after a read are the only suspects for that read's holes, and when they are gone the holes are
//! settled: whatever will ever be in them is visible. No timeout is involved.

use std::collections::{BTreeSet, VecDeque};

use super::Seq;

/// A transaction that holds a shard's sequence.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Transaction {
    pub(crate) transaction: String,
    pub(crate) prepared: bool,
}

/// Never stored: after a restart the first observation finds them afresh.
#[derive(Debug, Default)]
pub(crate) struct InFlight {
    settled: Seq,
    /// In rising order: values up to the `Seq` can come only from these holders.
    open: VecDeque<(Seq, BTreeSet<Transaction>)>,
}

impl InFlight {
    /// No value up to this is in an unfinished transaction.
    pub(crate) fn settled(&self) -> Seq {
        self.settled
    }

    /// Takes in the `holders` seen after `drawn` was known to have been drawn.
    pub(crate) fn observe(&mut self, drawn: Seq, holders: &BTreeSet<Transaction>) {
        for (_, in_flight) in &mut self.open {
            // PREPARE can rename a transaction, so a running one that vanished may be any of the
            // prepared ones.
            if in_flight.difference(holders).any(|gone| !gone.prepared) {
                in_flight.extend(holders.iter().filter(|holder| holder.prepared).cloned());
            }
            in_flight.retain(|suspect| holders.contains(suspect));
        }
        self.open.push_back((drawn, holders.clone()));
        // Merging neighbours with the same suspects bounds the list by the number of transactions.
        let mut merged = VecDeque::<(Seq, BTreeSet<Transaction>)>::new();
        for (bound, in_flight) in self.open.drain(..) {
            match merged.back_mut() {
                Some(last) if last.1 == in_flight => last.0 = last.0.max(bound),
                None if in_flight.is_empty() => self.settled = self.settled.max(bound),
                _ => merged.push_back((bound, in_flight)),
            }
        }
        self.open = merged;
    }
}
