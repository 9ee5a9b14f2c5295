//! Reading tables that are not ours: captured tables, outboxes and Centrifugo's streams.

mod alarms;
mod backfill;
mod centrifugo;
mod keys;
mod logical;
mod outbox;
mod random;
mod tables;
mod values;
