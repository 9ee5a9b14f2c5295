//! The state of every sink and capture, with advice on whatever needs attention.
//!
//! It comes from the `status` function in `migrations/definitions/status.sql`, so it is available
//! even when no relay is running.

mod advice;
mod broker_losses;
mod identity;
mod quantities;
mod report;

use anyhow::Result;
pub(crate) use identity::{Identity, IdentityState};
pub(crate) use quantities::{age, counted};
pub(crate) use report::{Capture, Problem, Sink, Status};

use crate::postgres::Client;

pub(crate) async fn load(client: &Client) -> Result<Status> {
    let mut status: Status =
        serde_json::from_str(&client.text_row("SELECT @schema@.status()").await?[0])?;
    status.problems = status.find_problems();
    Ok(status)
}
