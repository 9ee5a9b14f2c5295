//! `pgcourier identity`: shows the installation's id, and settles whether this database is a copy.

use anyhow::Result;

use super::output::{print, print_problems};
use crate::postgres::Client;
use crate::store::admin::identity;
use crate::store::status::{Identity, IdentityState};

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Print the id under which brokers keep this installation's cursors
    Show,
    /// This database replaces the one that it was made from: keep the id, and the cursors in brokers
    Keep,
    /// This database is a copy: give it an id and epochs of its own
    New,
}

pub(super) async fn run(client: &Client, action: Action) -> Result<()> {
    match action {
        Action::Show => {}
        Action::Keep => identity::keep(client).await?,
        Action::New => identity::renew(client).await?,
    }
    let found = identity::load(client).await?;
    let Identity { id, database, home, .. } = &found;
    print(match found.state {
        IdentityState::Own => format!("database {database:?} is installation {id}"),
        IdentityState::Copy => format!(
            "database {database:?} is a copy of {home:?}, which is installation {id}; \
             the first relay to connect gives it an id of its own"
        ),
        IdentityState::Unknown => {
            format!("database {database:?} was made from {home:?}, which is installation {id}")
        }
    })?;
    print_problems(&found.problem())
}
