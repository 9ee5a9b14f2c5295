//! Decoding the slot's changes and appending them, side by side.
//!
//! The decoder fills one batch while the server appends the one before. So a lone change is appended at
//! once, and under load each batch is whatever has arrived during the last append.

use std::convert::Infallible;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::batch::Batch;
use super::table::Table;
use crate::postgres::Pool;
use crate::postgres::pgoutput::Frame;
use crate::postgres::replication::Consumer;
use crate::store::capture::slot::{self as store, Relation, Slot, Standbys};

pub(super) struct Appender<'a> {
    pool: &'a Pool,
    slot: &'a str,
    state: Mutex<State>,
    has_changes: Notify,
    /// Notified when a batch has been taken, and when it has been appended.
    has_progressed: Notify,
}

struct State {
    batch: Batch,
    is_appending: bool,
    /// Every transaction that committed before this is in the stream.
    appended: u64,
    standby_limit: StandbyLimit,
}

/// Keeps the slot from being confirmed further than its copies on standbys can safely follow.
///
/// Say a change commits at 100, we append it at 150, and confirm 100. A standby that has the WAL up to 120
/// may copy that position. If it is promoted then, its stream lacks the change and its slot is past it. So
/// we confirm 100 only once the standbys have 150.
#[derive(Default)]
struct StandbyLimit {
    /// The highest position that may be confirmed. `None` while no standby copies slots.
    limit: Option<u64>,
    /// The next limit, and how far the standbys must get for it.
    next: Option<(u64, u64)>,
}

impl StandbyLimit {
    /// Everything before `appended` was in the stream when `standbys` was read.
    fn update(&mut self, appended: u64, standbys: Option<Standbys>) {
        let Some(Standbys { received, primary_flushed }) = standbys else {
            return *self = Self::default();
        };
        if received >= primary_flushed {
            return *self = Self { limit: Some(appended), next: None };
        }
        let reached = self.next.take_if(|(_, needed)| *needed <= received);
        self.limit = reached.map(|(limit, _)| limit).or(self.limit).or(Some(0));
        self.next.get_or_insert((appended, primary_flushed));
    }
}

impl State {
    fn is_idle(&self) -> bool {
        self.batch.is_empty() && !self.is_appending
    }

    fn appended(&self) -> u64 {
        if self.is_idle() { self.batch.received() } else { self.appended }
    }
}

impl<'a> Appender<'a> {
    pub(super) fn new(pool: &'a Pool, slot: &'a Slot) -> Self {
        let mut standby_limit = StandbyLimit::default();
        standby_limit.update(0, slot.standbys);
        let batch = Batch::new(&slot.secret, slot.appended);
        Self {
            pool,
            slot: &slot.name,
            state: Mutex::new(State { batch, is_appending: false, appended: 0, standby_limit }),
            has_changes: Notify::new(),
            has_progressed: Notify::new(),
        }
    }

    /// Appends what the [`Decoder`] adds, until that fails.
    pub(super) async fn run(&self) -> Result<Infallible> {
        loop {
            let taken = {
                let mut state = self.state.lock();
                state.is_appending = !state.batch.is_empty();
                state.is_appending.then(|| (state.batch.received(), state.batch.take()))
            };
            self.has_progressed.notify_one();
            match taken {
                Some((received, (span, changes))) => {
                    store::append(self.pool, self.slot, span, changes).await?;
                    self.state.lock().appended = received;
                }
                None => self.has_changes.notified().await,
            }
        }
    }

    pub(super) fn decoder(&self) -> Decoder<'_> {
        Decoder { appender: self, undescribed: Vec::new() }
    }

    /// Every transaction that committed before this is in the stream.
    pub(super) fn appended(&self) -> u64 {
        self.state.lock().appended()
    }

    /// `appended` must have been read before `standbys`.
    pub(super) fn note_standbys(&self, appended: u64, standbys: Option<Standbys>) {
        self.state.lock().standby_limit.update(appended, standbys);
    }

    /// Waits until all that was received has been appended. Returns the commit position and the id of the
    /// transaction that was received only in part, if there is one.
    pub(super) async fn finish(&self) -> Option<(u64, u32)> {
        self.until(State::is_idle).await;
        self.state.lock().batch.open_transaction()
    }

    async fn until(&self, condition: impl Fn(&State) -> bool) {
        self.has_changes.notify_one();
        while !condition(&self.state.lock()) {
            self.has_progressed.notified().await;
        }
    }
}

pub(super) struct Decoder<'a> {
    appender: &'a Appender<'a>,
    /// The tables that the next frame needs.
    undescribed: Vec<Relation>,
}

impl Consumer for Decoder<'_> {
    fn take(&mut self, frame: Frame<'_>) -> Result<()> {
        self.appender.state.lock().batch.add(frame)
    }

    fn confirmed(&self) -> u64 {
        let state = self.appender.state.lock();
        state.appended().min(state.standby_limit.limit.unwrap_or(u64::MAX))
    }

    fn must_flush_before(&mut self, frame: &Frame<'_>) -> bool {
        let batch = &self.appender.state.lock().batch;
        self.undescribed = batch.undescribed(frame);
        batch.is_full() || !self.undescribed.is_empty()
    }

    async fn flush(&mut self) -> Result<()> {
        let Appender { pool, state, .. } = self.appender;
        for relation in std::mem::take(&mut self.undescribed) {
            let table = store::describe(pool, &relation).await?.map(Table::new).transpose()?;
            state.lock().batch.describe(relation, table);
        }
        self.appender.until(|state| !state.batch.is_full()).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_is_confirmed_only_once_the_standbys_have_its_append() {
        let mut limit = StandbyLimit::default();
        let mut step = |appended, received, primary_flushed| {
            limit.update(appended, Some(Standbys { received, primary_flushed }));
            limit.limit
        };
        let limits =
            [step(100, 120, 150), step(200, 140, 250), step(300, 160, 350), step(400, 450, 450)];
        assert_eq!(limits, [Some(0), Some(0), Some(100), Some(400)]);
    }
}
