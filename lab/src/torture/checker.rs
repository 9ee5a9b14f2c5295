//! The promises, held against the ledger. That delivery resumes, and that a fault delays only what it
//! concerns, is checked in every round; that publishing never waits, by the writers.
//!
//! A failover to a standby that was behind excuses two things, for transactions shortly before it:
//! what only the old primary had may have been delivered, and a once-only sink may repeat.

use std::collections::HashMap;

use super::consumers::SINKS;
use super::ledger::{Delivery, Expect, Fate, Ledger};

/// Each violation names its sink and channel. Unless the run is `complete`, absences prove nothing.
pub fn check(ledger: &Ledger, complete: bool) -> Vec<String> {
    let mut violations = ledger.complaints.clone();
    for (number, transaction) in ledger.transactions.iter().enumerate() {
        let vanished =
            transaction.fate == Fate::Committed && transaction.durable && !transaction.witnessed;
        if complete && vanished && !ledger.shortly_before(number, &ledger.setbacks, 1) {
            violations.push(format!("the database itself lost transaction {number}"));
        }
    }
    for (index, sink) in SINKS.iter().enumerate() {
        let mut reading = Reading {
            ledger,
            once: sink.once,
            ids: vec![None; ledger.publications.len()],
            last: HashMap::new(),
        };
        let mut blame = |number: usize, problem: String| {
            violations.push(format!(
                "{}, channel {}: publication {number} {problem}",
                sink.name, ledger.publications[number].channel
            ));
        };
        for delivery in &ledger.deliveries[index] {
            reading
                .take(delivery, complete)
                .unwrap_or_else(|problem| blame(delivery.number, problem));
        }
        for (number, publication) in ledger.publications.iter().enumerate() {
            if complete && reading.ids[number].is_none() && ledger.must_arrive(publication) {
                blame(number, "is lost".into());
            }
        }
    }
    violations
}

/// One sink's deliveries so far.
struct Reading<'a> {
    ledger: &'a Ledger,
    once: bool,
    ids: Vec<Option<u128>>,
    /// Each channel's latest offset, or its latest number if it is unsequenced.
    last: HashMap<&'a str, i64>,
}

impl Reading<'_> {
    fn take(&mut self, delivery: &Delivery, complete: bool) -> Result<(), String> {
        let (ledger, publication) = (self.ledger, &self.ledger.publications[delivery.number]);
        let (transaction, channel) =
            (&ledger.transactions[publication.transaction], &*publication.channel);
        let excused =
            |rounds| ledger.shortly_before(publication.transaction, &ledger.setbacks, rounds);
        // A timer that fired only on the old primary fires again, with another offset.
        let refired = channel.starts_with("timer:") && excused(2);
        if publication.expect == Expect::Nothing || transaction.fate == Fate::RolledBack {
            return Err("was rolled back or cancelled, but arrived".into());
        } else if !transaction.witnessed {
            return if excused(1) || !complete {
                Ok(())
            } else {
                Err("never committed, but arrived".into())
            };
        }
        if let Some(first) = self.ids[delivery.number].replace(delivery.id) {
            return match () {
                () if first != delivery.id && !refired => Err("arrived under two ids".into()),
                () if self.once && !excused(2) && !channel.starts_with("replayed:") => {
                    Err("was stored twice".into())
                }
                () => Ok(()),
            };
        }
        // Only an acknowledged commit is known to have come before its writer's next.
        let Some(place) = delivery
            .offset
            .or((transaction.fate == Fate::Committed).then_some(delivery.number as i64))
        else {
            return Ok(());
        };
        let last = self.last.insert(channel, place).unwrap_or(0);
        let may_skip = delivery.offset.is_none() || channel == "poison";
        match refired || place == last + 1 || (may_skip && place >= last) {
            true => Ok(()),
            false => Err(format!("is out of order: {place} came after {last}")),
        }
    }
}
