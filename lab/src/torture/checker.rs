//! The final check of what was delivered against the ledger.
//!
//! Other guarantees are checked elsewhere. Each round checks that delivery resumes, and that a
//! fault delays only what it affects. The writers check that publishing never waits.
//!
//! After a restore, or a failover to a standby that was behind, two things are allowed for
//! transactions that ran shortly before it. A message that the database has lost may have been
//! delivered, and an exactly-once sink may store a message twice.

use std::collections::HashMap;

use super::ledger::{Delivery, Expect, Ledger, Outcome};
use super::sinks::SINKS;

/// Returns the violations, each naming its sink and channel. If the run is not `complete`, a
/// missing message may still be on its way, and is not reported.
pub fn check(ledger: &Ledger, complete: bool) -> Vec<String> {
    let mut violations = ledger.violations.clone();
    for (number, transaction) in ledger.transactions.iter().enumerate() {
        let vanished = transaction.outcome == Outcome::Committed
            && transaction.durable
            && !transaction.confirmed;
        if complete && vanished && !ledger.may_be_undone(number, 1) {
            violations.push(format!("the database itself lost transaction {number}"));
        }
    }
    for (index, sink) in SINKS.iter().enumerate() {
        let mut sink_check = SinkCheck {
            ledger,
            exactly_once: sink.exactly_once,
            ids: vec![None; ledger.messages.len()],
            last: HashMap::new(),
        };
        let mut add_violation = |number: usize, problem: String| {
            violations.push(format!(
                "{}, channel {}: message {number} {problem}",
                sink.name, ledger.messages[number].channel
            ));
        };
        for delivery in &ledger.deliveries[index] {
            sink_check
                .take(delivery, complete)
                .unwrap_or_else(|problem| add_violation(delivery.number, problem));
        }
        for (number, message) in ledger.messages.iter().enumerate() {
            if complete && sink_check.ids[number].is_none() && ledger.must_arrive(message) {
                add_violation(number, "is lost".into());
            }
        }
    }
    violations
}

/// Checks one sink's deliveries, one at a time in the broker's order.
struct SinkCheck<'a> {
    ledger: &'a Ledger,
    exactly_once: bool,
    ids: Vec<Option<u128>>,
    /// Each channel's latest offset, or its latest number if it is unsequenced.
    last: HashMap<&'a str, i64>,
}

impl SinkCheck<'_> {
    fn take(&mut self, delivery: &Delivery, complete: bool) -> Result<(), String> {
        let (ledger, message) = (self.ledger, &self.ledger.messages[delivery.number]);
        let (transaction, channel) = (&ledger.transactions[message.transaction], &*message.channel);
        let excused = |rounds| ledger.may_be_undone(message.transaction, rounds);
        // A timer that fired only on the old primary fires again, with another offset.
        let refired = channel.starts_with("app:timer:") && excused(2);
        if message.expect == Expect::Nothing || transaction.outcome == Outcome::RolledBack {
            return Err("was rolled back or cancelled, but arrived".into());
        } else if !transaction.confirmed {
            return if excused(1) || !complete {
                Ok(())
            } else {
                Err("never committed, but arrived".into())
            };
        }
        if let Some(first) = self.ids[delivery.number].replace(delivery.id) {
            return match () {
                () if first != delivery.id && !refired => Err("arrived under two ids".into()),
                () if self.exactly_once && !excused(2) && !channel.starts_with("app:replayed:") => {
                    Err("was stored twice".into())
                }
                () => Ok(()),
            };
        }
        // An unsequenced message is ordered by its number, but only if its commit was acknowledged.
        // Otherwise it may have committed after its writer's next one.
        let Some(position) = delivery
            .offset
            .or((transaction.outcome == Outcome::Committed).then_some(delivery.number as i64))
        else {
            return Ok(());
        };
        let last = self.last.insert(channel, position).unwrap_or(0);
        let may_skip = delivery.offset.is_none() || channel == "app:poison";
        match refired || position == last + 1 || (may_skip && position >= last) {
            true => Ok(()),
            false => Err(format!("is out of order: {position} came after {last}")),
        }
    }
}
