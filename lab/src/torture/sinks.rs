//! The sinks that every relay runs, and the brokers that they write to.

/// Indexes of the brokers, and then of a relay's link to the database.
pub const REDIS: usize = 0;
pub const NATS: usize = 1;
pub const KAFKA: usize = 2;
pub const PUBSUB_REDIS: usize = 3;
pub const CORE_NATS: usize = 4;
pub const DATABASE: usize = 5;
pub const PARTITIONS: i32 = 3;

pub struct Sink {
    pub name: &'static str,
    pub kind: &'static str,
    pub broker: usize,
    pub exactly_once: bool,
}

/// Each sends envelopes to one topic of its name. The two that store nothing have brokers that are
/// never restarted, since a subscriber could not tell what those had taken.
pub const SINKS: [Sink; 6] = [
    Sink { name: "streams", kind: "redis-streams", broker: REDIS, exactly_once: true },
    Sink { name: "jetstream", kind: "jetstream", broker: NATS, exactly_once: true },
    Sink { name: "kafka", kind: "kafka", broker: KAFKA, exactly_once: false },
    Sink { name: "kafka-once", kind: "kafka", broker: KAFKA, exactly_once: true },
    Sink { name: "pubsub", kind: "redis-pubsub", broker: PUBSUB_REDIS, exactly_once: false },
    Sink { name: "nats", kind: "nats", broker: CORE_NATS, exactly_once: false },
];
