//! The Rust library for applications.

mod client_crate;
mod stores;
mod stores_agree;
mod subscribers;
