//! `pgcourier rotate-epoch`.

use anyhow::Result;

use crate::postgres::Client;
use crate::store::admin::epochs;

pub(super) async fn run(client: &Client) -> Result<()> {
    epochs::rotate(client).await?;
    super::output::print(
        "every channel has a new epoch; offsets count on, and undelivered rows are kept",
    )
}
