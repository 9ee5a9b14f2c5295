//! The transform and encode stages, which change messages on their way to the sink.

use anyhow::{bail, ensure};
use async_trait::async_trait;
use pgcourier_sinks::{Failure, Message, Rejection};

use super::backoff::Backoff;
use super::writer::take_rejected;
use crate::config::Route;

/// A transform or an encoder. It may wait, as for a schema registry.
///
/// A message that is sent again passes through it again, from its original form. The exception is a
/// message of a Centrifugo table that a step or the sink rejects. It is parked as the steps left it, so
/// a step that is used with that source must give the same result when it is applied twice.
#[async_trait]
pub(crate) trait Step: Send + Sync {
    /// Changes `messages` in order, and pushes a result for each onto `results`.
    ///
    /// A [`Rejection`] is about that one message, which becomes a dead letter. A [`Failure`] is an
    /// outage: the step must leave the messages that have no result unchanged, and is called with
    /// those again after a pause.
    async fn apply(
        &self,
        messages: &mut [Message],
        results: &mut Vec<Result<(), Rejection>>,
    ) -> Result<(), Failure>;

    /// About how many bytes it adds to a message. The sink's memory budget does not count those.
    fn growth(&self) -> usize {
        0
    }
}

/// Calls `step` until every message has a result, and takes out and returns those that it rejects.
/// With a `backoff`, it waits out the step's outages.
pub(super) async fn apply(
    step: &dyn Step,
    messages: &mut Vec<Message>,
    mut backoff: Option<&mut Backoff<'_>>,
) -> anyhow::Result<Vec<(Message, Rejection)>> {
    let mut results = Vec::with_capacity(messages.len());
    while let Err(failure) = step.apply(&mut messages[results.len()..], &mut results).await {
        match &mut backoff {
            Some(backoff) if !matches!(failure, Failure::Closed(_)) => {
                backoff.failed(failure.to_string(), true).await?
            }
            _ => bail!(failure),
        }
    }
    ensure!(results.len() == messages.len(), "a transform or encoder left out a message");
    let rejections =
        results.into_iter().enumerate().filter_map(|(index, result)| Some((index, result.err()?)));
    Ok(take_rejected(messages, rejections.collect()))
}

/// The sink's `add_headers`.
pub(super) struct AddHeaders(pub(super) Route);

#[async_trait]
impl Step for AddHeaders {
    async fn apply(
        &self,
        messages: &mut [Message],
        results: &mut Vec<Result<(), Rejection>>,
    ) -> Result<(), Failure> {
        for message in messages {
            self.0.decorate(message);
            results.push(Ok(()));
        }
        Ok(())
    }
}
