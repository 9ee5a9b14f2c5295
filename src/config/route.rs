//! Which messages a sink takes, and the headers that it adds.

use std::collections::BTreeMap;

use pgcourier_sinks::Message;

use super::{ConfigError, Pattern, Table};

#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    channels: Option<Vec<Pattern>>,
    exclude: Vec<Pattern>,
    types: Option<Vec<Pattern>>,
    match_headers: BTreeMap<String, String>,
    add_headers: BTreeMap<String, String>,
}

impl Route {
    pub(super) fn read(table: &mut Table<'_>) -> Result<Self, ConfigError> {
        let compile = |texts: Vec<String>| texts.iter().map(|text| Pattern::new(text)).collect();
        let mut selection = |key| match table.optional::<Vec<String>>(key)? {
            Some(patterns) if patterns.iter().all(String::is_empty) => {
                Err(table.error(key, "selects nothing", "remove it to select everything"))
            }
            patterns => Ok(patterns.map(compile)),
        };
        Ok(Self {
            channels: selection("channels")?,
            types: selection("types")?,
            exclude: table.optional("exclude")?.map(compile).unwrap_or_default(),
            match_headers: table.optional("match_headers")?.unwrap_or_default(),
            add_headers: table.optional("add_headers")?.unwrap_or_default(),
        })
    }

    pub(crate) fn selects(&self, message: &Message) -> bool {
        let any =
            |patterns: &[Pattern], text: &str| patterns.iter().any(|pattern| pattern.matches(text));
        self.channels.as_ref().is_none_or(|patterns| any(patterns, &message.channel))
            && !any(&self.exclude, &message.channel)
            && self.types.as_ref().is_none_or(|patterns| {
                message.kind.as_ref().is_some_and(|kind| any(patterns, kind))
            })
            && self
                .match_headers
                .iter()
                .all(|(name, value)| message.headers.get(name) == Some(value))
    }

    /// The operator's headers replace a publisher's of the same name.
    pub(crate) fn decorate(&self, message: &mut Message) {
        message
            .headers
            .extend(self.add_headers.iter().map(|(name, value)| (name.clone(), value.clone())));
    }
}
