//! The state of every sink and capture, with advice on whatever needs attention.
//!
//! It comes from the `status` function in `migrations/definitions/status.sql`, so it is available
//! even when no relay is running.

mod advice;
mod broker_losses;
mod captures;
mod identity;
mod maintenance;
pub(crate) mod publications;
mod quantities;
mod report;

pub(crate) use advice::{STDOUT_SINK, shell_quote};
use anyhow::Result;
pub(crate) use identity::{Identity, IdentityState};
pub(crate) use quantities::{age, counted};
pub(crate) use report::{Capture, Kind, Problem, Sink, Status};

use crate::postgres::Client;

pub(crate) async fn load(client: &Client) -> Result<Status> {
    let mut status: Status =
        serde_json::from_str(&client.text_row("SELECT @schema@.status()").await?[0])?;
    status.publications = publications::of_partitions(client).await?;
    status.problems = status.find_problems(client.schema.name());
    Ok(status)
}
