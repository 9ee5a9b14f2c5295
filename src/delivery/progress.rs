//! The checkpoint stage: the one place where delivery advances its cursor.
//!
//! The other stages never touch the cursor. A stage that is done with a message, because it was
//! filtered out, parked or sent, just stops passing it on. The cursor then covers every row of the
//! batch except those that are still pending.

use std::collections::HashSet;

use uuid::Uuid;

use crate::cursor::{Cursor, FeedMode, Seq};
use crate::feed::Batch;

#[derive(Clone)]
pub(crate) struct Progress {
    cursor: Cursor,
    /// The rows of the current batch that the cursor does not cover yet.
    uncovered: Vec<(Seq, Uuid)>,
    /// The current batch's [`Batch::settled`].
    settled: Seq,
    mode: FeedMode,
}

impl Progress {
    pub(super) fn new(cursor: Cursor) -> Self {
        Self { cursor, uncovered: Vec::new(), settled: 0, mode: FeedMode::Polling }
    }

    pub(super) fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    pub(super) fn mode(&self) -> FeedMode {
        self.mode
    }

    pub(super) fn begin_batch(&mut self, batch: &Batch) {
        debug_assert!(self.uncovered.is_empty(), "the last batch was not finished");
        self.uncovered = batch.messages.iter().map(|message| (message.seq, message.id)).collect();
        (self.settled, self.mode) = (batch.settled, batch.mode);
    }

    /// Covers every row of the batch except the `pending` ones.
    pub(super) fn advance(&mut self, pending: impl IntoIterator<Item = Seq>) {
        let pending: HashSet<Seq> = pending.into_iter().collect();
        for (seq, id) in self.uncovered.extract_if(.., |(seq, _)| !pending.contains(seq)) {
            self.cursor.accept(seq, id);
        }
        // A pending row lies in a gap, so no gap is closed before the whole batch is done.
        if self.uncovered.is_empty() {
            self.cursor.close_gaps(self.settled);
        }
    }

    /// The cursor as it would be after [`advance`](Self::advance).
    pub(super) fn preview(&self, pending: &[Seq]) -> Cursor {
        let mut ahead = self.clone();
        ahead.advance(pending.iter().copied());
        ahead.cursor
    }
}
