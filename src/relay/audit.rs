//! Asking each sink whether its broker has lost messages.

use std::sync::Arc;

use crate::postgres::Pool;
use crate::registry::BuiltSink;

/// Runs for as long as the database session does.
pub(super) async fn run(_pool: Arc<Pool>, _sinks: Vec<BuiltSink>) {}
