//! Reading tables that are not ours: captured tables, outboxes and Centrifugo's streams.

mod centrifugo;
mod logical;
mod outbox;
mod tables;
