//! The checkpoint stage: the one place where delivery advances its cursor.
//!
//! The other stages never touch the cursor. A stage that is done with a message, because it was
//! filtered out, parked or sent, just stops passing it on. The cursor then covers every row of the
//! batch except those that are still pending, and those that were [deferred](super::deferred).

use std::borrow::Cow;
use std::collections::HashSet;

use pgcourier_sinks::Message;
use uuid::Uuid;

use crate::cursor::{Cursor, FeedMode, Seq, SeqSet};
use crate::feed::Batch;

#[derive(Clone)]
pub(crate) struct Progress {
    /// Covers the rows that are done, and the deferred ones.
    passed: Cursor,
    /// These are kept apart from the gaps, so that closing a gap can never lose one.
    deferred: SeqSet,
    /// The rows of the current batch that are neither done nor deferred.
    uncovered: Vec<(Seq, Uuid)>,
    /// The current batch's [`Batch::settled`].
    settled: Seq,
    mode: FeedMode,
}

impl Progress {
    pub(super) fn new(cursor: Cursor) -> Self {
        let (deferred, uncovered) = Default::default();
        Self { passed: cursor, deferred, uncovered, settled: 0, mode: FeedMode::Polling }
    }

    /// The cursor to store. A deferred row is a gap in it, so the next leader will read that row.
    pub(super) fn cursor(&self) -> Cow<'_, Cursor> {
        match self.deferred.is_empty() {
            true => Cow::Borrowed(&self.passed),
            false => Cow::Owned(self.passed.reopened(&self.deferred)),
        }
    }

    /// Like [`cursor`](Self::cursor), but it covers the deferred rows too.
    pub(super) fn passed(&self) -> &Cursor {
        &self.passed
    }

    pub(super) fn deferred(&self) -> &SeqSet {
        &self.deferred
    }

    /// Whether the row at `seq` has been filtered out, parked or sent.
    pub(super) fn is_done(&self, seq: Seq) -> bool {
        self.passed.covers(seq) && !self.deferred.contains(seq)
    }

    pub(super) fn mode(&self) -> FeedMode {
        self.mode
    }

    pub(super) fn begin_batch(&mut self, batch: &Batch) {
        debug_assert!(self.uncovered.is_empty(), "the last batch was not finished");
        self.uncovered = batch.messages.iter().map(|message| (message.seq, message.id)).collect();
        (self.settled, self.mode) = (batch.settled, batch.mode);
    }

    /// Takes these messages out of the batch, and leaves them pending until they come in another.
    pub(super) fn defer(&mut self, messages: &[Message]) {
        let seqs: HashSet<Seq> = messages.iter().map(|message| message.seq).collect();
        for (seq, id) in self.uncovered.extract_if(.., |(seq, _)| seqs.contains(seq)) {
            self.passed.accept(seq, id);
            self.deferred.insert(seq);
        }
    }

    /// Covers every row of the batch except the `pending` ones.
    pub(super) fn advance(&mut self, pending: impl IntoIterator<Item = Seq>) {
        let pending: HashSet<Seq> = pending.into_iter().collect();
        for (seq, id) in self.uncovered.extract_if(.., |(seq, _)| !pending.contains(seq)) {
            if !self.passed.accept(seq, id) {
                self.deferred.remove(seq);
            }
        }
        // A pending row lies in a gap, so no gap is closed before the whole batch is done.
        if self.uncovered.is_empty() {
            self.passed.close_gaps(self.settled);
        }
    }

    /// The cursor as it would be after [`advance`](Self::advance).
    pub(super) fn preview(&self, pending: &[Seq]) -> Cursor {
        let mut ahead = self.clone();
        ahead.advance(pending.iter().copied());
        ahead.cursor().into_owned()
    }
}
