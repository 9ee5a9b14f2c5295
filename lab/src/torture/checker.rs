//! The promises, held against the ledger. That delivery resumes, and that a fault delays only what it
//! concerns, is checked in every round; that publishing never waits, by the writers.
//!
//! A failover to a standby that was behind excuses two things, for transactions shortly before it:
//! what only the old primary had may have been delivered, and a once-only sink may repeat.

use std::collections::HashMap;

use super::ledger::{Delivery, Expect, Ledger, Outcome};
use super::sinks::SINKS;

/// Each violation names its sink and channel. Unless the run is `complete`, absences prove nothing.
pub fn check(ledger: &Ledger, complete: bool) -> Vec<String> {
    let mut violations = ledger.violations.clone();
    for (number, transaction) in ledger.transactions.iter().enumerate() {
        let vanished = transaction.outcome == Outcome::Committed
            && transaction.durable
            && !transaction.confirmed;
        if complete && vanished && !ledger.shortly_before(number, &ledger.lossy_failovers, 1) {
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
                "{}, channel {}: publication {number} {problem}",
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

/// One sink's deliveries so far.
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
        let excused =
            |rounds| ledger.shortly_before(message.transaction, &ledger.lossy_failovers, rounds);
        // A timer that fired only on the old primary fires again, with another offset.
        let refired = channel.starts_with("timer:") && excused(2);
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
                () if self.exactly_once && !excused(2) && !channel.starts_with("replayed:") => {
                    Err("was stored twice".into())
                }
                () => Ok(()),
            };
        }
        // Only an acknowledged commit is known to have come before its writer's next.
        let Some(position) = delivery
            .offset
            .or((transaction.outcome == Outcome::Committed).then_some(delivery.number as i64))
        else {
            return Ok(());
        };
        let last = self.last.insert(channel, position).unwrap_or(0);
        let may_skip = delivery.offset.is_none() || channel == "poison";
        match refired || position == last + 1 || (may_skip && position >= last) {
            true => Ok(()),
            false => Err(format!("is out of order: {position} came after {last}")),
        }
    }
}
