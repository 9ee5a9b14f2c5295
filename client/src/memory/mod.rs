//! The store that needs no database. A property test checks that it answers as the SQL functions do.

mod channel;
mod limits;
mod reading;
mod store;

pub use store::MemoryStore;
