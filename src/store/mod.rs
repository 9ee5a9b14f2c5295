//! The queries on the stream and the dead letters, and the rows that they return.

pub(crate) mod letters;
pub(crate) mod row;
pub(crate) mod settings;
pub(crate) mod stream;

/// A shard's number, as the database has it.
pub(crate) type Shard = i16;
