//! Captured tables: reading their changes from a permanent replication slot, backfilling their rows, and
//! checking that nothing is missed.
//!
//! ```text
//! slot ─► reader ─► batch ─┐                           ┌─► appender ─► append_from_slot ─┐
//!                          ├─► message (table, value) ─┤                                 ├─► stream
//! COPY ─► backfill ────────┘                           └─► backfill ─► append_range ─────┘
//! ```
//!
//! Capture by trigger is all in SQL; see `migrations/definitions/capture_trigger.sql`.

mod appender;
pub(crate) mod backfill;
mod batch;
mod checks;
pub(crate) mod declared;
mod mask;
mod message;
mod outbox;
mod reader;
mod row;
pub(crate) mod setup;
pub(crate) mod slot;
mod table;
mod value;

pub(crate) use value::array_as_json;

use crate::postgres::Pool;

/// The work of the relay that holds the maintenance lock. Runs for ever.
pub(crate) async fn run(pool: &Pool) {
    tokio::join!(reader::run(pool), checks::run(pool));
}
