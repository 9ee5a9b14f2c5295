//! Compatibility with the release: its binary is built from its commit by `scripts/with-servers`.

mod access;
mod captures;
mod catalog;
mod files;
mod locks;
pub mod release;
mod rolling;
