//! What each of Kafka's error codes says about the record that it was given for.

use rdkafka::error::RDKafkaErrorCode as Code;

use super::reports::UNCONFIRMED;
use crate::Rejection;

/// The rejection for a record to topic `name`, unless `code` is about the producer or the connection.
pub(super) fn rejection(name: &str, code: Code) -> Option<Rejection> {
    let refuses = || format!("topic {name:?} refuses the record: {code}");
    Some(match code {
        Code::TopicAuthorizationFailed => {
            Rejection::transient(format!("the Kafka user may not write to topic {name:?}"))
        }
        Code::InvalidTopic => {
            Rejection::permanent(format!("the broker refuses the topic name {name:?}"))
        }
        Code::InvalidTimestamp => Rejection::transient(format!(
            "{}; check the topic's message.timestamp settings and the relay's clock",
            refuses()
        )),
        // librdkafka gives this code whenever the broker names several records of a batch, even if
        // it is their timestamps that are invalid.
        Code::InvalidRecord => Rejection::transient(format!(
            "{}; check the topic's schema validation and message.timestamp settings",
            refuses()
        )),
        // Only a lookup can tell whether the topic is gone, or has not reached this broker yet.
        Code::UnknownTopic
        | Code::UnknownPartition
        | Code::UnknownTopicOrPartition
        | Code::UnknownTopicId
        | Code::InconsistentTopicId
        | Code::LeaderNotAvailable
        | Code::NotLeaderForPartition
        | Code::FencedLeaderEpoch
        | Code::UnknownLeaderEpoch
        | Code::BrokerNotAvailable
        | Code::ReplicaNotAvailable
        | Code::NotEnoughReplicas
        | Code::NotEnoughReplicasAfterAppend
        | Code::KafkaStorageError
        | Code::ThrottlingQuotaExceeded => {
            Rejection::unavailable(format!("topic {name:?} is unavailable: {code}"))
        }
        Code::RequestTimedOut
        | Code::NetworkException
        | Code::ClusterAuthorizationFailed
        | Code::SaslAuthenticationFailed
        | Code::OutOfOrderSequenceNumber
        | Code::DuplicateSequenceNumber
        | Code::UnknownProducerId
        | Code::InvalidProducerEpoch
        | Code::InvalidProducerIdMapping
        | Code::ProducerFenced
        | Code::CoordinatorLoadInProgress
        | Code::CoordinatorNotAvailable
        | Code::NotCoordinator
        | Code::ConcurrentTransactions
        | Code::InvalidTransactionalState
        | Code::TransactionAbortable
        | Code::TransactionCoordinatorFenced
        | Code::TransactionalIdAuthorizationFailed => return None,
        // The codes below this one are librdkafka's own. No broker has answered with them.
        _ if (code as i32) < Code::Unknown as i32 => return None,
        _ => Rejection::unexplained(refuses()),
    })
}

/// Whether `code` says only that the record failed because another one did.
pub(super) fn is_caused_by_another(code: Code) -> bool {
    matches!(
        code,
        Code::InvalidDifferentRecord
            | Code::PurgeQueue
            | Code::PurgeInflight
            | Code::GaplessGuarantee
            | Code::Fatal
            | UNCONFIRMED
    )
}
