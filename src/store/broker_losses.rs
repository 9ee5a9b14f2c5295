//! What brokers have lost.
