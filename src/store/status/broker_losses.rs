//! Messages that a broker has lost, as the status shows them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::advice::shell_quote;
use super::report::{Kind, Problem};

#[derive(Deserialize, Serialize)]
pub(crate) struct BrokerLoss {
    pub(crate) sink: String,
    topic: String,
    noticed_at: Timestamp,
    replay_from: Timestamp,
}

impl BrokerLoss {
    pub(super) fn problem(&self) -> Problem {
        let Self { sink, topic, noticed_at, replay_from } = self;
        let argument = shell_quote(sink);
        if topic == "*" {
            return Kind::Loss.problem(
                format!(
                    "the broker of sink {sink:?} no longer has the relay's cursor, so it may have lost \
                     messages too (noticed at {noticed_at:.0})"
                ),
                format!(
                    "to send everything again and clear this, run: pgcourier replay {argument} --from \
                     earliest; to only clear this, as after moving the sink on purpose, run: pgcourier \
                     sinks accept-loss {argument}"
                ),
            );
        }
        Kind::Loss.problem(
            format!(
                "the broker of sink {sink:?} has lost messages in {topic:?} that it had \
                 acknowledged (noticed at {noticed_at:.0})"
            ),
            format!(
                "to send them again and clear this, run: pgcourier replay {argument} --from \
                 {replay_from} (start earlier if it has lost more than its last five minutes); to \
                 only clear this, run: pgcourier sinks accept-loss {argument}"
            ),
        )
    }
}
