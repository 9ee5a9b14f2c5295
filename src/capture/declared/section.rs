//! A section's settings, as the database stores them.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::{CaptureConfig, Mask, Pattern, Via};
use crate::postgres::{Client, Fatal, is_denied};
use crate::store::admin::captures::{self, ColumnOptions};
use crate::store::admin::sections::{self, Candidate, StoredSection};

#[derive(PartialEq, Deserialize, Serialize)]
pub(crate) struct Settings {
    pub(crate) tables: Vec<String>,
    except: Vec<String>,
    pub(crate) via: Via,
    /// The SQL function `awaits_backfill` reads this too.
    pub(crate) backfill: bool,
    pub(crate) stores_text: bool,
    pub(crate) options: ColumnOptions,
}

pub(crate) struct Section {
    pub(crate) name: String,
    pub(crate) settings: Settings,
    pub(crate) declared_at: Timestamp,
    /// For each of `settings.tables`.
    pub(super) tables: Vec<Pattern>,
    except: Vec<Pattern>,
}

/// How a section selects a table. One that names it takes precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Match {
    ByPattern,
    ByName,
}

/// `pattern` with its schema, and without the double quotes that SQL would need.
fn qualified(pattern: &str) -> String {
    let pattern = pattern.trim().replace('"', "");
    if pattern.contains('.') { pattern } else { format!("public.{pattern}") }
}

impl Section {
    fn new(name: &str, settings: Settings, declared_at: Timestamp) -> Self {
        let compile =
            |patterns: &[String]| patterns.iter().map(|pattern| Pattern::new(pattern)).collect();
        Self {
            name: name.into(),
            tables: compile(&settings.tables),
            except: compile(&settings.except),
            settings,
            declared_at,
        }
    }

    /// `mask_key` is the id of the section's key, if that is stored.
    pub(crate) fn from_config(config: &CaptureConfig, mask_key: Option<i32>) -> Self {
        let qualify =
            |patterns: &[String]| patterns.iter().map(|pattern| qualified(pattern)).collect();
        let options = ColumnOptions {
            outbox: config.outbox.then(|| config.columns.clone()),
            headers: config.headers.clone(),
            exclude: config.exclude.iter().cloned().collect(),
            include: config.include.as_ref().map(|names| names.iter().cloned().collect()),
            mask: config.mask.clone(),
            mask_key,
        };
        let CaptureConfig { via, backfill, stores_text, .. } = *config;
        let settings = Settings {
            tables: qualify(&config.tables),
            except: qualify(&config.except),
            via,
            backfill,
            stores_text,
            options,
        };
        Self::new(&config.name, settings, Timestamp::MAX)
    }

    pub(super) fn from_stored(stored: &StoredSection) -> Result<Self> {
        let settings = Settings::deserialize(&stored.settings);
        let settings = settings
            .with_context(|| format!("the stored copy of [captures.{}] is invalid", stored.name))?;
        Ok(Self::new(&stored.name, settings, stored.declared_at))
    }

    /// `name` is `schema.table`.
    pub(super) fn matches(&self, name: &str) -> Option<Match> {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(name));
        match any(&self.tables) && !any(&self.except) {
            true if self.settings.tables.iter().any(|table| table == name) => Some(Match::ByName),
            true => Some(Match::ByPattern),
            false => None,
        }
    }

    pub(super) fn selects(&self, table: &Candidate) -> Option<Match> {
        self.matches(&table.name).filter(|how| *how == Match::ByName || !table.needs_naming)
    }
}

/// The key that a section hashes with, if it hashes.
pub(crate) fn mask_key(config: &CaptureConfig) -> Option<&str> {
    let key =
        config.mask_key.as_ref().filter(|_| config.mask.values().any(|mask| *mask == Mask::Hash));
    key.map(|key| key.expose())
}

/// Stores the sections that the database lacks, and with `replace` those that it has with other settings.
pub(crate) async fn store(client: &Client, configs: &[CaptureConfig], replace: bool) -> Result<()> {
    let stored = sections::stored(client).await?;
    for config in configs {
        let old = stored.iter().find(|old| old.name == config.name);
        if old.is_some() && !replace {
            continue;
        }
        match store_one(client, config, old.and_then(|old| Section::from_stored(old).ok())).await {
            Err(error) if is_denied(&error) => bail!(Fatal::new(
                format!(
                    "[captures.{}] is new or has changed, and this role may not apply it",
                    config.name
                ),
                "run pgcourier migrate with this configuration, as the role that owns the schema"
            )),
            result => result?,
        }
    }
    // If other relays still have such a section, they report its problems again.
    for gone in
        stored.iter().filter(|old| replace && configs.iter().all(|config| config.name != old.name))
    {
        if gone.problems != json!([]) {
            sections::set_problems(client, &gone.name, &json!([])).await?;
        }
    }
    Ok(())
}

async fn store_one(client: &Client, config: &CaptureConfig, old: Option<Section>) -> Result<()> {
    let key = match mask_key(config) {
        Some(secret) => Some(captures::store_mask_key(client, Some(secret)).await?),
        None => None,
    };
    let new = Section::from_config(config, key);
    if old.as_ref().is_some_and(|old| old.settings == new.settings) {
        return Ok(());
    }
    let is_new = |table: &&Candidate| {
        new.selects(table).is_some() && old.as_ref().is_none_or(|old| old.selects(table).is_none())
    };
    let newly_matched = Vec::from_iter(
        sections::candidates(client, &[]).await?.iter().filter(is_new).map(|table| table.oid),
    );
    sections::store(client, &new.name, &json!(new.settings), &newly_matched).await
}
