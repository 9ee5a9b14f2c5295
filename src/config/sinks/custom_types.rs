//! The functions that a program registers to build its own types of sink.

use std::collections::BTreeMap;
use std::sync::Arc;

use pgcourier_sinks::{OnceSink, Sink};

use super::custom::Table;
use super::kind::SinkKind;
use crate::config::error::ConfigError;
use crate::config::suggest::suggest;

type Build<S> = Arc<dyn Fn(&mut Table<'_>) -> Result<Arc<S>, ConfigError> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Factory {
    AtLeastOnce(Build<dyn Sink>),
    ExactlyOnce(Build<dyn OnceSink>),
}

/// Factories by the name of their type.
#[derive(Clone, Default)]
pub(crate) struct CustomTypes(BTreeMap<String, Factory>);

impl CustomTypes {
    pub(crate) fn insert(&mut self, name: &str, factory: Factory) {
        self.0.insert(name.into(), factory);
    }

    /// Where both have a type of the same name, `other`'s replaces this one's.
    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// The error suggests a built-in or custom type with a similar name.
    pub(crate) fn get(&self, name: &str) -> Result<&Factory, ConfigError> {
        self.0.get(name).ok_or_else(|| {
            let custom = self.0.keys().map(String::as_str);
            let known = Vec::from_iter(SinkKind::BUILT_IN.into_iter().chain(custom));
            ConfigError::at("type", "unknown type of sink", suggest(name, &known))
        })
    }
}

/// Factories are code, not settings, so they never make two configurations differ.
impl PartialEq for CustomTypes {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl std::fmt::Debug for CustomTypes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
