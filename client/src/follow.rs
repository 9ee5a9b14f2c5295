//! The loop that follows a channel, for both `subscribe` and the relay's Server-Sent Events.
//!
//! A follower only ever reads the channel's history after its own position. When a read finds
//! nothing, it waits for a wakeup and reads again. It never switches from a catch-up mode to a live
//! mode, so there is no moment at which it could miss or repeat a message.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::error::Error;
use crate::reply::Position;
use crate::wakeups::Wakeups;

/// Reads one channel's history for a [`Follower`].
pub trait HistoryReader {
    /// The messages of one read, in whatever form the caller wants them.
    type Batch;
    /// Why a read failed.
    type Error: From<Error>;

    /// Reads the next messages after `position`. Also returns the position of the last of them, or
    /// `None` if there were none.
    fn read_after(
        &mut self,
        position: &Position,
    ) -> impl Future<Output = Result<(Self::Batch, Option<Position>), Self::Error>> + Send;

    /// How long to wait before reading again after `error`, or `None` if the error is permanent.
    fn retry_delay(&mut self, error: &Self::Error) -> Option<Duration>;
}

/// A position on a channel that moves forward as messages are read.
pub struct Follower<R> {
    reader: R,
    position: Position,
    wakeups: Wakeups,
    caught_up: bool,
}

impl<R: HistoryReader> Follower<R> {
    /// The first read returns the messages after `position`.
    pub fn new(reader: R, position: Position, wakeups: Wakeups) -> Self {
        Self { reader, position, wakeups, caught_up: false }
    }

    /// Reads once, without waiting or retrying. The batch may be empty.
    pub async fn read(&mut self) -> Result<R::Batch, R::Error> {
        // Clear before reading, not after. Otherwise a message could commit just after the read's
        // snapshot, its wakeup would be cleared, and the follower would wait with the message unread.
        self.wakeups.clear();
        self.caught_up = false;
        let (batch, last) = self.reader.read_after(&self.position).await?;
        // Only an empty read counts as caught up. Even after a short batch the epoch may have
        // changed since its last message, and only another read reports that.
        self.caught_up = last.is_none();
        if let Some(last) = last {
            self.position = last;
        }
        Ok(batch)
    }

    /// Waits until there may be something to read, and reads it. The batch may be empty.
    ///
    /// Returns `None` if no wakeup came within `idle_timeout`, or after waiting out the delay that
    /// follows a transient error. The caller can then send a keepalive, and should call again.
    pub async fn next(&mut self, idle_timeout: Duration) -> Result<Option<R::Batch>, R::Error> {
        if self.caught_up {
            let Ok(woken) = timeout(idle_timeout, self.wakeups.wait()).await else {
                return Ok(None);
            };
            woken?;
        }
        let delay = match self.read().await {
            Ok(batch) => return Ok(Some(batch)),
            Err(error) => self.reader.retry_delay(&error).ok_or(error)?,
        };
        sleep(delay).await;
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::sync::Arc;

    use tokio::sync::watch;

    use super::*;

    const IDLE: Duration = Duration::from_secs(10);

    /// Answers each read with a number of messages or an error. A batch is its offsets.
    struct Script(VecDeque<Result<i64, Error>>);

    impl HistoryReader for Script {
        type Batch = Vec<i64>;
        type Error = Error;

        async fn read_after(
            &mut self,
            at: &Position,
        ) -> Result<(Vec<i64>, Option<Position>), Error> {
            let count = self.0.pop_front().expect("no read was expected")?;
            let offsets = Vec::from_iter(at.offset + 1..=at.offset + count);
            let last = offsets.last().map(|&offset| Position { offset, epoch: None });
            Ok((offsets, last))
        }

        fn retry_delay(&mut self, error: &Error) -> Option<Duration> {
            error.is_outage().then_some(Duration::from_secs(1))
        }
    }

    fn follower<const N: usize>(
        script: [Result<i64, Error>; N],
    ) -> (watch::Sender<()>, Follower<Script>) {
        let (sender, receiver) = watch::channel(());
        let wakeups = Wakeups { receiver, poll_interval: Duration::MAX, _sender: Arc::new(()) };
        (sender, Follower::new(Script(script.into()), Position::default(), wakeups))
    }

    #[tokio::test(start_paused = true)]
    async fn it_reads_until_it_finds_nothing_and_then_only_when_woken() {
        let (sender, mut follower) = follower([Ok(2), Ok(0), Ok(1)]);
        for expected in [Some(vec![1, 2]), Some(vec![]), None] {
            assert_eq!(follower.next(IDLE).await.unwrap(), expected);
        }
        sender.send_replace(());
        assert_eq!(follower.next(IDLE).await.unwrap(), Some(vec![3]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_transient_error_is_retried_without_another_wakeup_and_a_permanent_one_is_returned() {
        let (down, lost) = (Error::Unreachable("down".into()), Error::CannotResume("lost".into()));
        let (sender, mut follower) = follower([Ok(0), Err(down), Ok(1), Err(lost)]);
        follower.read().await.unwrap();
        sender.send_replace(());
        assert_eq!(follower.next(IDLE).await.unwrap(), None);
        assert_eq!(follower.next(IDLE).await.unwrap(), Some(vec![1]));
        assert!(matches!(follower.next(IDLE).await, Err(Error::CannotResume(_))));
    }
}
