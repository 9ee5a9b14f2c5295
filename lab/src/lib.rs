//! Experiments on the `pgcourier` binary, from outside. Each starts its own servers on loopback.
//!
//! `scripts/torture` runs [`torture`], and `scripts/bench` runs [`bench`].

pub mod bench;
mod brokers;
mod postgres;
mod process;
pub mod proxy;
pub mod torture;
