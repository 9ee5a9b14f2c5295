//! Centrifugo's stream tables, which are only ever read. All the SQL that names them is here.

mod cursors;
mod row;

use anyhow::{Context, Result, bail};
pub(super) use row::COLUMNS;
use serde_json::Value;
use tokio_postgres::types::Type;

use super::stream::{pending_rows, within_bytes};
use crate::postgres::{Client, Fatal};

const DESCRIBE: &str = "
    SELECT format('%I.%I', nspname, relname), relname::text,
           (SELECT jsonb_object_agg(attname, atttypid::regtype) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
           format('%I.%I', nspname, regexp_replace(relname, '_map_stream$', '_map') || '_shard_lock'),
           (SELECT reset_val = 'off' FROM pg_settings WHERE name = 'synchronous_commit')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";

pub(crate) struct Centrifugo {
    /// Qualified and quoted.
    pub(crate) table: String,
    /// The channel on which every publish notifies.
    pub(crate) notify: String,
    /// The counterpart of the stream's read, with the same parameters.
    pub(super) read: String,
    /// Gives the number of shards, with those that only old rows still name.
    pub(crate) count_shards: String,
    binary: bool,
}

/// Reads the table `name`, and returns how many shards it has.
pub(crate) async fn count_shards(client: &Client, name: &str) -> Result<String> {
    let table = Centrifugo::find(client, name).await?;
    Ok(client.text_row(&table.count_shards).await?.remove(0))
}

impl Centrifugo {
    /// Finds `name` by the role's own `search_path`.
    pub(crate) async fn find(client: &Client, name: &str) -> Result<Self> {
        let found = client.raw.query_typed(DESCRIBE, &[(&name, Type::TEXT)]).await?;
        let found = found.first().with_context(|| {
            format!("there is no table {name}; Centrifugo makes it when it starts with a postgres broker")
        })?;
        let (table, bare, columns, shard_lock): (String, &str, Value, &str) =
            (found.get(0), found.get(1), found.get(2), found.get(3));
        let is_map = columns.get("key").is_some();
        let (own, absent) = match is_map {
            true => ("key, NULL::smallint, removed", &["kind", "size"][..]),
            false => ("NULL::text, kind, false", &["key", "removed", "size"][..]),
        };
        if let Some(lacking) =
            COLUMNS.iter().find(|name| !absent.contains(name) && columns.get(name).is_none())
        {
            bail!(Fatal::new(
                format!(
                    "{table} is not a stream table of Centrifugo 6.9: it has no column {lacking}"
                ),
                "set table to cf_stream, cf_map_stream, cf_binary_stream or cf_binary_map_stream, with your prefix"
            ));
        }
        let binary = columns["data"] == "bytea";
        let as_text = if binary { "" } else { "::text" };
        let asynchronous: bool = found.get(4);
        let selected = format!(
            "shard_id, id, channel, channel_offset, epoch, {own}, created_at, tags, client_id, user_id,
             conn_info, chan_info, CASE WHEN size <= $5 THEN data END,
             CASE WHEN size <= $5 THEN prev_data END, size, {asynchronous}"
        );
        let rows = format!(
            "SELECT *, octet_length(concat(channel, tags, conn_info, chan_info))
                 + coalesce(octet_length(data{as_text}), 0) + coalesce(octet_length(prev_data{as_text}), 0) AS size
             FROM {table}"
        );
        let read = within_bytes(&selected, &pending_rows(&rows, "shard_id", "id"));
        let count_shards = format!(
            "SELECT greatest((SELECT count(*) FROM {shard_lock}), (SELECT max(shard_id) + 1 FROM {table}))::integer"
        );
        Ok(Self { notify: format!("{bare}_notify"), table, read, count_shards, binary })
    }

    /// The counterpart of the watcher's probe of the stream, with the same parameter and columns.
    pub(crate) fn probe(&self) -> String {
        format!(
            "SELECT 0::bigint, (SELECT max(id) FROM {} WHERE shard_id = (place - 1)::smallint AND id > known), true
             FROM unnest($1::bigint[]) WITH ORDINALITY AS u (known, place)",
            self.table
        )
    }

    /// A query for each shard's highest id and its holes, of which it never has any.
    pub(crate) fn heads(&self) -> String {
        format!(
            "SELECT (SELECT coalesce(max(id), 0) FROM {} WHERE shard_id = shard), int8multirange()
             FROM generate_series(0, ({}) - 1) AS shard",
            self.table, self.count_shards
        )
    }
}
