//! Looking in the table for a row that came from the WAL.
//!
//! PostgreSQL writes a commit to the WAL before it lets other sessions see the transaction. So for a moment,
//! longer if the writer has to wait for a core, we can have a row that no query finds. Taking it for
//! deleted would end the term with a false alarm, or discard a broker's cursor and store messages twice.
//! The SQL function `park` waits for its rows in the same way.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

/// A row that is still missing after this long is taken to be gone.
const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Repeats `query` until its result `is_complete` or [`PATIENCE`] has run out, and returns the last result.
pub(super) async fn query_until_visible<T, Query: Future<Output = Result<T>>>(
    query: impl Fn() -> Query,
    is_complete: impl Fn(&T) -> bool,
) -> Result<T> {
    let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(1));
    loop {
        let is_last = Instant::now() >= deadline;
        let found = query().await?;
        if is_last || is_complete(&found) {
            return Ok(found);
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}
