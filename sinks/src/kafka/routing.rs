//! Finding each message's topic and partition.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt};

use super::cluster::Cluster;
use super::layout::Layout;
use super::producer::{Producer, TOPIC_LIMIT, record_size, too_large};
use super::record;
use super::topics::{self, Address, Topic};
use crate::{Failure, Message, Rejection};

/// A topic as the producer and the sink's directory both know it, or why it cannot be written to.
type Route = Result<(Arc<Topic>, Layout), Rejection>;

/// The order in which to queue `messages`, as indexes: grouped by partition, with each channel
/// still in order.
///
/// librdkafka sends a request for each partition as soon as it can. Queueing in this order gives
/// fewer and larger requests, and keeps a partition's records close together in memory.
pub(super) fn by_partition(
    messages: &[impl Borrow<Message>],
    addresses: &[Result<Address, Rejection>],
) -> Vec<usize> {
    // If a channel goes to several partitions, group all of it under the first, to keep its order.
    let mut first = HashMap::with_capacity(messages.len());
    let places = messages.iter().zip(addresses).map(|(message, address)| {
        let place = address.as_ref().ok().map(|to| (Arc::as_ptr(&to.topic), to.partition));
        let message: &Message = message.borrow();
        *first.entry(&message.channel).or_insert(place)
    });
    let mut order: Vec<_> = places.zip(0..).collect();
    order.sort_unstable();
    order.into_iter().map(|(_, index)| index).collect()
}

/// Each message's address, or why it has none.
pub(super) async fn route(
    producer: &Producer,
    messages: &[impl Borrow<Message> + Sync],
) -> Result<Vec<Result<Address, Rejection>>, Failure> {
    let (settings, lookups) = (&producer.cluster.settings, &producer.cluster.lookups);
    let names = Vec::from_iter(messages.iter().map(|it| settings.topic.render(it.borrow())));
    let mut distinct = BTreeSet::new();
    distinct.extend(names.iter().flatten().map(String::as_str));
    let routes = routes(producer, distinct).await?;
    let address = |message: &Message, name: &Result<String, Rejection>| {
        let name = name.as_deref().map_err(Clone::clone)?;
        let key = record::key(settings, message)?;
        let (topic, layout) = routes[name].as_ref().map_err(Clone::clone)?;
        // Without a key, the channel keeps its messages on one partition, and so in order.
        let partition = topic.partition_for(key.as_deref().unwrap_or(message.channel.as_bytes()));
        match layout.outage(name, partition) {
            Some(outage) => Err(lookups.doubt(name, partition).unwrap_or(outage)),
            None => Ok(Address { topic: topic.clone(), partition, key }),
        }
    };
    let mut addresses =
        Vec::from_iter(messages.iter().zip(&names).map(|(it, name)| address(it.borrow(), name)));
    for topic in producer.cluster.size_limits.topics_to_check() {
        if routes.contains_key(&*topic) {
            reject_oversized(&producer.cluster, &topic, messages, &mut addresses).await;
        }
    }
    Ok(addresses)
}

/// Takes away the address of each message that is too large for `topic`.
async fn reject_oversized(
    cluster: &Cluster,
    topic: &str,
    messages: &[impl Borrow<Message> + Sync],
    addresses: &mut [Result<Address, Rejection>],
) {
    let sizes = Vec::from_iter(messages.iter().zip(&*addresses).map(|(message, to)| match to {
        Ok(to) if to.topic.name == topic => record_size(&cluster.settings, to, message.borrow()),
        _ => 0,
    }));
    let largest = sizes.iter().copied().max().unwrap_or(0);
    if let Some(limit) = cluster.size_limits.check(cluster, topic, largest).await {
        for (address, size) in addresses.iter_mut().zip(sizes).filter(|(_, size)| *size > limit) {
            *address = Err(too_large(size, TOPIC_LIMIT));
        }
    }
}

async fn routes<'a>(
    producer: &Producer,
    names: BTreeSet<&'a str>,
) -> Result<BTreeMap<&'a str, Route>, Failure> {
    let (mut routes, mut legal, mut new) = (BTreeMap::new(), Vec::new(), Vec::new());
    for name in names {
        match name_problem(name, &producer.cluster.settings.cursor_topic) {
            Some(reason) => _ = routes.insert(name, Err(Rejection::permanent(reason))),
            None => legal.push(name),
        }
    }
    let found = producer.cluster.lookups.resolve(&legal).await;
    for (name, found) in legal.into_iter().zip(found.map_err(|cause| producer.failure(cause))?) {
        let known = found
            .map(|layout| Some((producer.topics().get(name, layout.partitions.len())?, layout)));
        match known.transpose() {
            Some(route) => _ = routes.insert(name, route),
            None => {
                new.push(async move { Ok::<_, Failure>((name, introduce(producer, name).await?)) })
            }
        }
    }
    let introduced = futures_util::stream::iter(new).buffer_unordered(16);
    routes.extend(introduced.try_collect::<Vec<_>>().await?);
    Ok(routes)
}

fn name_problem(name: &str, cursor_topic: &str) -> Option<String> {
    if name == cursor_topic {
        return Some(format!("topic {name:?} is for the relay's cursors"));
    }
    (!topics::is_legal(name))
        .then(|| format!("{name:?} is not a Kafka topic: {}", topics::NAME_RULE))
}

/// Has the producer fetch topic `name` itself, since librdkafka sends only to partitions that it has
/// seen. The answer may be newer than the directory's, so that gets it too.
async fn introduce(producer: &Producer, name: &str) -> Result<Route, Failure> {
    let asked = Instant::now();
    let answer = producer.look_up(name).await?;
    let seen = answer.as_ref().map_or(0, |partitions| partitions.len());
    let mut directory = producer.cluster.lookups.directory();
    directory.record(name, asked, answer);
    Ok(directory.get(name, Instant::now()).and_then(|layout| match layout.partitions.len() {
        count if count <= seen => Ok((producer.topics().insert(name, count), layout)),
        _ => Err(Rejection::unavailable(format!("the brokers disagree about topic {name:?}"))),
    }))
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
                    let address = Address { topic: topic.clone(), partition, key: None };
                    (Message { channel: channel.into(), ..Message::default() }, Ok(address))
                })
                .unzip();
        assert_eq!(by_partition(&messages, &addresses), [1, 4, 0, 2, 3]);
    }
}
