//! Which messages a sink takes, and the headers that it adds.

use std::collections::BTreeMap;

use pgcourier_sinks::Message;

use super::{ConfigError, Table};

#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    channels: Option<Vec<String>>,
    exclude: Vec<String>,
    types: Option<Vec<String>>,
    match_headers: BTreeMap<String, String>,
    add_headers: BTreeMap<String, String>,
}

impl Route {
    pub(super) fn read(table: &mut Table<'_>) -> Result<Self, ConfigError> {
        let mut selection = |key| match table.optional::<Vec<String>>(key)? {
            Some(patterns) if patterns.iter().all(String::is_empty) => {
                Err(table.error(key, "selects nothing", "remove it to select everything"))
            }
            patterns => Ok(patterns),
        };
        Ok(Self {
            channels: selection("channels")?,
            types: selection("types")?,
            exclude: table.optional("exclude")?.unwrap_or_default(),
            match_headers: table.optional("match_headers")?.unwrap_or_default(),
            add_headers: table.optional("add_headers")?.unwrap_or_default(),
        })
    }

    pub(crate) fn selects(&self, message: &Message) -> bool {
        let any =
            |patterns: &[String], text: &str| patterns.iter().any(|pattern| matches(pattern, text));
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

/// In a pattern, `*` stands for any text.
pub(crate) fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    inner
        .and_then(|inner| {
            middle.split('*').try_fold(inner, |text, part| Some(text.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn only_the_star_is_special() {
        assert!(
            matches("orders:*", "orders:") && matches("*", "a\nb") && matches("a*b*c", "a.b.b.c")
        );
        assert!(
            !matches("a*a", "a")
                && !matches("a?", "ab")
                && !matches("a*b*c", "acb")
                && !matches("a", "ab")
        );
    }
}
