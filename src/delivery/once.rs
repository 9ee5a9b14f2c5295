//! The copy of the cursor that a once-only sink keeps, and when to believe it.

use anyhow::Result;
use pgcourier_sinks::{CheckpointKey, Claim, Message, OnceSink};
use serde::{Deserialize, Serialize};

use super::{Goal, ShardContext};
use crate::cursor::{Cursor, FeedMode, Seq};
use crate::leadership::Term;
use crate::store::stream;

/// Stored in brokers as JSON, so fields may be added but never changed.
#[derive(Serialize, Deserialize)]
struct BrokerCursor {
    term: i64,
    generation: i64,
    parkings: i64,
    releases: i64,
    cursor: Cursor,
    /// The dead letters that this commit delivered. They lie below the cursor, which cannot tell.
    released: Vec<Seq>,
}

/// The position that holds once `messages` are stored.
pub(super) fn position(
    term: &Term,
    cursor: &Cursor,
    messages: &[Message],
    goal: Goal,
) -> Result<String> {
    let (mut cursor, mut released) = (cursor.clone(), Vec::new());
    match goal {
        Goal::Advance { settled } => {
            messages.iter().for_each(|message| _ = cursor.accept(message.seq, message.id));
            cursor.close_gaps(settled);
        }
        Goal::Release => released.extend(messages.iter().map(|message| message.seq)),
    }
    let Term { number, generation, parkings, .. } = *term;
    let releases = term.releases + i64::from(!released.is_empty());
    Ok(serde_json::to_string(&BrokerCursor {
        term: number,
        generation,
        parkings,
        releases,
        cursor,
        released,
    })?)
}

/// Begins a term above the database's and the broker's, and chooses the cursor to go on from.
///
/// A copy that can be trusted wins even when it is behind: the broker has then lost its latest
/// writes, as in a Redis failover, and they are sent again.
pub(super) async fn claim(
    post: &ShardContext,
    sink: &dyn OnceSink,
) -> Result<(Term, Cursor, Box<dyn Claim>)> {
    let lane = CheckpointKey::new(post.installation, &post.lock.sink, post.lock.shard as u16);
    let mut above = 0;
    let (mut term, cursor, claim, stored) = loop {
        let (term, cursor) = Term::begin(&post.lock, above, true).await?;
        term.require_lease()?;
        let (claim, stored) = sink.claim(&lane, term.number).await?;
        if stored.term < term.number {
            break (term, cursor, claim, stored);
        }
        above = stored.term;
    };
    let Some(text) = stored.position else { return Ok((term, cursor, claim)) };
    match serde_json::from_str::<BrokerCursor>(&text) {
        Ok(mut copy) if is_trusted(post, &term, &cursor, &copy).await? => {
            if copy.releases > term.releases {
                term.record_releases(&copy.released, &[], true).await?;
            } else if copy.releases < term.releases {
                let lost = post.letters().released_after(copy.releases).await?;
                tracing::warn!(
                    sink = lane.sink,
                    shard = lane.shard,
                    count = lost.len(),
                    "the broker has lost released dead letters; reading them from the stream again"
                );
                lost.into_iter().for_each(|seq| copy.cursor.reopen(seq));
            }
            // It may be ahead only in its holes. Rows of a later era wait until the database knows.
            if copy.cursor.highest() >= cursor.highest() {
                term.checkpoint(&copy.cursor, FeedMode::Polling);
            }
            Ok((term, copy.cursor, claim))
        }
        // A replay has voided it.
        Ok(copy) if copy.generation < term.generation => Ok((term, cursor, claim)),
        _ => {
            tracing::warn!(
                sink = lane.sink,
                shard = lane.shard,
                "the broker's cursor does not fit this database; using the database's"
            );
            Ok((term, cursor, claim))
        }
    }
}

/// After a restore or a failover the copy may be ahead of rows that were never delivered, or of
/// dead letters that are gone.
async fn is_trusted(
    post: &ShardContext,
    term: &Term,
    own: &Cursor,
    copy: &BrokerCursor,
) -> Result<bool> {
    let current = term.copied_since.is_some_and(|since| copy.term >= since);
    if copy.generation != term.generation || copy.parkings > term.parkings || !current {
        return Ok(false);
    }
    let (highest, id) = (copy.cursor.highest(), copy.cursor.highest_id());
    // Retention may have taken the row, but the database's own cursor remembers it.
    Ok((highest, id) == (own.highest(), own.highest_id())
        || (id.is_some()
            && stream::id_at(&post.feeds.pool, &post.feeds.layout, post.lock.shard, highest)
                .await?
                == id))
}
