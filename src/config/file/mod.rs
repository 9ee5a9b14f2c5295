//! Reading the TOML file into a [`Config`](super::Config). Only this folder knows the file's syntax.
//!
//! It refuses what the data cannot hold: bad TOML, unknown keys, unset variables and values of the
//! wrong type. Ranges and names are checked afterwards, on the data.

mod captures;
mod document;
mod section;
mod sinks;
mod tables;
mod value;

pub(crate) use document::Document;
pub(crate) use tables::{Needs, read};
