//! Reading the `[captures.NAME]` tables.

use std::collections::BTreeMap;

use super::section::Section;
use crate::config::capture::{CaptureConfig, Mask, Via};
use crate::config::error::ConfigError;

pub(super) fn read(captures: &mut Section<'_>) -> Result<Vec<CaptureConfig>, ConfigError> {
    let names = captures.keys().into_iter();
    names.map(|name| captures.table(name, |table| capture(name, table))).collect()
}

fn capture(name: &str, table: &mut Section<'_>) -> Result<CaptureConfig, ConfigError> {
    Ok(CaptureConfig {
        name: name.into(),
        tables: table.required("tables")?,
        except: table.optional("except")?.unwrap_or_default(),
        via: table.choice("via", Via::NAMES)?.unwrap_or_default(),
        backfill: table.optional("backfill")?.unwrap_or_default(),
        outbox: table.optional("outbox")?.unwrap_or_default(),
        columns: table.optional("columns")?.unwrap_or_default(),
        headers: table.optional("headers")?.unwrap_or_default(),
        include: table.optional("include")?,
        exclude: table.optional("exclude")?.unwrap_or_default(),
        mask: table.table("mask", masks)?,
        mask_key: table.optional("mask_key")?,
        stores_text: table
            .choice("store", &[("jsonb", false), ("text", true)])?
            .unwrap_or_default(),
    })
}

fn masks(table: &mut Section<'_>) -> Result<BTreeMap<String, Mask>, ConfigError> {
    let mut masks = BTreeMap::new();
    for column in table.keys() {
        masks.extend(table.choice(column, Mask::NAMES)?.map(|mask| (column.into(), mask)));
    }
    Ok(masks)
}
