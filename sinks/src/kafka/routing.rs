//! Finding each message's topic, and that topic's partitions.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::Producer as _;

use super::producer::{METADATA_TIMEOUT, Producer};
use super::topics;
use crate::{Failure, Message, Rejection};

/// The pauses before asking again for a topic that the broker may be creating.
const CREATION_PAUSES: [u64; 5] = [50, 100, 200, 400, 800];

impl Producer {
    /// Each message's topic, with the partitions of all of them looked up.
    pub(super) async fn route(
        &self,
        messages: &[Message],
    ) -> Result<Vec<Result<String, Rejection>>, Failure> {
        let names: Vec<_> = messages.iter().map(|message| self.topic_of(message)).collect();
        let distinct: HashSet<&String> = names.iter().flatten().collect();
        let stale = distinct.into_iter().filter(|name| !self.topics().is_fresh(name));
        let stale: Vec<String> = stale.cloned().collect();
        let lookups = futures_util::stream::iter(stale).map(|name| self.look_up(name));
        lookups.buffer_unordered(16).try_collect::<()>().await?;
        Ok(names)
    }

    fn topic_of(&self, message: &Message) -> Result<String, Rejection> {
        let name = self.cluster.settings.topic.render(message)?;
        if name == self.cluster.settings.cursor_topic {
            return Err(Rejection::lasting(format!("topic {name:?} is for the relay's cursors")));
        }
        if !topics::is_legal(&name) {
            return Err(Rejection::lasting(format!(
                "{name:?} is not a Kafka topic: {}",
                topics::NAME_RULE
            )));
        }
        Ok(name)
    }

    async fn look_up(&self, name: String) -> Result<(), Failure> {
        // Asking makes a broker create the topic, if it does that at all. Wait for it only once.
        let was_missing = matches!(self.topics().get(&name), Some(Err(_)));
        let mut pauses = CREATION_PAUSES.iter().filter(|_| !was_missing);
        let partitions = loop {
            let code = match self.partitions(&name).await? {
                Ok(count) => break Ok(count),
                Err(code) => code,
            };
            let being_created =
                matches!(code, Code::UnknownTopicOrPartition | Code::LeaderNotAvailable);
            match pauses.next().filter(|_| being_created) {
                Some(pause) => tokio::time::sleep(Duration::from_millis(*pause)).await,
                None => break Err(topic_rejection(&name, code).ok_or_else(|| self.failure(code))?),
            }
        };
        self.topics().learn(name, partitions);
        Ok(())
    }

    pub(super) async fn partitions(&self, name: &str) -> Result<Result<usize, Code>, Failure> {
        let name = name.to_owned();
        self.call(move |inner| {
            let metadata = inner.client().fetch_metadata(Some(&name), METADATA_TIMEOUT)?;
            Ok(
                match metadata
                    .topics()
                    .first()
                    .map(|topic| (topic.error(), topic.partitions().len()))
                {
                    Some((Some(error), _)) => Err(error.into()),
                    Some((None, count)) if count > 0 => Ok(count),
                    _ => Err(Code::LeaderNotAvailable),
                },
            )
        })
        .await
    }
}

pub(super) fn topic_rejection(name: &str, code: Code) -> Option<Rejection> {
    match code {
        Code::UnknownTopicOrPartition | Code::UnknownTopic => {
            Some(Rejection::passing(format!("topic {name:?} does not exist")))
        }
        Code::TopicAuthorizationFailed => {
            Some(Rejection::passing(format!("the Kafka user may not write to topic {name:?}")))
        }
        Code::InvalidTopic => {
            Some(Rejection::lasting(format!("the broker refuses the topic name {name:?}")))
        }
        _ => None,
    }
}
