//! Finding each message's topic and partition.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::producer::Producer;
use super::topics::{self, Address, Lookup, Topic, topic_rejection};
use crate::{Failure, Message, Rejection};

/// Milliseconds to wait before each new metadata request for a topic that the broker may be
/// creating.
const CREATION_PAUSES: [u64; 5] = [50, 100, 200, 400, 800];

/// The order in which to queue `messages`, as indexes: grouped by partition, with each channel
/// still in order.
///
/// librdkafka sends a request for each partition as soon as it can. Queueing in this order gives
/// fewer and larger requests, and keeps a partition's records close together in memory.
pub(super) fn by_partition(
    messages: &[Message],
    addresses: &[Result<Address, Rejection>],
) -> Vec<usize> {
    // If a channel goes to several partitions, group all of it under the first, to keep its order.
    let mut first = HashMap::with_capacity(messages.len());
    let places = messages.iter().zip(addresses).map(|(message, address)| {
        let place = address.as_ref().ok().map(|to| (Arc::as_ptr(&to.topic), to.partition));
        *first.entry(&message.channel).or_insert(place)
    });
    let mut order: Vec<_> = places.zip(0..).collect();
    order.sort_unstable();
    order.into_iter().map(|(_, index)| index).collect()
}

/// Each message's address, or why it has none.
pub(super) async fn route(
    producer: &Producer,
    messages: &[Message],
) -> Result<Vec<Result<Address, Rejection>>, Failure> {
    let settings = &producer.cluster.settings;
    let names: Vec<_> = messages.iter().map(|message| settings.topic.render(message)).collect();
    let mut distinct = BTreeSet::new();
    distinct.extend(names.iter().flatten());
    let lookups: Vec<_> = distinct
        .into_iter()
        .map(|name| async move { Ok((name, topic(producer, name).await?)) })
        .collect();
    let topics: BTreeMap<_, _> =
        futures_util::stream::iter(lookups).buffer_unordered(16).try_collect().await?;
    let address = |(message, name): (&Message, &Result<String, Rejection>)| {
        let name = name.as_ref().map_err(Clone::clone)?;
        let (key, topic) = (settings.record_key.render(message)?, topics[name].clone()?);
        Ok(Address { partition: topic.partition_for(key.as_bytes()), topic, key })
    };
    Ok(messages.iter().zip(&names).map(address).collect())
}

async fn topic(producer: &Producer, name: &str) -> Result<Lookup, Failure> {
    if name == producer.cluster.settings.cursor_topic {
        let reason = format!("topic {name:?} is for the relay's cursors");
        return Ok(Err(Rejection::permanent(reason)));
    }
    if !topics::is_legal(name) {
        let reason = format!("{name:?} is not a Kafka topic: {}", topics::NAME_RULE);
        return Ok(Err(Rejection::permanent(reason)));
    }
    let known = producer.topics().get(name);
    let found = match known {
        Some((found, true)) => return Ok(found),
        // A metadata request makes the broker create the topic, if automatic creation is on. Wait
        // for that the first time only, not for a topic that is already known to be missing.
        Some((Err(_), false)) => look_up(producer, name, &[]).await?,
        _ => look_up(producer, name, &CREATION_PAUSES).await?,
    };
    producer.topics().insert(name, found.clone());
    Ok(found)
}

async fn look_up(producer: &Producer, name: &str, pauses: &[u64]) -> Result<Lookup, Failure> {
    let mut pauses = pauses.iter();
    loop {
        let code = match producer.partitions(name).await? {
            Ok(count) => return Ok(Ok(Topic::new(name, count))),
            Err(code) => code,
        };
        let being_created =
            matches!(code, Code::UnknownTopicOrPartition | Code::LeaderNotAvailable);
        match pauses.next().filter(|_| being_created) {
            Some(pause) => tokio::time::sleep(Duration::from_millis(*pause)).await,
            None => {
                return topic_rejection(name, code).map(Err).ok_or_else(|| producer.failure(code));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_come_together_but_no_channel_is_reordered() {
        let topic = Topic::new("t", 2);
        let (messages, addresses): (Vec<_>, Vec<_>) =
            [("a", 1), ("b", 0), ("a", 0), ("c", 1), ("b", 0)]
                .into_iter()
                .map(|(channel, partition)| {
                    let address = Address { topic: topic.clone(), partition, key: String::new() };
                    (Message { channel: channel.into(), ..Message::default() }, Ok(address))
                })
                .unzip();
        assert_eq!(by_partition(&messages, &addresses), [1, 4, 0, 2, 3]);
    }
}
