//! Making sure that no task can die unnoticed.
//!
//! Tokio turns a task's panic into a value that nobody has to look at. The relay would then keep its
//! locks and pass its probes while it delivered nothing. So there are two rules:
//!
//! - A loop that retries after errors wraps each attempt in [`catch_panic`]. A panic is then one more
//!   error: it is logged, it delays only that loop's work, and the loop tries again.
//! - Whoever spawns a task awaits it, and treats an end that it did not expect as an error of its
//!   own. [`Task`] does that for one task, and [`joined`] for the results of a `JoinSet`.

use std::panic::AssertUnwindSafe;

use anyhow::{Error, Result, anyhow};
use futures_util::FutureExt;
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;

/// The panic's own message is left out, because it could quote a payload and this text is stored.
const PANICKED: &str = "panicked, which is a bug; the relay's standard error says where";

/// Runs `work`, and returns an error if it panics.
pub(crate) async fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|_| Err(anyhow!("the task {PANICKED}")))
}

/// The result of the task called `name`, with a panic or an abort as an error.
pub(crate) fn joined<T>(name: &str, result: Result<T, JoinError>) -> Result<T> {
    result.map_err(|error| match error.is_panic() {
        true => anyhow!("{name} {PANICKED}"),
        false => anyhow!("{name} was aborted"),
    })
}

/// A task that should run for as long as this value lives, and is aborted when it is dropped.
#[must_use = "await `failure`, or the task can die unnoticed"]
pub(crate) struct Task {
    name: &'static str,
    handle: AbortOnDropHandle<()>,
}

impl Task {
    pub(crate) fn spawn(
        name: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        Self::adopt(name, AbortOnDropHandle::new(tokio::spawn(work)))
    }

    pub(crate) fn adopt(name: &'static str, handle: AbortOnDropHandle<()>) -> Self {
        Self { name, handle }
    }

    /// Waits until the task has ended, and says how. Do not call it again once it has returned.
    pub(crate) async fn failure(&mut self) -> Error {
        let ended = joined(self.name, (&mut self.handle).await);
        ended.err().unwrap_or_else(|| anyhow!("{} ended unexpectedly", self.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_panics_or_returns_is_an_error_that_names_it_and_quotes_nothing() {
        let panicked = Task::spawn("the watcher", async { panic!("a payload") }).failure().await;
        assert_eq!(panicked.to_string(), format!("the watcher {PANICKED}"));
        let returned = Task::spawn("the watcher", async {}).failure().await;
        assert_eq!(returned.to_string(), "the watcher ended unexpectedly");
    }
}
