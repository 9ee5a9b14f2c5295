//! `pgcourier capture add --backfill`.

use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::output::{Progress, print};
use crate::capture::backfill;
use crate::postgres::{Client, Connector, Pool};
use crate::store::admin::backfill::{end, estimate_rows};
use crate::store::admin::captures::Existing;
use crate::store::status::counted;

/// How long the server keeps our sessions if this process freezes.
const LEASE: Duration = Duration::from_secs(20);

pub(super) async fn run(
    client: &Client,
    connector: Connector,
    captures: &[Existing],
) -> Result<()> {
    let pool = pool(client, connector).await?;
    for capture in captures {
        let progress = Mutex::new(Progress::new(estimate_rows(client, &capture.name).await?)?);
        let show = |done, remark| progress.lock().show(done, remark);
        let done = backfill::run(client, &pool, capture.into(), &show).await.context(
            "the backfill stopped; fix the cause, then run the same command to resume it",
        )?;
        end(client, &capture.name).await?;
        drop(progress);
        report(&capture.name, done)?;
    }
    pool.close().await;
    Ok(())
}

pub(super) async fn pool(client: &Client, connector: Connector) -> Result<Pool> {
    Pool::beside(client, connector, 2, LEASE, CancellationToken::new()).await
}

pub(super) fn report(capture: &str, rows: u64) -> Result<()> {
    print(format_args!("backfilled {} of {capture}", counted(rows, "row")))
}
