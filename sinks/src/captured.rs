//! What a sink needs to know about a message that was captured from a table or an outbox.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Message, Payload};

/// What a captured message's JSON cannot say. `migrations/definitions/capture_notes.sql` describes it.
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Notes {
    /// The exact text of some of the old row's values, by column.
    pub before: BTreeMap<String, String>,
    /// The same for the new row.
    pub after: BTreeMap<String, String>,
    /// An outbox's `aggregateid` is null.
    pub null_key: bool,
    /// An outbox's `aggregateid` is the empty string.
    pub empty_key: bool,
    /// An outbox's payload is SQL's null, and not JSON's.
    pub null_payload: bool,
}

impl Notes {
    /// The header in which the stream stores them.
    pub const HEADER: &str = "courier-notes";

    /// Moves the notes of a message that has just been read from its headers to its `notes`.
    pub fn take_from_headers(message: &mut Message) {
        let text = message.headers.get(Self::HEADER).filter(|_| message.offset.is_none());
        if let Some(Ok(notes)) = text.map(|text| serde_json::from_str(text)) {
            message.notes = Some(notes);
            message.headers.remove(Self::HEADER);
        }
    }
}

/// Shows nothing, so that logging a message cannot leak its values.
impl std::fmt::Debug for Notes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Notes")
    }
}

/// The table that a change was captured from.
#[derive(Deserialize)]
pub struct SourceTable<'a> {
    /// Its schema.
    #[serde(borrow)]
    pub schema: Cow<'a, str>,
    /// Its name.
    #[serde(borrow)]
    pub table: Cow<'a, str>,
}

impl<'a> SourceTable<'a> {
    /// `None` unless `message` is a captured change.
    pub fn of(message: &'a Message) -> Option<Self> {
        #[derive(Deserialize)]
        struct Change<'a> {
            #[serde(borrow)]
            source: SourceTable<'a>,
        }
        let Change { source } = serde_json::from_str(possible_change(message)?).ok()?;
        is_on_channel_of(message, &source.schema, &source.table).then_some(source)
    }
}

/// The payload of `message`, unless a glance shows that it is no captured change.
pub fn possible_change(message: &Message) -> Option<&str> {
    match (&message.payload, message.offset, message.kind.as_deref()?) {
        (Some(Payload::Json(json)), None, "insert" | "update" | "delete" | "read" | "truncate") => {
            str::from_utf8(json).ok()
        }
        _ => None,
    }
}

/// Whether `message` is on one of a captured table's channels. An outbox's payload may look like a change too.
pub fn is_on_channel_of(message: &Message, schema: &str, table: &str) -> bool {
    let rest = [schema, ".", table, ":"].into_iter().try_fold(&*message.channel, str::strip_prefix);
    rest.is_some()
}
