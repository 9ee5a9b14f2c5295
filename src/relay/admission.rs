//! Making the database ready for a configuration, when a session opens and at a reload.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail};
use jiff::Timestamp;

use super::running::{Running, Setup};
use crate::capture::declared::section;
use crate::config::Start;
use crate::delivery::SinkState;
use crate::postgres::{Client, Fatal, Pool, explain};
use crate::registry::BuiltSink;
use crate::source::Source;
use crate::store::installation::{self, NewSink, StoredSink};
use crate::store::lock_table;
use crate::store::status::shell_quote;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    /// The first session.
    Start,
    /// A later session, with the configuration of the last.
    Reconnect,
    Reload,
}

pub(super) struct Admission<'a> {
    pub(super) running: &'a Running,
    pub(super) client: &'a Client,
    pub(super) pool: &'a Arc<Pool>,
    pub(super) source: &'a dyn Source,
    pub(super) shards: usize,
}

impl Admission<'_> {
    /// Gives the sinks of `setup` their cursors, and stores its captures.
    pub(super) async fn admit(&self, setup: &Setup, occasion: Occasion) -> Result<()> {
        let Self { running, client, pool, source, shards } = *self;
        let (names, current) = (setup.names(), running.current());
        let now = installation::now(client).await?;
        let stored = installation::sinks(client).await?;
        let is_stored = |name: &str| stored.iter().any(|sink| sink.name == name);
        let mut sinks = Vec::new();
        for sink in &setup.sinks {
            let name = &sink.config.name;
            match stored.iter().find(|other| other.former_names.contains(name)) {
                _ if is_stored(name) => {}
                // The election leaves such a sink idle, and the relay's other sinks go on.
                Some(_) if occasion == Occasion::Reconnect => continue,
                Some(renamed) => bail!(Fatal::new(
                    format!("sink {name:?} has been renamed to {:?}", renamed.name),
                    format!(
                        "write [sinks.{}] in the file; if this is another sink, give it a name of its own",
                        renamed.name
                    )
                )),
                None => refuse_rename_in_file(&sink.config, &current, &names, &stored)?,
            }
            sinks.push(sink);
        }
        let require_room = async || {
            let found = lock_table::require_room(client, &names, shards).await;
            // A relay that was running, as before a failover, waits until there is room again.
            found
                .map_err(|error| if occasion == Occasion::Start { error } else { transient(error) })
        };
        // A relay that is refused should leave no sinks behind, since they would hold back retention.
        require_room().await?;
        // Otherwise a relay with an older file would undo the captures of a newer one whenever it reconnects.
        let replace =
            occasion == Occasion::Start || setup.config.captures != current.config.captures;
        let store_captures = || section::store(client, &setup.config.captures, replace);
        // A dry run, so that captures which cannot be stored are refused before any new sink is registered.
        // They are stored for real only after the sinks: another relay may then begin a backfill at once,
        // and a sink that had no cursors yet could miss its rows.
        if !setup.config.captures.is_empty() && !names.iter().all(|name| is_stored(name)) {
            client.batch("BEGIN").await?;
            store_captures().await?;
            client.batch("ROLLBACK").await?;
        }
        for sink in sinks {
            self.register(sink, running.started_at(&sink.config.name)).await?;
            if !is_stored(&sink.config.name) {
                announce(&sink.config, &names, &stored);
            }
        }
        // Read again, since a rename may have made one of these sinks in the meantime.
        for StoredSink { name, former_names, .. } in installation::sinks(client).await? {
            if let Some(sink) = setup.sinks.iter().find(|sink| sink.config.name == name) {
                sink.set_first_name(former_names.first().unwrap_or(&name));
            }
        }
        // Another relay may have been adding its sinks at the same time.
        require_room().await?;
        source.check_cursors(pool, &names).await?;
        for encoder in setup.sinks.iter().filter_map(|sink| sink.config.encoder.as_ref()) {
            encoder.attach(pool);
        }
        store_captures().await?;
        running.note_start(setup, now);
        Ok(())
    }

    /// Gives a new sink its cursors, and refuses one whose cursors are in another table.
    async fn register(&self, sink: &SinkState, started_at: Option<Timestamp>) -> Result<()> {
        let Self { pool, source, shards, .. } = *self;
        let BuiltSink { ref name, ephemeral, start, .. } = sink.config;
        // A restore can take the cursors of a running sink away. What is published before we notice
        // must not be skipped.
        let start = started_at.filter(|_| start == Start::Latest).map_or(start, Start::At);
        let (table, starts) =
            (source.external_table(), &source.starts(pool, shards, name, start).await?);
        let stored =
            installation::register_sink(pool, NewSink { name, ephemeral, start, table, starts })
                .await?;
        if stored.as_deref() != table {
            bail!(Fatal::new(
                format!(
                    "sink {name} has its cursor in {}",
                    stored.as_deref().unwrap_or("pgcourier's own stream")
                ),
                format!("give this one another name, or run pgcourier sinks remove {name}")
            ));
        }
        Ok(())
    }
}

/// The same text, as an error that does not stop the relay.
pub(super) fn transient(error: Error) -> Error {
    anyhow!(explain(&error))
}

/// Fails if a reload would replace a sink by the `new` one with the same destination. That would send the
/// history again, or with `start = "latest"` skip the backlog.
fn refuse_rename_in_file(
    new: &BuiltSink,
    current: &Setup,
    wanted: &[String],
    stored: &[StoredSink],
) -> Result<()> {
    let is_replaced = |old: &&BuiltSink| {
        !wanted.contains(&old.name)
            && stored.iter().any(|sink| sink.name == old.name)
            && old.has_destination_of(new)
    };
    let Some(old) = current.sinks.iter().map(|sink| &sink.config).find(is_replaced) else {
        return Ok(());
    };
    bail!(Fatal::new(
        format!(
            "the new sink {:?} has the destination of the removed sink {:?}, but would not have its cursors",
            new.name, old.name
        ),
        format!(
            "to keep them, run: pgcourier sinks rename {} {}; to start afresh, add the new sink first and remove the old one afterwards",
            shell_quote(&old.name),
            new.name
        )
    ))
}

/// Logs that `sink` has just got its cursors, with a warning if it may be another sink under a new name.
fn announce(sink: &BuiltSink, wanted: &[String], stored: &[StoredSink]) {
    let start = match sink.start {
        Start::Earliest => "the oldest message that is kept".into(),
        Start::Latest => "the next message".into(),
        Start::At(time) => time.to_string(),
    };
    let others = stored.iter().filter(|sink| !sink.is_ephemeral && !wanted.contains(&sink.name));
    let others = Vec::from_iter(others.map(|sink| &sink.name));
    match others.is_empty() || sink.ephemeral {
        true => tracing::info!(sink = sink.name, start, "starting a new sink"),
        false => tracing::warn!(
            sink = sink.name,
            start,
            ?others,
            "starting a new sink, and the file lacks others that the database has; if it is one of them, only pgcourier sinks rename keeps the cursors"
        ),
    }
}
