//! The column types that captures have had, which `migrations/definitions/capture_types.sql` records.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pgcourier_sinks::{Failure, Rejection};
use serde::Deserialize;

use super::change::Source;
use super::encoder::Unsent;
use crate::postgres::{Pool, explain};
use crate::store::capture::types::{self, Version};

/// A version never changes, but the list of them does. A list that lacks what a change needs is loaded
/// again, and the first release's changes, which name no version, use one for at most this long.
const LIST_LASTS: Duration = Duration::from_secs(5);

/// An element of `capture_columns.column_types`.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Column {
    pub(super) name: String,
    /// As in SQL.
    #[serde(rename = "type")]
    pub(super) sql_type: String,
    /// The name of the type below any domain and array. It is empty for a type that a user has defined.
    pub(super) base: String,
    pub(super) modifier: Option<i32>,
    /// An enum's labels.
    pub(super) labels: Option<Vec<String>>,
    pub(super) is_array: bool,
    pub(super) is_domain: bool,
    pub(super) has_domain_elements: bool,
    pub(super) nullable: bool,
    /// The default's expression.
    pub(super) default: Option<String>,
    /// Its place in the key.
    pub(super) key: Option<u32>,
    pub(super) is_generated: bool,
    /// Whether the table's replica identity is `FULL`.
    pub(super) is_in_old_row: bool,
}

type Versions = Arc<[Version]>;

#[derive(Default)]
pub(super) struct Catalog {
    pool: Mutex<Weak<Pool>>,
    /// Each capture's versions in order, and when they were loaded.
    recent: Mutex<HashMap<String, (Instant, Versions)>>,
}

impl Catalog {
    pub(super) fn attach(&self, pool: &Arc<Pool>) {
        *self.pool.lock() = Arc::downgrade(pool);
    }

    /// The version that a change has.
    pub(super) async fn version(&self, source: &Source<'_>) -> Result<Version, Unsent> {
        let capture = format!("{}.{}", source.schema, source.table);
        let find = |versions: &[Version]| match source.types {
            Some(id) => versions.iter().find(|version| version.id == id).cloned(),
            None => versions
                .iter()
                .rfind(|version| version.since <= source.position)
                .or(versions.first())
                .cloned(),
        };
        let recent = self.recent.lock().get(&capture).cloned();
        if let Some(found) =
            recent.filter(|(at, _)| at.elapsed() < LIST_LASTS).and_then(|(_, all)| find(&all))
        {
            return Ok(found);
        }
        let versions = types::versions(&*self.pool()?, &capture).await.map_err(unavailable)?;
        let found = find(&versions).ok_or_else(|| {
            Rejection::transient(format!("the column types of {capture} are not known"))
        })?;
        let mut recent = self.recent.lock();
        recent.retain(|_, (at, _)| at.elapsed() < LIST_LASTS);
        recent.insert(capture, (Instant::now(), versions.into()));
        Ok(found)
    }

    /// The columns `aggregateid` and `payload`, if all captured outboxes agree on them.
    pub(super) async fn outbox(&self) -> Result<Option<[Column; 2]>, Failure> {
        let columns = types::of_outboxes(&*self.pool()?).await.map_err(unavailable)?;
        Ok(columns.and_then(|columns| serde_json::from_value(columns).ok()))
    }

    fn pool(&self) -> Result<Arc<Pool>, Failure> {
        self.pool
            .lock()
            .upgrade()
            .ok_or_else(|| Failure::unavailable("the database is not connected"))
    }
}

fn unavailable(error: anyhow::Error) -> Failure {
    Failure::unavailable(format_args!(
        "cannot read column types from the database: {}",
        explain(&error)
    ))
}
