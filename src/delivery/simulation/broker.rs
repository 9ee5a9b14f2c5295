//! What the simulated broker has stored, and which messages are rejected.

use std::collections::{BTreeMap, BTreeSet};

use pgcourier_sinks::{Message, Rejection};
use uuid::Uuid;

use crate::cursor::Shard;

/// The reason that the broker gives while it refuses everything.
pub(super) const OUTAGE: &str = "outage";

#[derive(Default)]
pub(super) struct Broker {
    /// Every write, in order.
    pub(super) log: Vec<Write>,
    /// For each shard, the highest term that has claimed it.
    pub(super) terms: BTreeMap<Shard, i64>,
    /// How many times it has gone back in time. That ends every claim.
    pub(super) failovers: u32,
    pub(super) poison: BTreeMap<Uuid, Poison>,
    /// The messages that have ever been poison with an unknown error. If the cause is removed just as an outage
    /// begins, the relay cannot tell that they have stopped being at fault.
    pub(super) unexplained: BTreeSet<Uuid>,
    /// While this is set, the broker refuses every message with it.
    pub(super) outage: Option<Rejection>,
}

pub(super) struct Write {
    pub(super) shard: Shard,
    pub(super) messages: Vec<Message>,
    /// The relay's cursor, in an exactly-once sink.
    pub(super) position: Option<String>,
}

/// Why a message cannot be delivered, until the script removes the cause.
pub(super) struct Poison {
    pub(super) rejected_by: Rejecter,
    pub(super) rejection: Rejection,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rejecter {
    Transform,
    Encoder,
    /// The sink knows before it sends anything, as with a missing topic.
    Client,
    /// Only the broker can tell, and that aborts the transaction.
    Broker,
}

impl Broker {
    pub(super) fn stored(&self) -> impl Iterator<Item = &Message> {
        self.log.iter().flat_map(|write| &write.messages)
    }

    pub(super) fn position(&self, shard: Shard) -> Option<&String> {
        self.log.iter().rfind(|write| write.shard == shard)?.position.as_ref()
    }

    pub(super) fn rejection(&self, message: &Message, by: Rejecter) -> Option<Rejection> {
        let poison = self.poison.get(&message.id).filter(|poison| poison.rejected_by == by);
        let outage = self.outage.as_ref().filter(|_| by == Rejecter::Broker);
        outage.or(poison.map(|poison| &poison.rejection)).cloned()
    }
}
