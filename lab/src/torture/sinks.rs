//! The sinks that every relay runs, and the brokers that they write to.

/// Indexes into the list of brokers, and into each relay's proxies, where the database comes last.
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

/// Each sink sends envelopes to one topic, named after the sink. Redis pub/sub and core NATS store
/// nothing, so they have brokers of their own that are never restarted. After a restart, a
/// subscriber could not tell which messages the broker had accepted.
pub const SINKS: [Sink; 6] = [
    Sink { name: "streams", kind: "redis-streams", broker: REDIS, exactly_once: true },
    Sink { name: "jetstream", kind: "jetstream", broker: NATS, exactly_once: true },
    Sink { name: "kafka", kind: "kafka", broker: KAFKA, exactly_once: false },
    Sink { name: "kafka-once", kind: "kafka", broker: KAFKA, exactly_once: true },
    Sink { name: "pubsub", kind: "redis-pubsub", broker: PUBSUB_REDIS, exactly_once: false },
    Sink { name: "nats", kind: "nats", broker: CORE_NATS, exactly_once: false },
];
