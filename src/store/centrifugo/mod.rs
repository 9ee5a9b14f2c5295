//! Statements on Centrifugo's stream tables, which the relay only ever reads.

mod row;
mod table;

pub(crate) use row::COLUMNS;
pub(crate) use table::{Audit, Table, count_shards};
