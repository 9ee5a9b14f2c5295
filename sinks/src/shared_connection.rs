//! A broker connection that all shards share. It is opened when first needed.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use crate::Failure;

/// Holds at most one connection, and never reconnects by itself. A sender that gets an error
/// discards the connection, and the next sender opens a new one.
pub(crate) struct SharedConnection<T> {
    current: Mutex<Option<Arc<T>>>,
    last_failure: tokio::sync::Mutex<Option<(Instant, Failure)>>,
}

impl<T> Default for SharedConnection<T> {
    fn default() -> Self {
        Self { current: Mutex::default(), last_failure: tokio::sync::Mutex::default() }
    }
}

impl<T> SharedConnection<T> {
    /// Returns the current connection, or opens one with `connect`. Callers that arrive during an
    /// attempt wait for it and get its result, so an outage costs one timeout and not one per
    /// shard.
    pub(crate) async fn get(
        &self,
        connect: impl Future<Output = Result<T, Failure>>,
    ) -> Result<Arc<T>, Failure> {
        let asked = Instant::now();
        let mut last_failure = self.last_failure.lock().await;
        if let Some(connection) = &*self.current() {
            return Ok(connection.clone());
        }
        if let Some((_, failure)) = last_failure.as_ref().filter(|(at, _)| *at > asked) {
            return Err(failure.clone());
        }
        match connect.await {
            Ok(connection) => Ok(self.current().insert(Arc::new(connection)).clone()),
            Err(failure) => Err(last_failure.insert((Instant::now(), failure)).1.clone()),
        }
    }

    /// Stops handing out `connection`. Does nothing if it has already been replaced.
    pub(crate) fn discard(&self, connection: &Arc<T>) {
        self.current().take_if(|current| Arc::ptr_eq(current, connection));
    }

    fn current(&self) -> MutexGuard<'_, Option<Arc<T>>> {
        self.current.lock()
    }
}
