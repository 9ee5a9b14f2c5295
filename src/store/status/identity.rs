//! Whether the installation's id belongs to this database. `migrations/definitions/identity.sql`
//! has the rules.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::report::{Kind, Problem};

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Identity {
    pub(crate) id: Uuid,
    pub(crate) state: IdentityState,
    /// This database's name.
    pub(crate) database: String,
    /// The name of the database that the id was last known to belong to.
    pub(crate) home: String,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum IdentityState {
    #[default]
    Own,
    /// The next relay to connect gives this database a new id.
    Copy,
    /// Relays wait until an operator says whether this database is a copy.
    Unknown,
}

impl Identity {
    pub(crate) fn problem(&self) -> Option<Problem> {
        let Self { database, home, .. } = self;
        (self.state == IdentityState::Unknown).then(|| {
            Kind::Identity.problem(
                format!(
                    "nothing is delivered, because database {database:?} was made from {home:?}, \
                     and it is not known whether it replaces that database or is a copy of it"
                ),
                "if it replaces the original, run: pgcourier identity keep; \
                 if it is a copy, run: pgcourier identity new",
            )
        })
    }
}
