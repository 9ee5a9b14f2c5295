//! Keeping out of a schema that is being restored.
//!
//! Unless it runs as one transaction, a restore shows every stage from no schema to a whole one. A
//! relay that went ahead could install a schema in its way, add rows that break its primary keys, or
//! read a cursor before its sequence is restored, and stop the shard because the cursor seems to be ahead
//! of the stream.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep};

use crate::postgres::{Client, migrate};
use crate::store::identity::{self, Contents};

/// How long a schema must stay away before a relay that was using it installs a new one.
const REINSTALL_DELAY: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// Fails, with an error that is retried, while a restore seems to be under way.
///
/// In the `first` session, a schema that is missing, forbidden or someone else's is left to
/// [`migrate`], which installs it or stops the relay. Later these too are stages of a restore.
pub(super) async fn require_finished(
    client: &Client,
    first: bool,
    may_install: bool,
) -> Result<()> {
    let (name, start) = (client.schema.name(), Instant::now());
    loop {
        let Contents { is_empty, is_ours, is_indexed, is_readable, has_pg_restore } =
            identity::contents(client).await?;
        // A restore of other tables is no reason to wait.
        if has_pg_restore && !identity::tables_are_known(client).await.unwrap_or(false) {
            bail!("waiting for pg_restore to finish");
        }
        if is_empty && !first {
            ensure!(may_install, "schema {name:?} is gone; restore it, or run pgcourier migrate");
            if start.elapsed() < REINSTALL_DELAY {
                sleep(CHECK_INTERVAL).await;
                continue;
            }
            tracing::warn!(schema = name, "the schema is gone; installing a new one");
            return Ok(());
        }
        let is_whole = match first {
            true => is_indexed || !is_ours,
            false => is_indexed && is_readable && migrate::installed(client).await? > 0,
        };
        ensure!(
            is_whole,
            "schema {name:?} lacks tables, indexes or this role's privileges; waiting for a restore \
             to finish. If none is running, restore it again"
        );
        return Ok(());
    }
}
