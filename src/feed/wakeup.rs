//! Sleeping until a writer rings.
//!
//! The *bell* is an advisory key that every writer tries to share. A writer that fails notifies; one
//! that succeeds keeps the bell from being taken until it has committed. So one probe after taking
//! the bell misses nothing, and the watcher can sleep.
//!
//! Only one process can hold the bell. Others sleep as its guests, and the holder notifies them
//! when it lets go.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, timeout_at};

use super::pace::QUIET;
use super::settings::Settings;
use crate::postgres::Client;

/// So many rings within [`QUIET`] make probing cheaper for the writers.
const DENSE_WAKEUPS: u32 = 4;

const TAKE: &str = "
    SELECT CASE WHEN pg_try_advisory_lock(@schema@.lock_key('bell')) THEN 'held'
                WHEN pg_try_advisory_xact_lock_shared(@schema@.lock_key('bell')) THEN 'shared'
                ELSE 'guest' END";
const RELEASE: &str = "SELECT pg_advisory_unlock(@schema@.lock_key('bell')), pg_notify('pgcourier @schema@', '')::text";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wakeup {
    Awake,
    Held,
    Guest,
}

/// Returns whether writers may be made to ring. A transaction that notified cannot be prepared.
pub(super) async fn prepare(client: &Client, settings: Settings, limit: Duration) -> Result<bool> {
    // A frozen relay must not keep the bell, or stop the notification queue from being emptied.
    client.batch(&format!("SET idle_session_timeout = {}", limit.as_millis())).await?;
    let can_notify =
        settings.notify && client.text_row("SHOW max_prepared_transactions").await? == ["0"];
    if can_notify {
        client.batch(&format!("LISTEN \"pgcourier \"\"{}\"\"\"", client.schema.name())).await?;
    }
    Ok(can_notify)
}

pub(super) async fn take(client: &mut Client) -> Result<Wakeup> {
    while client.notifications.try_recv().is_ok() {}
    Ok(match client.query_one(TAKE, &[]).await?.get(0) {
        "held" => Wakeup::Held,
        "guest" => Wakeup::Guest,
        _ => Wakeup::Awake,
    })
}

impl Wakeup {
    pub(super) async fn release(self, client: &Client) -> Result<Self> {
        if self == Self::Held {
            client.query(RELEASE, &[]).await?;
        }
        Ok(Self::Awake)
    }

    /// For up to `interval`, gives each ring's shard to `pass_on`, which says whether it knows it.
    /// Returns whether to sleep on after a probe. A guest never does: the holder may have died.
    pub(super) async fn sleep(
        self,
        client: &mut Client,
        interval: Duration,
        pass_on: impl Fn(usize) -> bool,
    ) -> bool {
        let deadline = Instant::now() + interval;
        let (mut wakeups, mut since) = (0, Instant::now());
        while let Ok(Some(payload)) = timeout_at(deadline, client.notifications.recv()).await {
            match payload.parse().is_ok_and(&pass_on) {
                true => {}
                false if self == Self::Guest => return false,
                false => continue,
            }
            if since.elapsed() > QUIET {
                (wakeups, since) = (0, Instant::now());
            }
            wakeups += 1;
            if wakeups == DENSE_WAKEUPS {
                return false;
            }
        }
        self == Self::Held
    }
}
