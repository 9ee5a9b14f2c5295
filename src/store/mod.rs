//! The queries on the stream and the dead letters, and the rows that they return.

pub(crate) mod admin;
pub(crate) mod centrifugo;
pub(crate) mod dead_letters;
mod layout;
mod ranges;
pub(crate) mod replay;
pub(crate) mod row;
pub(crate) mod settings;
pub(crate) mod status;
pub(crate) mod stream;

pub(crate) use layout::Layout;
pub(crate) use ranges::Ranges;

/// A shard's number, as the database has it.
pub(crate) type Shard = i16;
