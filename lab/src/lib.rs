//! Experiments on the `pgcourier` binary, from outside. Each starts its own servers on loopback.
//!
//! `scripts/torture` runs [`torture`], and `scripts/bench` runs [`bench`]. The integration
//! tests borrow its processes, proxy and peers.

pub mod bench;
mod brokers;
pub mod peers;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod torture;
