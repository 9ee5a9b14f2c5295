//! The installation's state, from `migrations/0015_status.sql`.

mod advice;
mod report;

pub(crate) use advice::age;
use anyhow::Result;
pub(crate) use report::{Capture, Problem, Sink, Status};

use crate::postgres::Client;

pub(crate) async fn load(client: &Client) -> Result<Status> {
    let mut status: Status =
        serde_json::from_str(&client.text_row("SELECT @schema@.status()").await?[0])?;
    status.problems = status.find_problems();
    Ok(status)
}
