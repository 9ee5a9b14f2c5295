//! Delivering one shard's messages to one sink.
//!
//! The shard's [`leader`] serves one term after another. In each, it passes batches from the feed
//! through the [`pipeline`]:
//!
//! ```text
//! feed ─► filter ─► hold ─► transform ─► encode ─► write ─► checkpoint
//!                   │  ▲        │           │        │
//!                   ▼  │        ▼           ▼        ▼
//!                  dead letters ◄───── rejections ───┘
//! ```
//!
//! | stage | what it does | where |
//! |---|---|---|
//! | filter | drops what the sink, or a replay, does not select | [`filter`] |
//! | hold | parks messages whose channel waits behind a dead letter | [`dead_letters`] |
//! | transform, encode | change each message; they may wait, fail, or reject it | [`steps`] |
//! | write | calls the sink, at least once or in a transaction | [`writer`] |
//! | checkpoint | advances the cursor over all that is no longer pending | [`progress`] |
//!
//! Dead letters that are due re-enter at transform, between two batches (see [`redelivery`]).
//!
//! What each failure does:
//!
//! - A **rejected message** is parked, and by default the rest of its channel is parked behind it.
//! - An **outage** of a step or of an at-least-once sink is waited out, with the batch in memory.
//! - **Any other error**, or a panic, ends the term. All state in memory is dropped, and the next
//!   term starts from the stored cursor.
//!
//! The pipeline reaches the database only through [`ShardStore`] and `DeadLetterStore`, and uses no
//! randomness but the backoff's. That lets `simulation` run it against models, on a paused clock.

mod backoff;
mod context;
mod dead_letters;
mod filter;
mod leader;
mod pipeline;
mod progress;
mod redelivery;
#[cfg(test)]
mod simulation;
mod sink_state;
mod steps;
mod writer;

pub(crate) use context::{ShardContext, ShardStore};
pub(crate) use leader::lead;
pub(crate) use sink_state::SinkState;
