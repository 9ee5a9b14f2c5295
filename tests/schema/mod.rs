//! Installing, upgrading and maintaining the schema.

mod maintenance;
mod migrate;
