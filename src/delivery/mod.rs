//! Delivering one shard's messages to one sink.
//!
//! The shard's [`leader`] serves one term after another. In each, it passes batches from the feed
//! through the [`pipeline`]:
//!
//! ```text
//! feed ─► filter ─► defer ─► hold ─► transform ─► encode ─► write ─► checkpoint
//!                            │  ▲        │           │        │
//!                            ▼  │        ▼           ▼        ▼
//!                           dead letters ◄───── rejections ───┘
//! ```
//!
//! | stage | what it does | where |
//! |---|---|---|
//! | filter | drops what the sink, or a replay, does not select, and what was discarded | [`filter`] |
//! | defer | leaves in the stream the messages of a channel that is slow or refused | [`deferred`] |
//! | hold | parks messages whose channel waits behind a dead letter | [`dead_letters`] |
//! | transform, encode | change each message; they may wait, fail, or reject or omit it | [`steps`] |
//! | write | calls the sink, at least once or in a transaction | [`writer`] |
//! | checkpoint | advances the cursor over all that is no longer pending | [`progress`] |
//!
//! Deferred messages are read again and re-enter at the start. Dead letters that are due re-enter at
//! transform (see [`redelivery`]). Both take [turns](turn) with the feed's batches. A [`large`] message
//! is sent beside them all.
//!
//! What each failure does:
//!
//! - A **rejected message** is parked, and by default the rest of its channel is parked behind it.
//! - A **refusal** that the sink cannot blame on the message defers its channel (see [`refusals`]).
//! - An **outage** of a step or of an at-least-once sink is waited out, with the batch in memory.
//! - A destination that is **gone** has its sink paused.
//! - **Any other error**, or a panic, ends the term. All state in memory is dropped, and the next
//!   term starts from the stored cursor. An erasure ends it too, since the messages in memory may
//!   have data that the stream no longer has.
//!
//! The pipeline reaches the database only through [`ShardStore`] and `DeadLetterStore`, and uses no
//! randomness but the backoff's. That lets `simulation` run it against models, on a paused clock.

mod backoff;
mod context;
mod dead_letter_log;
mod dead_letters;
mod deferred;
mod filter;
mod large;
mod leader;
mod pipeline;
mod progress;
mod read_ahead;
mod redelivery;
mod refusals;
#[cfg(test)]
mod simulation;
mod sink_state;
mod steps;
mod turn;
mod visibility;
mod writer;

pub(crate) use context::{ShardContext, ShardStore};
pub(crate) use leader::lead;
pub(crate) use sink_state::SinkState;
pub(crate) use steps::{Step, Steps, TakenOut, Verdict};
