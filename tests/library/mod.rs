//! The Rust library for applications.

mod stores;
mod stores_agree;
mod subscribers;
