//! Reading one table of the file strictly: a key that nobody asked for is an error.

use toml::de::{DeTable, DeValue};

use super::value::{Problem, Setting};
use crate::config::error::ConfigError;
use crate::config::suggest::{missing_key, suggest, unknown_key};

pub(super) struct Section<'a> {
    /// `None` if the file has no such table.
    entries: Option<&'a DeTable<'a>>,
    asked: Vec<&'a str>,
    /// How to write the header of a table within this one, for hints. `None` means by its key.
    example: Option<&'static str>,
    /// Whether this is a `[sinks.NAME]` or a `[captures.NAME]`, or is inside one.
    is_in_section: bool,
}

impl<'a> Section<'a> {
    pub(super) fn root(entries: &'a DeTable<'a>) -> Self {
        Self { entries: Some(entries), asked: Vec::new(), example: None, is_in_section: false }
    }

    fn value(&self, key: &str) -> Option<&'a DeValue<'a>> {
        Some(self.entries?.iter().find(|(name, _)| name.get_ref() == key)?.1.get_ref())
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub(super) fn is_single_value(&self, key: &str) -> bool {
        self.value(key).is_some_and(|value| !value.is_array() && !value.is_table())
    }

    /// The value of `key` if it is a `T`, without counting the key as asked for.
    pub(super) fn peek<T: Setting>(&self, key: &str) -> Option<T> {
        T::read(self.value(key)?).ok()
    }

    pub(super) fn keys(&self) -> Vec<&'a str> {
        self.entries.into_iter().flat_map(DeTable::keys).map(|key| key.get_ref().as_ref()).collect()
    }

    /// The keys that have been asked for so far, whether or not the table has them.
    pub(super) fn asked(&self) -> &[&'a str] {
        &self.asked
    }

    /// Allows `key` without reading it, so its variables need not be set.
    pub(super) fn ignore(&mut self, key: &'a str) {
        self.asked.push(key);
    }

    pub(super) fn optional<T: Setting>(&mut self, key: &'a str) -> Result<Option<T>, ConfigError> {
        self.asked.push(key);
        let value = self.value(key).map(T::read).transpose();
        value.map_err(|Problem(problem, hint)| ConfigError::at(key, problem, hint))
    }

    pub(super) fn required<T: Setting>(&mut self, key: &'a str) -> Result<T, ConfigError> {
        self.optional(key)?.ok_or_else(|| missing_key(key, &self.keys()))
    }

    /// A whole number. One that `T` cannot hold is read as `largest`, which then fails the key's
    /// range check with the same hint as any other number that is too large.
    pub(super) fn number<T: TryFrom<u64>>(
        &mut self,
        key: &'a str,
        largest: T,
    ) -> Result<Option<T>, ConfigError> {
        Ok(self.optional::<u64>(key)?.map(|number| number.try_into().unwrap_or(largest)))
    }

    pub(super) fn choice<T: Copy>(
        &mut self,
        key: &'a str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, ConfigError> {
        let Some(text) = self.optional::<String>(key)? else { return Ok(None) };
        let chosen =
            choices.iter().find(|(name, _)| *name == text).map(|(_, chosen)| Some(*chosen));
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        chosen.ok_or_else(|| ConfigError::at(key, "unknown value", suggest(&text, &names)))
    }

    /// Reads the table at `key`, which counts as empty if it is absent. Then refuses any key that
    /// `read` did not ask for.
    pub(super) fn table<T>(
        &mut self,
        key: &'a str,
        read: impl FnOnce(&mut Self) -> Result<T, ConfigError>,
    ) -> Result<T, ConfigError> {
        self.asked.push(key);
        let example = self.example.or(match key {
            "sinks" => Some("sinks.NAME"),
            "captures" => Some("captures.NAME"),
            _ => None,
        });
        let entries = match self.value(key) {
            Some(DeValue::Table(entries)) => Some(entries),
            Some(_) => {
                let hint = match self.is_in_section {
                    true => format!("write {key} = {{ name = \"value\" }}"),
                    false => format!("write [{}] with its keys below", example.unwrap_or(key)),
                };
                return Err(ConfigError::at(key, "not a table", hint));
            }
            None => None,
        };
        let mut table =
            Self { entries, asked: Vec::new(), example, is_in_section: self.example.is_some() };
        let value = read(&mut table).and_then(|value| table.finish().map(|()| value));
        value.map_err(|error| error.under(key))
    }

    pub(super) fn finish(self) -> Result<(), ConfigError> {
        let unknown = self.keys().into_iter().find(|key| !self.asked.contains(key));
        unknown.map_or(Ok(()), |key| Err(unknown_key(key, &self.asked)))
    }
}
