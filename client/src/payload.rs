//! What a message carries.

use std::collections::BTreeMap;

use crate::json::Json;

/// A message's headers.
pub type Headers = BTreeMap<String, String>;

/// A message's payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Data {
    /// Stored as `jsonb`.
    Json(Json),
    /// Stored as `bytea`.
    Bytes(Vec<u8>),
}

impl<T: Into<Json>> From<T> for Data {
    fn from(json: T) -> Self {
        Self::Json(json.into())
    }
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}
