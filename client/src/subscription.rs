//! The stream that `Subscribe::subscribe` returns, on any store.

use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use crate::error::Error;
use crate::follow::{Follower, HistoryReader};
use crate::reply::{Message, Position};
use crate::request::History;
use crate::retry::{Alarm, Retry};
use crate::store::Store;
use crate::wakeups::Wakeups;

const ROWS_PER_READ: i32 = 200;

/// The messages of `channel` after `from`. The stream ends after its first error.
pub(crate) fn subscribe(
    store: impl Store + 'static,
    channel: &str,
    from: Position,
    wakeups: Wakeups,
) -> BoxStream<'static, Result<Message, Error>> {
    let retry = Alarm::new("a subscription").retry();
    let reader = StoreReader { store, channel: channel.into(), retry };
    let batches = stream::try_unfold(Follower::new(reader, from, wakeups), |mut follower| async {
        let batch = follower.next(Duration::MAX).await?.unwrap_or_default();
        Ok::<_, Error>(Some((stream::iter(batch).map(Ok), follower)))
    });
    batches.try_flatten().fuse().boxed()
}

struct StoreReader<S> {
    store: S,
    channel: String,
    retry: Retry,
}

impl<S: Store> HistoryReader for StoreReader<S> {
    type Batch = Vec<Message>;
    type Error = Error;

    async fn read_after(
        &mut self,
        position: &Position,
    ) -> Result<(Vec<Message>, Option<Position>), Error> {
        let request = History::new(&self.channel).after(position.clone()).max_rows(ROWS_PER_READ);
        let messages = self.store.history(request).await?;
        self.retry.worked();
        let last = messages.last().map(|message| message.position.clone());
        Ok((messages, last))
    }

    fn retry_delay(&mut self, error: &Error) -> Option<Duration> {
        error.is_outage().then(|| self.retry.failed(&error.to_string()))
    }
}
