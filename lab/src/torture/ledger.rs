//! What the writers did, and what the brokers were found to have.
//!
//! A writer notes whether its transaction committed, rolled back or ended unknown. Each transaction
//! also writes a row to a table of the writers' own, the *witness*, which settles the unknown ones
//! and shows which commits a crash or a failover took back.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::consumers::SINKS;
use crate::postgres;
use crate::process::persist;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Unknown,
    Committed,
    RolledBack,
}

pub struct Transaction {
    pub round: u32,
    pub fate: Fate,
    /// With `synchronous_commit` off, a crash may take a commit back.
    pub durable: bool,
    pub witnessed: bool,
    publications: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expect {
    Delivery,
    /// Undone by a savepoint, or cancelled.
    Nothing,
    /// Too large for any broker, and discarded by the operator.
    Rejection,
    /// Unless a failover loses the slot first.
    DeliveryFromSlot,
}

/// Its number is its key, and its payload.
pub struct Publication {
    pub channel: Box<str>,
    pub transaction: usize,
    pub expect: Expect,
    /// A bit for each sink.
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
    pub publications: Vec<Publication>,
    /// For each sink, in the broker's order.
    pub deliveries: [Vec<Delivery>; SINKS.len()],
    /// Rounds with a failover, and with one to a standby that was behind.
    pub failovers: BTreeSet<u32>,
    pub setbacks: BTreeSet<u32>,
    /// Violations that were plain at once.
    pub complaints: Vec<String>,
    unwitnessed: BTreeSet<usize>,
    due: Vec<usize>,
}

#[derive(Default)]
pub struct Book(Mutex<Ledger>);

impl Book {
    pub fn open(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn next_round(&self) -> u32 {
        let mut ledger = self.open();
        ledger.round += 1;
        ledger.round
    }

    /// Makes the publications of the transactions that the database has due.
    pub async fn consult_witness(&self, port: u16) -> Result<()> {
        let asked: Vec<i64> = self.open().unwitnessed.iter().map(|number| *number as i64).collect();
        let ask = || async {
            Ok(postgres::connect(port)
                .await?
                .query("SELECT id FROM witness WHERE id = ANY ($1)", &[&asked])
                .await?)
        };
        let rows = persist("the witness", ask).await?;
        let ledger = &mut *self.open();
        for number in rows.iter().map(|row| row.get::<_, i64>(0) as usize) {
            ledger.unwitnessed.remove(&number);
            ledger.transactions[number].witnessed = true;
            ledger.due.extend(std::mem::take(&mut ledger.transactions[number].publications));
        }
        Ok(())
    }
}

impl Ledger {
    pub fn begin(&mut self, durable: bool) -> usize {
        self.unwitnessed.insert(self.transactions.len());
        self.transactions.push(Transaction {
            round: self.round,
            fate: Fate::Unknown,
            durable,
            witnessed: false,
            publications: Vec::new(),
        });
        self.transactions.len() - 1
    }

    pub fn end(&mut self, transaction: usize, fate: Fate) {
        self.transactions[transaction].fate = fate;
        if fate == Fate::RolledBack {
            self.unwitnessed.remove(&transaction);
        }
    }

    /// Returns the new publication's number. `channel` may use it.
    pub fn add(
        &mut self,
        transaction: usize,
        expect: Expect,
        channel: impl Fn(usize) -> String,
    ) -> usize {
        let number = self.publications.len();
        self.publications.push(Publication {
            channel: channel(number).into(),
            transaction,
            expect,
            arrived: 0,
        });
        self.transactions[transaction].publications.push(number);
        number
    }

    /// Whether a transaction began at most `rounds` before one of `events`.
    pub fn shortly_before(&self, transaction: usize, events: &BTreeSet<u32>, rounds: u32) -> bool {
        let round = self.transactions[transaction].round;
        events.range(round..=round + rounds).next().is_some()
    }

    pub fn must_arrive(&self, publication: &Publication) -> bool {
        self.transactions[publication.transaction].witnessed
            && match publication.expect {
                Expect::Delivery => true,
                Expect::DeliveryFromSlot => {
                    !self.shortly_before(publication.transaction, &self.failovers, 1)
                }
                Expect::Nothing | Expect::Rejection => false,
            }
    }

    /// The sink, channel and number of a due publication that has not arrived, and is not `spared`.
    pub fn first_overdue(
        &mut self,
        spared: impl Fn(usize, &str) -> bool,
    ) -> Option<(usize, Box<str>, usize)> {
        let mut due = std::mem::take(&mut self.due);
        due.retain(|number| {
            let publication = &self.publications[*number];
            self.must_arrive(publication) && publication.arrived.count_ones() < SINKS.len() as u32
        });
        self.due = due;
        self.due.iter().find_map(|number| {
            let Publication { channel, arrived, .. } = &self.publications[*number];
            let sink = (0..SINKS.len())
                .find(|sink| arrived >> sink & 1 == 0 && !spared(*sink, channel))?;
            Some((sink, channel.clone(), *number))
        })
    }

    pub fn summary(&self) -> String {
        let [committed, rolled_back, unknown] = [Fate::Committed, Fate::RolledBack, Fate::Unknown]
            .map(|fate| self.transactions.iter().filter(|found| found.fate == fate).count());
        let owed =
            self.publications.iter().filter(|publication| self.must_arrive(publication)).count();
        let deliveries: usize = self.deliveries.iter().map(Vec::len).sum();
        format!(
            "{owed} publications committed, {deliveries} deliveries to {} sinks; transactions: {committed} committed, \
             {rolled_back} rolled back, {unknown} unknown to their writer",
            SINKS.len()
        )
    }
}
