//! Making sure that no other database uses this installation's id.
//!
//! `migrations/definitions/identity.sql` recognises most copies when a relay connects. It cannot tell
//! a promoted base backup from a failover, or a dump that is restored elsewhere from a move. What
//! sets such a copy apart is that the original is still alive, and a broker that they share shows it.
//!
//! Say that we hold a shard's lock in term 7, and the broker has term 8. Our database did not begin that
//! term, so it is *foreign*. One foreign term proves nothing: it may be the old primary's last before a
//! failover. So we claim the shard with term 9. If the broker then has 10, and after our next claim 12,
//! another database is running with our id. One of the two takes a new id. That loses no message, because
//! each database has its own cursors.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::postgres::Pool;
use crate::store::identity;
use crate::store::status::{IdentityState, Problem};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After this many foreign terms, a database that has just moved takes a new id.
const NEWCOMER_LIMIT: u32 = 3;
/// A database that has not moved waits for this many. Both sides count foreign terms at the same pace, so
/// the copy reaches its lower limit first, and the original keeps its id.
const LIMIT: u32 = 8;
/// The count starts again after this long without a foreign term.
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// Gives a copy its own id. Fails, with an error that is retried, until it is known whether this is one.
pub(super) async fn settle(pool: &Pool) -> Result<()> {
    let found = identity::settle(pool).await?;
    if let Some(Problem { problem, fix, .. }) = found.problem() {
        bail!("{problem}; {fix}");
    }
    if found.state == IdentityState::Copy {
        tracing::warn!(
            original = found.home,
            "this database is a copy, and is now an installation of its own"
        );
    }
    Ok(())
}

/// The id that one database session uses.
#[derive(Clone)]
pub(super) struct SessionIdentity {
    pub(super) id: Uuid,
    pub(super) pool: Arc<Pool>,
    /// Drains the shards and ends the session, so that the next one uses the new id.
    pub(super) restart: CancellationToken,
}

impl SessionIdentity {
    /// Restarts the session when a command or another relay has changed the id.
    pub(super) async fn watch(&self) {
        // An error is left to the heartbeat, which ends the session if the database is in trouble.
        while !identity::current(&self.pool).await.is_ok_and(|id| id != self.id) {
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
        tracing::info!("the installation has a new id");
        self.restart.cancel();
    }
}

/// Checks the id before each claim of one shard in a broker, for as long as we hold its lock.
pub(super) struct ClaimGuard {
    session: SessionIdentity,
    /// How many foreign terms the broker has shown, and when it showed the last.
    foreign_terms: Mutex<(u32, Instant)>,
}

impl ClaimGuard {
    pub(super) fn new(session: SessionIdentity) -> Self {
        Self { session, foreign_terms: Mutex::new((0, Instant::now())) }
    }

    /// `after_foreign_term` says that the last claim found a term that this database did not begin.
    ///
    /// If the id is no longer ours, this restarts the session and never returns. Delivering under the
    /// old id would leave the cursor under the new one behind, and its messages would be stored again.
    pub(super) async fn before_claim(&self, sink: &str, after_foreign_term: bool) -> Result<()> {
        let SessionIdentity { id, pool, restart } = &self.session;
        if after_foreign_term {
            let count = self.count_foreign_term();
            let gives_way = count >= LIMIT
                || (count >= NEWCOMER_LIMIT && identity::has_just_moved(pool).await?);
            if gives_way && identity::replace(pool, *id).await? {
                tracing::warn!(
                    sink,
                    "another database with the same id delivers to this sink, so one is a copy; \
                     this one is now an installation of its own"
                );
            }
        }
        if identity::current(pool).await? != *id {
            restart.cancel();
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    fn count_foreign_term(&self) -> u32 {
        let (count, last) = &mut *self.foreign_terms.lock();
        *count = if last.elapsed() < FORGET_AFTER { *count + 1 } else { 1 };
        *last = Instant::now();
        *count
    }
}
