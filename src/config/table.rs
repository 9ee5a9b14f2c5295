//! Reading one table strictly: a key that nobody asked for is an error.

use std::ops::{Range, RangeInclusive};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::document::{ConfigError, Document};
use super::value::{Problem, Quantity, Setting, closest, suggest};

/// One table of the configuration file.
pub struct Table<'a> {
    document: &'a Document,
    /// The dotted path, ending in a dot unless empty.
    prefix: String,
    span: Option<Range<usize>>,
    entries: Option<&'a DeTable<'a>>,
    asked: Vec<&'a str>,
}

impl<'a> Table<'a> {
    pub(super) fn root(document: &'a Document, entries: &'a DeTable<'a>) -> Self {
        Self {
            document,
            prefix: String::new(),
            span: None,
            entries: Some(entries),
            asked: Vec::new(),
        }
    }

    /// The value of `key` as text, with environment variables filled in.
    pub fn text(&mut self, key: &'a str) -> Result<Option<String>, ConfigError> {
        self.optional(key)
    }

    /// Like [`text`](Self::text), for a key that must be there.
    pub fn required_text(&mut self, key: &'a str) -> Result<String, ConfigError> {
        self.required(key)
    }

    /// An error that points at `key`. Neither text may quote a secret.
    pub fn error(
        &self,
        key: &str,
        problem: impl AsRef<str>,
        hint: impl Into<String>,
    ) -> ConfigError {
        let span = self.entry(key).map(|(span, _)| span).or(self.span.clone());
        self.document.error(span, format!("{}{key}: {}", self.prefix, problem.as_ref()), hint)
    }

    fn entry(&self, key: &str) -> Option<(Range<usize>, &'a DeValue<'a>)> {
        let (name, value) = self.entries?.iter().find(|(name, _)| name.get_ref() == key)?;
        Some((name.span(), Spanned::get_ref(value)))
    }

    pub(super) fn keys(&self) -> Vec<&'a str> {
        self.entries.into_iter().flat_map(DeTable::keys).map(|key| key.get_ref().as_ref()).collect()
    }

    /// The value of `key`, if it is a `T`, without making the key a known one.
    pub(super) fn peek<T: Setting>(&self, key: &str) -> Option<T> {
        T::read(self.entry(key)?.1).ok()
    }

    pub(super) fn ignore(&mut self, key: &'a str) {
        self.asked.push(key);
    }

    pub(super) fn optional<T: Setting>(&mut self, key: &'a str) -> Result<Option<T>, ConfigError> {
        self.asked.push(key);
        let value = self.entry(key).map(|(_, value)| T::read(value)).transpose();
        value.map_err(|Problem(problem, hint)| self.error(key, problem, hint))
    }

    pub(super) fn required<T: Setting>(&mut self, key: &'a str) -> Result<T, ConfigError> {
        self.optional(key)?.ok_or_else(|| {
            match self
                .keys()
                .into_iter()
                .find(|found| *found != "types" && closest(found, &[key]).is_some())
            {
                Some(misspelt) => self.unknown(misspelt),
                None => self.error(key, "missing", format!("add {key} = \"…\"")),
            }
        })
    }

    pub(super) fn within<T: Quantity>(
        &mut self,
        key: &'a str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ConfigError> {
        match self.optional(key)? {
            Some(value) if !range.contains(&value) => {
                let hint = format!("use {} to {}", range.start().show(), range.end().show());
                Err(self.error(key, "out of range", hint))
            }
            value => Ok(value),
        }
    }

    pub(super) fn choice<T: Copy>(
        &mut self,
        key: &'a str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, ConfigError> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        let chosen =
            choices.iter().find(|(name, _)| *name == text).map(|(_, chosen)| Some(*chosen));
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        chosen.ok_or_else(|| self.error(key, "unknown value", suggest(&text, &names)))
    }

    /// Reads the table at `key`, empty if absent, and then refuses what `read` did not ask for.
    pub(super) fn section<T>(
        &mut self,
        key: &'a str,
        read: impl FnOnce(&mut Table<'a>) -> Result<T, ConfigError>,
    ) -> Result<T, ConfigError> {
        self.asked.push(key);
        let prefix = format!("{}{key}.", self.prefix);
        let (span, entries) = match self.entry(key) {
            Some((span, DeValue::Table(entries))) => (Some(span), Some(entries)),
            Some(_) => {
                let example = if prefix.starts_with("sinks.") { "sinks.NAME" } else { key };
                return Err(self.error(
                    key,
                    "not a table",
                    format!("write [{example}] with its keys below"),
                ));
            }
            None => (None, None),
        };
        let mut table = Self { document: self.document, prefix, span, entries, asked: Vec::new() };
        let value = read(&mut table)?;
        table.finish().map(|()| value)
    }

    pub(super) fn finish(self) -> Result<(), ConfigError> {
        let unknown = self.keys().into_iter().find(|key| !self.asked.contains(key));
        unknown.map_or(Ok(()), |key| Err(self.unknown(key)))
    }

    fn unknown(&self, key: &str) -> ConfigError {
        self.error(key, "unknown key", suggest(key, &self.asked))
    }
}
