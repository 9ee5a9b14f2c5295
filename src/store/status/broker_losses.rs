use serde::{Deserialize, Serialize};

use super::report::Problem;

#[derive(Deserialize, Serialize)]
pub(crate) struct BrokerLoss {}

impl BrokerLoss {
    pub(super) fn problem(&self) -> Problem {
        Problem::new(String::new(), "")
    }
}
