//! `[captures.NAME]`, as data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::error::ConfigError;
use super::secret::Secret;
use super::suggest::unknown_key;

/// The columns of an outbox table, by the names that Debezium gives them.
pub(crate) const OUTBOX_ROLES: [&str; 5] =
    ["id", "aggregatetype", "aggregateid", "type", "payload"];

/// `[captures.NAME]`: tables to capture, and how.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CaptureConfig {
    /// 1 to 64 letters, digits, `_` and `-`.
    pub name: String,
    /// Patterns of `schema.table`, in which `*` matches any text. One without a dot is in `public`.
    pub tables: Vec<String>,
    /// Patterns of the tables to leave out.
    pub except: Vec<String>,
    /// How changes are captured.
    pub via: Via,
    /// Whether to publish the rows that each table already has, once.
    pub backfill: bool,
    /// Whether the tables are outboxes.
    pub outbox: bool,
    /// An outbox's columns by their roles, such as `aggregateid`, where they have other names.
    pub columns: BTreeMap<String, String>,
    /// Further headers of an outbox's messages, each with the column that it comes from.
    pub headers: BTreeMap<String, String>,
    /// The only columns to publish. `None` is all of them.
    pub include: Option<Vec<String>>,
    /// Columns to leave out.
    pub exclude: Vec<String>,
    /// Columns whose values are replaced.
    pub mask: BTreeMap<String, Mask>,
    /// The key for [`Mask::Hash`].
    pub mask_key: Option<Secret>,
    /// Whether the stream stores large batches as text, as with `store = "text"`.
    pub stores_text: bool,
}

/// How a table's changes are captured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Via {
    /// By a trigger.
    #[default]
    Trigger,
    /// From the WAL.
    Logical,
}

/// What takes the place of a private column's value. A null stays null.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mask {
    /// The HMAC-SHA256 of its text, in hexadecimal.
    Hash,
    /// A null.
    Null,
    /// Eight asterisks.
    Redact,
}

impl Via {
    pub(crate) const NAMES: &[(&str, Self)] =
        &[("trigger", Self::Trigger), ("logical", Self::Logical)];

    pub(crate) fn name(self) -> &'static str {
        if self == Self::Logical { "logical" } else { "trigger" }
    }
}

impl Mask {
    pub(crate) const NAMES: &[(&str, Self)] =
        &[("hash", Self::Hash), ("null", Self::Null), ("redact", Self::Redact)];
}

impl CaptureConfig {
    /// Captures all columns of these tables by trigger, without a backfill.
    pub fn new(
        name: impl Into<String>,
        tables: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            name: name.into(),
            tables: tables.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        super::range::check_name(&self.name)?;
        let refuse = |key, problem: &str, hint: &str| Err(ConfigError::at(key, problem, hint));
        let lists = [
            ("tables", Some(&self.tables)),
            ("except", Some(&self.except)),
            ("include", self.include.as_ref()),
            ("exclude", Some(&self.exclude)),
        ];
        for (key, list) in lists {
            if list
                .is_some_and(|list| list.iter().any(|name| name.is_empty() || name.contains('\0')))
            {
                return refuse(key, "a name is empty or has a null character", "remove it");
            }
            if list.is_some_and(Vec::is_empty) && matches!(key, "tables" | "include") {
                return refuse(key, "selects nothing", "list at least one");
            }
        }
        if self.include.is_some() && !self.exclude.is_empty() {
            return refuse(
                "exclude",
                "include already says which columns are published",
                "remove one of them",
            );
        }
        let private = [
            ("include", self.include.is_some()),
            ("exclude", !self.exclude.is_empty()),
            ("mask", !self.mask.is_empty()),
        ];
        if let Some((key, _)) = private.iter().find(|(_, is_set)| *is_set && self.outbox) {
            return refuse(key, "an outbox's columns cannot be left out or masked", "remove it");
        }
        let of_outbox = [("columns", &self.columns), ("headers", &self.headers)];
        if let Some((key, _)) =
            of_outbox.iter().find(|(_, names)| !names.is_empty() && !self.outbox)
        {
            return refuse(key, "only an outbox has this", "add outbox = true");
        }
        if let Some(role) = self.columns.keys().find(|role| !OUTBOX_ROLES.contains(&role.as_str()))
        {
            return Err(unknown_key(role, &OUTBOX_ROLES).under("columns"));
        }
        let has_key = self.mask_key.as_ref().is_some_and(|key| !key.expose().is_empty());
        if self.mask.values().any(|mask| *mask == Mask::Hash) && !has_key {
            return refuse(
                "mask_key",
                "a hash needs a key",
                "add mask_key = \"${MASK_KEY}\", with a long random secret",
            );
        }
        Ok(())
    }
}
