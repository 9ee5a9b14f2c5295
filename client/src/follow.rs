//! A subscription. It only ever reads history from its position, so there is no switch from
//! catching up to following live at which a gap or a repeat could arise.

use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::watch;

use crate::error::Error;
use crate::reply::{Message, Position};
use crate::request::History;
use crate::retry::Alarm;
use crate::store::Store;

const PAGE: i32 = 200;

struct Follower<S, C> {
    store: S,
    channel: String,
    position: Position,
    changes: watch::Receiver<C>,
    patience: Duration,
    caught_up: bool,
}

/// Reads on whenever `changes` fires, or after `patience`. `kept` lives as long as the stream.
pub(crate) fn follow<C: Send + Sync + 'static>(
    store: impl Store + 'static,
    channel: &str,
    position: Position,
    changes: watch::Receiver<C>,
    patience: Duration,
    kept: impl Send + 'static,
) -> BoxStream<'static, Result<Message, Error>> {
    let follower =
        Follower { store, channel: channel.into(), position, changes, patience, caught_up: false };
    let pages = stream::try_unfold((follower, kept), |(mut follower, kept)| async move {
        let page = follower.next_page().await?;
        Ok::<_, Error>(Some((stream::iter(page).map(Ok), (follower, kept))))
    });
    pages.try_flatten().fuse().boxed()
}

impl<S: Store, C> Follower<S, C> {
    async fn next_page(&mut self) -> Result<Vec<Message>, Error> {
        if self.caught_up {
            let _ = tokio::time::timeout(self.patience, self.changes.changed()).await;
        }
        let mut retry = Alarm::new("a subscription").retry();
        let page = loop {
            self.changes.mark_unchanged();
            match self
                .store
                .history(History::new(&self.channel).after(self.position.clone()).max_rows(PAGE))
                .await
            {
                Err(error) if error.is_outage() => {
                    tokio::time::sleep(retry.failed(&error.to_string())).await
                }
                result => break result?,
            }
        };
        // After rows, ask once more: they may be the last of an epoch that has ended.
        self.caught_up = page.is_empty();
        if let Some(last) = page.last() {
            self.position = last.position.clone();
        }
        Ok(page)
    }
}
