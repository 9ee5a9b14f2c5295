//! The statements behind `pgcourier publish`.
