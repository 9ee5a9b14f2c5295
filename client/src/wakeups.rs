//! How a subscriber that has caught up learns that its channel may have changed.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::error::Error;

/// One subscriber's wakeups. A wakeup carries no data, and may turn out to be for nothing.
pub struct Wakeups {
    pub(crate) receiver: watch::Receiver<()>,
    /// Wakes the subscriber after this long even if nothing was sent.
    pub(crate) poll_interval: Duration,
    /// Keeps the sending side alive for as long as this subscriber exists.
    pub(crate) _sender: Arc<dyn Any + Send + Sync>,
}

impl Wakeups {
    /// Forgets the wakeups so far.
    pub(crate) fn clear(&mut self) {
        self.receiver.mark_unchanged();
    }

    /// Waits for a wakeup since the last `clear`. Fails if the sender has gone, since none would
    /// ever come.
    pub(crate) async fn wait(&mut self) -> Result<(), Error> {
        match tokio::time::timeout(self.poll_interval, self.receiver.changed()).await {
            Ok(Ok(())) | Err(_) => Ok(()),
            Ok(Err(_)) => Err(Error::Unreachable(
                "the task that watches for new messages has stopped, because it panicked or its \
                 runtime shut down; subscribe again from the last message's position"
                    .into(),
            )),
        }
    }
}
