//! `pgcourier rotate-epoch`.

use anyhow::Result;

use crate::postgres::Client;

pub(super) async fn run(client: &Client) -> Result<()> {
    client.batch("SELECT @schema@.rotate_epoch()").await?;
    super::output::print(
        "every channel has a new epoch; offsets count on, and undelivered rows are kept",
    )
}
