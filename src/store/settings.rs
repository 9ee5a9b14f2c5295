//! The settings that belong to the installation rather than to one relay.
//!
//! One that a relay's configuration leaves out stays as it is, so a relay started without the file
//! neither resets a limit nor prunes by the defaults. `[retention]` counts as one setting.

use std::time::Duration;

use anyhow::Result;
use tokio_postgres::types::Type;

use crate::config::{Config, Retention};
use crate::postgres::{Client, Pool, migrate};

pub(crate) async fn store(
    client: &Client,
    Config { database, retention, .. }: &Config,
) -> Result<()> {
    let retention =
        retention.map(|Retention { keep, max, idempotency, idle_channels, dead_letters }| {
            let spans =
                [Some(keep), max, Some(idempotency), Some(idle_channels), Some(dead_letters)];
            Vec::from(spans.map(|span| Some(span?.as_secs_f64())))
        });
    let sql = client.schema.sql("SELECT @schema@.configure($1, $2, $3)");
    let params = [
        (&database.max_payload as _, Type::INT4),
        (&database.rotate_epoch_on_failover as _, Type::BOOL),
        (&retention as _, Type::FLOAT8_ARRAY),
    ];
    let stored = client.raw.execute_typed(&sql, &params).await;
    stored.map(drop).map_err(|error| migrate::fatal_if_lasting(error.into(), client))
}

pub(crate) async fn retention(pool: &Pool) -> Result<Retention> {
    let row =
        pool.query_one("SELECT coalesce(retention, '{}') FROM @schema@.installation", &[]).await?;
    let seconds: Vec<Option<f64>> = row.get(0);
    let span = |at: usize| Duration::try_from_secs_f64((*seconds.get(at)?)?).ok();
    let defaults = Retention::default();
    Ok(Retention {
        keep: span(0).unwrap_or(defaults.keep),
        max: span(1),
        idempotency: span(2).unwrap_or(defaults.idempotency),
        idle_channels: span(3).unwrap_or(defaults.idle_channels),
        dead_letters: span(4).unwrap_or(defaults.dead_letters),
    })
}
