//! The settings of a topic that decide whether the sink may write to it.

use rdkafka::admin::ConfigResource;

use super::admin::setting;

/// A broker checks a transaction marker's timestamp a moment after it has set it.
const MIN_TIMESTAMP_AGE_MS: i64 = 100;

/// The default stands for settings that could not be read.
#[derive(Clone, Copy, Default)]
pub(super) struct TopicSettings {
    pub(super) were_read: bool,
    /// The topic's `min.insync.replicas`.
    pub(super) min_in_sync: Option<usize>,
    /// Whether the topic allows so little age in a timestamp that it can refuse the marker that ends
    /// a transaction. The coordinator does not send a refused marker again, and until it restarts,
    /// nobody can use that transactional id. So such a topic must never be part of a transaction.
    pub(super) may_refuse_markers: bool,
}

impl TopicSettings {
    pub(super) fn read(topic: &ConfigResource) -> Self {
        let max_age = setting::<i64>(topic, "message.timestamp.before.max.ms")
            .or_else(|| setting(topic, "message.timestamp.difference.max.ms"));
        let checks_timestamps =
            setting::<String>(topic, "message.timestamp.type").is_some_and(|it| it == "CreateTime");
        Self {
            were_read: true,
            min_in_sync: setting(topic, "min.insync.replicas"),
            may_refuse_markers: checks_timestamps
                && max_age.is_some_and(|age| age < MIN_TIMESTAMP_AGE_MS),
        }
    }

    /// Why topic `name` must be kept out of transactions, if it must.
    pub(super) fn transaction_problem(&self, name: &str) -> Option<String> {
        self.may_refuse_markers.then(|| {
            format!(
                "topic {name:?} could refuse the marker that ends a transaction; raise its \
                 message.timestamp.before.max.ms to at least {MIN_TIMESTAMP_AGE_MS}"
            )
        })
    }
}
