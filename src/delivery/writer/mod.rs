//! The write stage: calling the sink, in one of two ways.

mod at_least_once;
mod broker_cursor;
mod interface;
mod transactional;

use anyhow::Result;
use at_least_once::AtLeastOnce;
pub(super) use interface::{Origin, Request, SendResult, Writer, take_rejected};
use transactional::Transactional;

use super::context::ShardContext;
use crate::config::Destination;
use crate::cursor::Seq;
use crate::store::cursors::TermStart;

/// Begins a term, with the writer that the sink needs. `aborted_through` is kept between terms for
/// the [`Transactional`] one.
pub(super) async fn open<'a>(
    shard: &'a ShardContext,
    aborted_through: &'a mut Seq,
) -> Result<(Box<dyn Writer + 'a>, TermStart)> {
    match &shard.sink.config.destination {
        Destination::AtLeastOnce(sink) => {
            Ok((Box::new(AtLeastOnce(&**sink)), shard.store.begin_term(0, false).await?))
        }
        Destination::Once(sink) => {
            let (claim, start) = broker_cursor::claim(shard, &**sink).await?;
            Ok((Box::new(Transactional::new(claim, start.term, aborted_through)), start))
        }
    }
}
