//! Retrying with backoff, and logging a failure when it starts and ends rather than at every attempt.
//!
//! The code is in the client crate, whose subscriptions use it too.

pub(crate) use pgcourier_client::internal::{Alarm, Retry};
