//! A JSON payload. It is kept as text, because `jsonb` allows longer numbers and deeper nesting than
//! a [`Value`] does.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

/// A JSON document, as text. Two are equal if their texts are equal or parse to equal values.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Json(Box<RawValue>);

impl Json {
    /// The text, with every digit that was published. The store may have changed the whitespace
    /// and the order of keys.
    pub fn text(&self) -> &str {
        self.0.get()
    }

    /// Deserializes it into your own type, or into a [`Value`].
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.text())
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        let values = || self.parse::<Value>().ok().zip(other.parse::<Value>().ok());
        self.text() == other.text() || values().is_some_and(|(one, other)| one == other)
    }
}

impl Eq for Json {}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self(to_raw_value(&value).expect("a Value has only strings for keys"))
    }
}

impl From<Box<RawValue>> for Json {
    fn from(text: Box<RawValue>) -> Self {
        Self(text)
    }
}
