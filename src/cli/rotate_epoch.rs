//! `pgcourier rotate-epoch`: gives every channel a new epoch, so that subscribers reload its state.

use anyhow::Result;

use crate::postgres::Client;
use crate::store::admin::epochs;

pub(super) async fn run(client: &Client) -> Result<()> {
    epochs::rotate(client).await?;
    super::output::print(
        "every channel now has a new epoch; offsets continue from where they were, and undelivered messages are kept",
    )
}
