//! The promises of `docs/guarantees.md`, as checks on a simulated world.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pgcourier_sinks::{Blame, Message};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::database::Parked;
use super::relays::SELECTED;
use super::script::retry_dead_letters;
use super::sinks::TRANSFORMED;
use super::world::{SinkKind, State, World};
use crate::config::OnReject;
use crate::cursor::SHARD_MAP_SHIFT;

/// In simulated time. The longest backoff is 2 s, and a message can take a few terms to be parked.
const DEADLINE: Duration = Duration::from_secs(120);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

fn name(message: &Message) -> String {
    let Message { channel, offset, shard, seq, .. } = message;
    format!("offset {} of channel {channel} (shard {shard}, seq {seq})", offset.unwrap())
}

/// The committed messages that the sink selects.
fn expected(state: &State) -> impl Iterator<Item = &Message> {
    state.database.stream.iter().filter(|message| message.headers.contains_key(SELECTED))
}

async fn eventually(world: &World, mut check: impl FnMut(&mut State) -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + DEADLINE;
    loop {
        sleep(CHECK_INTERVAL).await;
        let result = check(&mut world.state());
        if result.is_ok() || Instant::now() > deadline {
            return result.context("delivery has stalled");
        }
    }
}

/// Whether `message` may rightly be waiting for one that the sink keeps refusing and that is not
/// parked. That holds up its channel, and whatever was published after a later reshard.
fn is_behind_refusal(state: &State, message: &Message) -> bool {
    expected(state).any(|refused| {
        let poison = state.broker.poison.get(&refused.id);
        poison.is_some_and(|poison| poison.rejection.blame != Blame::Message)
            && !state.database.is_covered(refused)
            && (refused.channel == message.channel
                || refused.seq >> SHARD_MAP_SHIFT < message.seq >> SHARD_MAP_SHIFT)
    })
}

/// Every committed message is delivered, discarded or parked, every replay is complete, and the
/// stored cursors say so.
fn is_caught_up(state: &State) -> Result<()> {
    let State { database, broker, .. } = state;
    let is_due = |message: &&Message| !is_behind_refusal(state, message);
    if let Some(pending) =
        database.stream.iter().filter(is_due).find(|message| !database.is_covered(message))
    {
        bail!("the stored cursor does not cover {}", name(pending));
    }
    let stored =
        BTreeSet::from_iter(broker.stored().map(|message| (message.id, message.generation)));
    let mut accounted_for =
        BTreeSet::from_iter(stored.iter().map(|(id, _)| id).chain(database.discarded.keys()));
    accounted_for.extend(database.dead_letters.values().map(|parked| &parked.message.id));
    if let Some(lost) =
        expected(state).filter(is_due).find(|message| !accounted_for.contains(&message.id))
    {
        bail!("{} is neither delivered nor parked", name(lost));
    }
    for replay in database.replays.iter().filter(|replay| !replay.is_cancelled) {
        // A replay passes over dead letters.
        let is_missing = |Message { id, .. }: &&Message| {
            replay.selected.contains(id)
                && !stored.contains(&(*id, replay.generation))
                && !database.ever_parked.contains(id)
        };
        if let Some(missing) = expected(state).filter(is_due).find(is_missing) {
            bail!("replay {} did not send {}", replay.generation, name(missing));
        }
    }
    Ok(())
}

/// A rejected message or an open transaction delays only its own channel.
pub(super) async fn expect_progress_beside_failures(world: &World) -> Result<()> {
    if world.setup.on_reject == OnReject::Stop && !world.state().broker.poison.is_empty() {
        // Here a rejected message is meant to stop its shard. The last check shows that none was skipped.
        sleep(4 * CHECK_INTERVAL).await;
        return Ok(());
    }
    let check = |state: &mut State| {
        let all = Vec::from_iter(state.database.dead_letters.values());
        for (at, parked) in all.iter().enumerate() {
            let is_cause = |Parked { message, is_rejected, is_discarded, .. }: &&Parked| {
                *is_rejected && !is_discarded && message.channel == parked.message.channel
            };
            ensure!(
                all[..=at].iter().any(is_cause) || is_behind_refusal(state, &parked.message),
                "{} is parked, but behind no rejected message",
                name(&parked.message)
            );
        }
        is_caught_up(state)
    };
    eventually(world, check).await
}

/// With no failure left, and an operator who retries, nothing stays behind.
pub(super) async fn expect_everything_delivered(world: &World) -> Result<()> {
    let check = |state: &mut State| {
        retry_dead_letters(&mut state.database);
        if let Some(parked) = state.database.dead_letters.values().next() {
            bail!("{} is still parked", name(&parked.message));
        }
        for (shard, row) in state.database.shards.iter().enumerate() {
            ensure!(row.error.is_none(), "shard {shard} still reports {:?}", row.error);
            ensure!(
                !row.cursor.has_gaps(),
                "shard {shard} still has gaps: {}",
                row.cursor.gaps_text()
            );
        }
        is_caught_up(state)
    };
    eventually(world, check).await
}

/// Nothing is invented, altered or out of order, and an exactly-once sink has no duplicate.
pub(super) fn check_broker(world: &World) -> Result<()> {
    let state = &*world.state();
    let State { database, broker, violations, .. } = state;
    ensure!(violations.is_empty(), "{violations:?}");
    let expected = BTreeMap::from_iter(expected(state).map(|message| (message.id, message)));
    // A discarded message, or one that was skipped and later retried, has no place in the order.
    let is_skipping = world.setup.on_reject == OnReject::Skip;
    let is_ordered = |id: &Uuid| {
        !(database.discarded.contains_key(id) || (is_skipping && database.ever_parked.contains(id)))
    };
    let (mut copies, mut latest) = (BTreeMap::<Uuid, Vec<i64>>::new(), BTreeMap::new());
    for message in broker.stored() {
        let Message { id, channel, offset, generation, .. } = message;
        // A restore takes back messages that were delivered, and the record of what was done with others.
        let predates_restore = state.before_restore.contains(id);
        if predates_restore && !expected.contains_key(id) {
            continue;
        }
        ensure!(
            predates_restore || database.discarded.get(id).is_none_or(|then| generation <= then),
            "{} was discarded, and a replay brought it back",
            name(message)
        );
        ensure!(expected.contains_key(id), "{} was rolled back, or is not selected", name(message));
        let body = message.encoded.as_ref().map(|encoded| &encoded.body()[..]);
        ensure!(
            body == Some(TRANSFORMED.as_bytes()),
            "{} was not transformed and encoded once",
            name(message)
        );
        let earlier = copies.entry(*id).or_default();
        if earlier.is_empty() && is_ordered(id) && !predates_restore {
            let before = latest.insert(channel, *offset).flatten();
            ensure!(
                before < *offset,
                "{} was first delivered after offset {before:?}",
                name(message)
            );
        }
        let replays = database.replays.iter().filter(|replay| replay.selected.contains(id)).count();
        let is_duplicate = earlier.contains(generation) || earlier.len() > replays;
        ensure!(
            !is_duplicate || predates_restore || world.setup.kind == SinkKind::AtLeastOnce,
            "{} was stored twice",
            name(message)
        );
        earlier.push(*generation);
    }
    Ok(())
}
