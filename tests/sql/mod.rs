//! The SQL functions that applications call.

mod publish;
mod state;
mod timers;
