//! `pgcourier capture add --backfill`.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

use super::output::{Progress, print};
use crate::capture::backfill::{self, Capture};
use crate::postgres::{Client, Connector, Pool};
use crate::store::admin::backfill::estimate_rows;
use crate::store::admin::captures::Existing;
use crate::store::status::counted;

/// How long the server keeps our sessions if this process freezes.
const LEASE: Duration = Duration::from_secs(20);

pub(super) async fn run(client: &Client, connector: Connector, capture: &Existing) -> Result<()> {
    let name = &capture.name;
    let progress = RefCell::new(Progress::new(estimate_rows(client, name).await?)?);
    let pool = Pool::beside(client, connector, 2, LEASE, CancellationToken::new()).await?;
    let capture =
        Capture { name, is_logical: capture.via == "logical", is_outbox: capture.spec.is_outbox() };
    let show = |done, remark| progress.borrow_mut().show(done, remark);
    let done = backfill::run(client, &pool, capture, &show)
        .await
        .context("the backfill stopped; fix the cause, then run the same command to resume it")?;
    pool.close().await;
    drop(progress);
    print(format_args!("backfilled {} of {name}", counted(done, "row")))
}
