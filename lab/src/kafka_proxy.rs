//! A proxy that understands Kafka requests.
