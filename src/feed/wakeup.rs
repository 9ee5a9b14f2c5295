//! Sleeping until something is published.
//!
//! A NOTIFY at every publish would slow the application, because notifying transactions commit one
//! at a time. So publishers notify only while a relay is asleep, and the *wakeup lock*, an advisory
//! lock, tells them so. Every publisher tries to take it in shared mode, and a relay takes it
//! exclusively before it sleeps:
//!
//! - If the relay has it, the publisher's attempt fails, and the publisher notifies.
//! - If a publisher has it, the relay cannot take it until that transaction has ended. The relay
//!   probes once more after taking it, and so sees those rows.
//!
//! Only one relay can hold the lock. The others sleep while it does, hear the same notifications,
//! and are notified when it lets go.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, timeout_at};

use super::pace::QUIET;
use crate::postgres::Client;
use crate::store::wakeup::{self, Holder};

/// With this many notifications within [`QUIET`], the relay stays awake, which is cheaper for the
/// publishers.
const BUSY_NOTIFICATIONS: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sleep {
    Awake,
    HoldingLock,
    /// Asleep while another relay holds the lock.
    Following,
}

/// Listens for notifications, and returns true, if publishers can safely be made to send them. They
/// cannot where two-phase commit is enabled, because a transaction that has notified cannot be prepared.
pub(super) async fn listen(client: &Client) -> Result<bool> {
    if wakeup::allows_prepared_transactions(client).await? {
        return Ok(false);
    }
    wakeup::listen(client, &wakeup::channel(client)).await.map(|()| true)
}

impl Sleep {
    pub(super) async fn try_begin(client: &mut Client) -> Result<Self> {
        while client.notifications.try_recv().is_ok() {}
        Ok(match wakeup::try_lock(client).await? {
            Holder::Us => Self::HoldingLock,
            Holder::AnotherRelay => Self::Following,
            Holder::Publishers => Self::Awake,
        })
    }

    pub(super) async fn end(self, client: &Client) -> Result<Self> {
        if self == Self::HoldingLock {
            wakeup::unlock(client).await?;
        }
        Ok(Self::Awake)
    }

    /// For up to `interval`, passes the shard that each notification names to `wake`, which says
    /// whether there is such a shard. Returns whether to stay asleep after the next probe. A relay
    /// that is following never does, because the lock's holder may have died.
    pub(super) async fn wait(
        self,
        client: &mut Client,
        interval: Duration,
        wake: impl Fn(usize) -> bool,
    ) -> bool {
        let deadline = Instant::now() + interval;
        let (mut count, mut since) = (0, Instant::now());
        while let Ok(Some(payload)) = timeout_at(deadline, client.notifications.recv()).await {
            match payload.parse().is_ok_and(&wake) {
                true => {}
                // A notification that names no shard says that the lock's holder has let go.
                false if self == Self::Following => return false,
                false => continue,
            }
            if since.elapsed() > QUIET {
                (count, since) = (0, Instant::now());
            }
            count += 1;
            if count == BUSY_NOTIFICATIONS {
                return false;
            }
        }
        self == Self::HoldingLock
    }
}
