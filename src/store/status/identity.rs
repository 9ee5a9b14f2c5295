use serde::{Deserialize, Serialize};

use super::report::Problem;

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Identity {}

impl Identity {
    pub(super) fn problem(&self) -> Option<Problem> {
        None
    }
}
