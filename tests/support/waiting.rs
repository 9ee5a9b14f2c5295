//! Waiting for a condition, never for a fixed time.

use std::time::{Duration, Instant};

/// Far longer than anything should take. It is only there to turn a hang into a failure.
pub const TIMEOUT: Duration = Duration::from_secs(90);

/// Waits until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(5));
    while !condition().await {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}
