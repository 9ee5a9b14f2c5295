//! Logical capture: reading changes to the application's tables from a permanent replication slot.

mod batch;
mod reader;
pub(crate) mod slot;

pub(crate) use reader::run;
