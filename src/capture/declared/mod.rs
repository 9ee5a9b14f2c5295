//! The captures that the configuration declares in `[captures.NAME]`.
//!
//! When a relay or `migrate` starts, it stores its sections in the database ([`section`]). From then on
//! each relay compares the stored copy of its sections with the tables ([`plan`]), and does what is
//! missing ([`apply`]), every few seconds ([`watch`]).
//!
//! Say that a deployment adds a mask. The first new relay stores the section and applies it. The nine old
//! relays that are still running read the same stored copy, so none of them takes the mask off again.
//!
//! Nothing here ends a capture whose table exists. That always takes `pgcourier capture remove`.

pub(crate) mod apply;
pub(crate) mod plan;
pub(crate) mod section;
pub(crate) mod watch;
