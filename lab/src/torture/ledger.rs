//! The record of what the writers did, and of what the brokers turned out to have.
//!
//! A writer records whether its transaction committed, rolled back, or ended with no answer. Each
//! transaction also inserts its number into the table `commit_markers`. A transaction is
//! *confirmed* once its marker has been found there. That decides the ones with no answer, and
//! shows which commits were lost in a crash or a failover.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::sinks::SINKS;
use crate::postgres;
use crate::process::retry;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Unknown,
    Committed,
    RolledBack,
}

pub struct Transaction {
    pub round: u32,
    pub outcome: Outcome,
    /// False if `synchronous_commit` was off, in which case a crash may lose the commit.
    pub durable: bool,
    pub confirmed: bool,
    messages: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expect {
    Delivery,
    /// Undone by a savepoint, or cancelled.
    Nothing,
    /// Too large for any broker, or without a topic in some. The operator discards it.
    Rejection,
    /// Captured through a replication slot. It must arrive, unless the slot is lost first.
    DeliveryFromSlot,
}

/// A message that a writer published. Its index in the ledger is its *number*, which is also its
/// key and its payload.
pub struct Message {
    pub channel: Box<str>,
    pub transaction: usize,
    pub expect: Expect,
    /// One bit for each sink, set once the message has arrived there.
    pub arrived: u8,
}

pub struct Delivery {
    pub number: usize,
    pub id: u128,
    pub offset: Option<i64>,
}

#[derive(Default)]
pub struct Ledger {
    pub round: u32,
    pub transactions: Vec<Transaction>,
    pub messages: Vec<Message>,
    /// For each sink, in the broker's order.
    pub deliveries: [Vec<Delivery>; SINKS.len()],
    /// The rounds in which the replication slot was lost.
    pub slot_losses: BTreeSet<u32>,
    /// The rounds that promoted a standby that was behind.
    pub lossy_failovers: BTreeSet<u32>,
    /// The rounds that restored a dump.
    pub restores: BTreeSet<u32>,
    /// Violations that were found during the run, before the final check.
    pub violations: Vec<String>,
    unconfirmed: BTreeSet<usize>,
    pending: Vec<usize>,
}

#[derive(Default)]
pub struct SharedLedger(Mutex<Ledger>);

impl SharedLedger {
    pub fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn next_round(&self) -> u32 {
        let mut ledger = self.lock();
        ledger.round += 1;
        ledger.round
    }

    /// Looks for the markers of unconfirmed transactions. The messages of those that are found
    /// become pending: they must now arrive.
    pub async fn confirm_commits(&self, url: &str) -> Result<()> {
        let numbers: Vec<i64> =
            self.lock().unconfirmed.iter().map(|number| *number as i64).collect();
        let ask = || async {
            Ok(postgres::connect_to(url)
                .await?
                .query("SELECT id FROM commit_markers WHERE id = ANY ($1)", &[&numbers])
                .await?)
        };
        let rows = retry("reading the commit markers", ask).await?;
        let ledger = &mut *self.lock();
        for number in rows.iter().map(|row| row.get::<_, i64>(0) as usize) {
            ledger.unconfirmed.remove(&number);
            ledger.transactions[number].confirmed = true;
            ledger.pending.extend(std::mem::take(&mut ledger.transactions[number].messages));
        }
        Ok(())
    }
}

impl Ledger {
    pub fn begin(&mut self, durable: bool) -> usize {
        self.unconfirmed.insert(self.transactions.len());
        self.transactions.push(Transaction {
            round: self.round,
            outcome: Outcome::Unknown,
            durable,
            confirmed: false,
            messages: Vec::new(),
        });
        self.transactions.len() - 1
    }

    pub fn end(&mut self, transaction: usize, outcome: Outcome) {
        self.transactions[transaction].outcome = outcome;
        if outcome == Outcome::RolledBack {
            self.unconfirmed.remove(&transaction);
        }
    }

    /// Records a message and returns its number. `channel` is given that number and returns the
    /// channel.
    pub fn add(
        &mut self,
        transaction: usize,
        expect: Expect,
        channel: impl Fn(usize) -> String,
    ) -> usize {
        let number = self.messages.len();
        self.messages.push(Message {
            channel: channel(number).into(),
            transaction,
            expect,
            arrived: 0,
        });
        self.transactions[transaction].messages.push(number);
        number
    }

    /// Whether a transaction began at most `rounds` before one of `events`.
    fn shortly_before(&self, transaction: usize, events: &BTreeSet<u32>, rounds: u32) -> bool {
        let round = self.transactions[transaction].round;
        events.range(round..=round + rounds).next().is_some()
    }

    /// Whether the database may have gone back to before a transaction, or to before its delivery.
    /// A failover reaches back by `rounds`. A restore stays within its round, since its dump is
    /// taken when everything earlier has been delivered.
    pub fn may_be_undone(&self, transaction: usize, rounds: u32) -> bool {
        self.shortly_before(transaction, &self.lossy_failovers, rounds)
            || self.shortly_before(transaction, &self.restores, 0)
    }

    pub fn must_arrive(&self, message: &Message) -> bool {
        self.transactions[message.transaction].confirmed
            && match message.expect {
                Expect::Delivery => true,
                Expect::DeliveryFromSlot => {
                    !self.shortly_before(message.transaction, &self.slot_losses, 1)
                }
                Expect::Nothing | Expect::Rejection => false,
            }
    }

    /// The sink, channel and number of the first pending message that has not arrived and is not
    /// `exempt`.
    pub fn first_overdue(
        &mut self,
        exempt: impl Fn(usize, &str) -> bool,
    ) -> Option<(usize, Box<str>, usize)> {
        let mut pending = std::mem::take(&mut self.pending);
        pending.retain(|number| {
            let message = &self.messages[*number];
            self.must_arrive(message) && message.arrived.count_ones() < SINKS.len() as u32
        });
        self.pending = pending;
        self.pending.iter().find_map(|number| {
            let Message { channel, arrived, .. } = &self.messages[*number];
            let sink = (0..SINKS.len())
                .find(|sink| arrived >> sink & 1 == 0 && !exempt(*sink, channel))?;
            Some((sink, channel.clone(), *number))
        })
    }

    pub fn summary(&self) -> String {
        let [committed, rolled_back, unknown] =
            [Outcome::Committed, Outcome::RolledBack, Outcome::Unknown].map(|outcome| {
                self.transactions.iter().filter(|found| found.outcome == outcome).count()
            });
        let expected = self.messages.iter().filter(|message| self.must_arrive(message)).count();
        let deliveries: usize = self.deliveries.iter().map(Vec::len).sum();
        format!(
            "{expected} messages committed, {deliveries} deliveries to {} sinks; transactions: {committed} committed, \
             {rolled_back} rolled back, {unknown} unknown to their writer",
            SINKS.len()
        )
    }
}
