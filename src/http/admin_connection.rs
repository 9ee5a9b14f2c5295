//! The database connection for the status and the dead letters. Reads of channels use another one,
//! so that they cannot delay an operator.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::error::ApiError;
use crate::postgres::{Client, Connector, Schema, Target, explain};

/// A connection to the primary, opened when first needed and again after it has closed.
pub(super) struct AdminConnection {
    target: Target,
    schema: Schema,
    current: Mutex<Option<Arc<Client>>>,
}

impl AdminConnection {
    pub(super) fn new(target: Target, schema: Schema) -> Self {
        Self { target, schema, current: Mutex::default() }
    }

    pub(super) async fn client(&self) -> Result<Arc<Client>, ApiError> {
        let mut current = self.current.lock().await;
        if let Some(client) = current.as_ref().filter(|client| !client.raw.is_closed()) {
            return Ok(client.clone());
        }
        let found = Connector::find_primary(&self.target, &self.schema).await;
        let (_, client) = found.map_err(|error| ApiError::unavailable(explain(&error)))?;
        Ok(current.insert(Arc::new(client)).clone())
    }
}
