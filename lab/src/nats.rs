//! NATS servers.
