//! Reading a shard's next batch while the one before it is being delivered.
//!
//! At a steady load, the next batch is read as soon as it has one message. Say that the broker is 10 ms away,
//! and message 1 is sent at 0 ms. Message 2 is committed at 1 ms, and makes a batch that is sent at 10 ms. If
//! message 3, committed at 2 ms, began another batch, it would wait until 20 ms. So a small batch that is
//! waiting goes on taking messages, until delivery is ready for it.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::feed::{Batch, Batches};
use crate::tasks::catch_panic;

/// It is `None` once delivery has taken the batch.
type Waiting = Arc<Mutex<Option<Batch>>>;

pub(super) struct ReadAhead {
    batches: mpsc::Receiver<Result<Waiting>>,
    _reader: AbortOnDropHandle<()>,
}

impl ReadAhead {
    /// No batch grows beyond `batch_size` messages.
    pub(super) fn start(feed: Box<dyn Batches>, batch_size: usize) -> Self {
        let (sender, batches) = mpsc::channel(1);
        let reader = tokio::spawn(async move {
            if let Err(error) = catch_panic(read(feed, batch_size, &sender)).await {
                let _ = sender.send(Err(error)).await;
            }
        });
        Self { batches, _reader: AbortOnDropHandle::new(reader) }
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.batches.is_empty()
    }

    /// An error or a panic of the feed comes after all its batches. It is safe to cancel.
    pub(super) async fn next(&mut self) -> Result<Batch> {
        let waiting = self.batches.recv().await.transpose()?;
        waiting.and_then(|waiting| waiting.lock().take()).context("the feed ended")
    }
}

async fn read(
    mut feed: Box<dyn Batches>,
    batch_size: usize,
    sender: &mpsc::Sender<Result<Waiting>>,
) -> Result<()> {
    let mut last = Waiting::default();
    loop {
        if !last.lock().as_ref().is_some_and(Batch::can_merge) {
            drop(sender.reserve().await?);
        }
        let next = feed.next().await?;
        let separate = match &mut *last.lock() {
            Some(waiting) => waiting.append(next, batch_size),
            None => Some(next),
        };
        if let Some(next) = separate {
            last = Arc::new(Mutex::new(Some(next)));
            sender.reserve().await?.send(Ok(last.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anyhow::bail;
    use async_trait::async_trait;
    use pgcourier_sinks::Message;

    use super::*;
    use crate::cursor::Seq;

    struct Scripted(std::vec::IntoIter<Batch>);

    #[async_trait]
    impl Batches for Scripted {
        async fn next(&mut self) -> Result<Batch> {
            let Some(batch) = self.0.next() else { bail!("the script is over") };
            Ok(batch)
        }
    }

    fn batch(seq: Seq) -> Batch {
        let mut message = Message::default();
        message.seq = seq;
        Batch { messages: vec![message], ..Batch::default() }
    }

    /// What delivery gets of `batches`, if it is slower than the feed.
    async fn taken(batches: Vec<Batch>, batch_size: usize) -> Vec<Vec<Seq>> {
        let mut ahead = ReadAhead::start(Box::new(Scripted(batches.into_iter())), batch_size);
        let mut taken = Vec::new();
        loop {
            tokio::time::sleep(Duration::from_millis(10)).await;
            match ahead.next().await {
                Ok(batch) => taken.push(batch.messages.iter().map(|it| it.seq).collect()),
                Err(error) => {
                    assert_eq!(error.to_string(), "the script is over");
                    return taken;
                }
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn what_arrives_during_a_round_trip_is_one_batch_up_to_the_batch_size() {
        assert_eq!(taken((1..=5).map(batch).collect(), 3).await, [vec![1, 2, 3], vec![4, 5]]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlogs_batch_stays_apart_and_no_closing_of_gaps_is_lost() {
        let (full, closing) = (Batch { more: true, ..batch(2) }, Batch { settled: 3, ..batch(4) });
        let batches = vec![batch(1), full, batch(3), closing, batch(5)];
        assert_eq!(taken(batches, 9).await, [vec![1], vec![2], vec![3, 4], vec![5]]);
    }
}
