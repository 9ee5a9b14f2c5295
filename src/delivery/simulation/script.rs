//! What the application, the operator and bad luck do during a run.

use std::time::Duration;

use jiff::Timestamp;
use parking_lot::MutexGuard;
use pgcourier_sinks::{Blame, Message, Payload, Rejection};
use serde::Deserialize;
use tokio::time::Instant;
use uuid::Uuid;

use super::broker::{OUTAGE, Poison, Rejecter, Write};
use super::database::{Database, ReplayState};
use super::relays::{Relays, SELECTED, Takeover};
use super::world::{SinkKind, State, World};
use crate::cursor::{Cursor, SHARD_MAP_SHIFT, Shard};
use crate::store::replay::Replay;

const CHANNELS: [&str; 4] = ["a", "b", "c", "d"];

struct Script<'a> {
    world: &'a World,
    relays: &'a mut Relays,
    /// How many messages have been published, whether or not they committed.
    published: i64,
    /// One in this many messages is poison.
    poison_odds: u32,
    /// The cursors that the broker lost when it last went back in time.
    lost: Vec<(Shard, BrokerCopy)>,
    dump: Option<Database>,
    /// A run has one outage at most. Several would look the same as a message that keeps failing.
    had_outage: bool,
}

/// What the script needs to know of the cursor in a broker.
#[derive(Deserialize)]
struct BrokerCopy {
    generation: i64,
    releases: i64,
    cursor: Cursor,
}

impl BrokerCopy {
    fn of(position: Option<&String>) -> Option<Self> {
        Some(serde_json::from_str(position?).unwrap())
    }
}

pub(super) async fn run(world: &World, relays: &mut Relays) {
    let mut random = world.state().random.fork();
    let poison_odds = random.choice([4, 12, 1000]).unwrap();
    let mut script = Script {
        world,
        relays,
        published: 0,
        poison_odds,
        lost: Vec::new(),
        dump: None,
        had_outage: false,
    };
    for _ in 0..random.usize(5..40) {
        let shard = random.usize(..world.state().database.shards.len()) as Shard;
        match random.u8(..37) {
            0..9 => script.publish(true),
            9..12 => script.publish(false),
            12..15 => end_transaction(world, random.usize(..), random.u8(..4) > 0),
            15..17 => script.relays.take_over(shard, Takeover::Kill),
            17 => script.relays.take_over(shard, Takeover::Freeze),
            18 => script.relays.take_over(shard, Takeover::Drain),
            19 | 20 => script.remove_poison(),
            21 | 22 => retry_dead_letters(&mut world.state().database),
            23 => script.discard(),
            24..27 => script.replay(),
            27 => script.cancel_replay(),
            28 => script.reshard(),
            29 | 30 => script.send_broker_back(),
            31 | 32 => script.start_or_end_outage(),
            33 | 34 => script.dump_or_restore(),
            35 => script.relays.take_over(shard, Takeover::Misconfigure),
            _ => script.supersede(shard),
        }
        let longest = random.choice([5, 50, 700]).unwrap();
        tokio::time::sleep(Duration::from_millis(random.u64(..longest))).await;
    }
    world.state().broker.outage = None;
}

/// Removes every cause for which a message may rightly be waiting.
pub(super) fn remove_failures(world: &World) {
    world.state().broker.poison.clear();
    while !world.state().database.open.is_empty() {
        end_transaction(world, 0, true);
    }
}

/// `pgcourier dead-letters retry --all`.
pub(super) fn retry_dead_letters(database: &mut Database) {
    for parked in database.dead_letters.values_mut().filter(|parked| parked.is_rejected) {
        parked.retry_at = Some(Instant::now());
    }
}

fn end_transaction(world: &World, choice: usize, commits: bool) {
    let state = &mut *world.state();
    let Some(index) = choice.checked_rem(state.database.open.len()) else { return };
    for row in state.database.open.remove(index).into_iter().filter(|_| commits) {
        state.note(
            row.shard as Shard,
            "committed (seq, channel, offset)",
            [row.seq, channel_number(&row) as i64, row.offset.unwrap()],
        );
        state.database.stream.push(row);
    }
    world.transaction_ended.notify_waiters();
}

fn channel_number(message: &Message) -> usize {
    CHANNELS.iter().position(|name| *name == message.channel).unwrap()
}

impl Script<'_> {
    /// Publishes some messages in a new transaction, on channels that no other one has locked.
    fn publish(&mut self, commits_now: bool) {
        let mut state = self.world.state();
        let State { random, database, broker, .. } = &mut *state;
        let is_free = |name: &&str| database.open.iter().flatten().all(|row| row.channel != *name);
        let free = Vec::from_iter(CHANNELS.into_iter().filter(is_free));
        let mut rows = Vec::<Message>::new();
        for _ in 0..random.usize(1..=if commits_now { 7 } else { 2 }) {
            let Some(channel) = random.choice(&free) else { return };
            self.published += 1;
            let mut row = Message::default();
            (row.id, row.channel) = (Uuid::from_u128(self.published as u128), channel.to_string());
            row.time = Timestamp::from_second(self.published).unwrap();
            row.offset = Some(
                1 + database
                    .stream
                    .iter()
                    .chain(&rows)
                    .filter(|other| other.channel == *channel)
                    .count() as i64,
            );
            let shard = channel_number(&row) % database.shards_in_use;
            database.shards[shard].sequence += 1;
            (row.shard, row.seq) = (shard as u16, database.shards[shard].sequence);
            if random.u8(..6) > 0 {
                row.headers.insert(SELECTED.into(), String::new());
            }
            if random.u8(..12) == 0 {
                row.payload = Some(Payload::Binary("large".into()));
            }
            if random.u32(..self.poison_odds) == 0 {
                let rejecters = [
                    Rejecter::Transform,
                    Rejecter::Encoder,
                    Rejecter::Client,
                    Rejecter::Broker,
                    Rejecter::Broker,
                ];
                let rejected_by = random.choice(rejecters).unwrap();
                // Only a sink can be unsure whose fault a refusal is.
                let is_sink = matches!(rejected_by, Rejecter::Client | Rejecter::Broker);
                let rejection = match random.u8(..if is_sink { 5 } else { 2 }) {
                    0 => Rejection::permanent("poison"),
                    1 => Rejection::transient("poison"),
                    2 => Rejection::unavailable("full"),
                    _ => Rejection::unexplained("poison"),
                };
                if rejection.blame == Blame::Unknown {
                    broker.unexplained.insert(row.id);
                }
                broker.poison.insert(row.id, Poison { rejected_by, rejection });
            }
            rows.push(row);
        }
        database.open.push(rows);
        let index = database.open.len() - 1;
        drop(state);
        if commits_now {
            end_transaction(self.world, index, true);
        }
    }

    fn remove_poison(&self) {
        let State { random, broker, .. } = &mut *self.world.state();
        broker.poison.retain(|_, _| random.bool());
    }

    /// `pgcourier dead-letters discard`.
    fn discard(&self) {
        let state = &mut *self.world.state();
        let mut all = state.database.dead_letters.values_mut();
        let Some(parked) = all.find(|parked| parked.is_rejected && !parked.is_discarded) else {
            return;
        };
        (parked.is_discarded, parked.retry_at) = (true, Some(Instant::now()));
        let Message { id, shard, seq, .. } = parked.message;
        let generation = state.database.shards[usize::from(shard)].term.generation;
        state.database.discarded.insert(id, generation);
        state.note(shard as Shard, "discarded", [seq]);
    }

    fn replay(&self) {
        if self.broker_has_recovered() {
            let State { random, database, .. } = &mut *self.world.state();
            let since = random
                .bool()
                .then(|| Timestamp::from_second(random.i64(0..=self.published)).unwrap());
            let pattern = (random.u8(..3) == 0).then(|| random.choice(CHANNELS).unwrap().into());
            database.ask_replay(&Replay { since, pattern, ..Replay::default() });
        }
    }

    fn cancel_replay(&self) {
        if self.broker_has_recovered() {
            self.world.state().database.cancel_replay();
        }
    }

    fn reshard(&mut self) {
        if !self.broker_has_recovered() || !self.world.state().database.open.is_empty() {
            return;
        }
        let (count, before) = {
            let state = &mut *self.world.state();
            let (count, before) = (state.random.usize(1..=3), state.database.shards.len());
            state.database.reshard(count);
            state.note(0, "resharded", [count as i64]);
            (count, before)
        };
        // Every relay starts a new session, unless it has died.
        for shard in 0..before {
            let how = if shard >= count { Takeover::Kill } else { Takeover::Drain };
            self.relays.take_over(shard as Shard, how);
        }
        self.relays.lead_new_shards();
    }

    fn start_or_end_outage(&mut self) {
        let state = &mut *self.world.state();
        if state.broker.outage.take().is_none() && !std::mem::replace(&mut self.had_outage, true) {
            let rejections = [Rejection::unexplained(OUTAGE), Rejection::unavailable(OUTAGE)];
            state.broker.outage = state.random.choice(rejections);
            state.note(0, "refusing everything", []);
        }
    }

    /// Takes a dump, or else restores the one that was taken. The dump can have the very terms that the
    /// leaders are in. Their sessions end, as the real ones do.
    fn dump_or_restore(&mut self) {
        let state = &mut self.world.state();
        if !state.database.open.is_empty()
            || !self.lost.is_empty()
            || !state.before_restore.is_empty()
        {
            return;
        }
        let Some(dump) = self.dump.take().filter(|dump| dump.version == state.database.version)
        else {
            self.dump = Some(state.database.clone());
            return;
        };
        state.before_restore = state.database.stream.iter().map(|message| message.id).collect();
        let shards = dump.shards.len() as Shard;
        state.database = dump;
        state.note(0, "database restored", []);
        MutexGuard::unlocked(state, || {
            (0..shards).for_each(|shard| self.relays.take_over(shard, Takeover::Kill));
        });
    }

    /// Ends a term behind its leader's back, as an operator who edits the cursor does.
    fn supersede(&self, shard: Shard) {
        self.world.state().database.shards[shard as usize].term.number += 1;
    }

    /// Makes an exactly-once broker lose its last few commits, as in a failover.
    fn send_broker_back(&mut self) {
        let was_restored = !self.world.state().before_restore.is_empty();
        if self.world.setup.kind == SinkKind::AtLeastOnce
            || was_restored
            || !self.broker_has_recovered()
        {
            return;
        }
        let state = &mut *self.world.state();
        self.lost.clear();
        for _ in 0..state.random.usize(1..5) {
            let Some(last) = state.broker.log.pop() else { return };
            let lost = BrokerCopy::of(last.position.as_ref()).unwrap();
            let left = BrokerCopy::of(state.broker.position(last.shard));
            if !left.is_some_and(|left| is_recoverable(&state.database, &last, &left)) {
                return state.broker.log.push(last);
            }
            state.broker.failovers += 1;
            state.note(
                last.shard,
                "broker went back",
                last.messages.iter().map(|message| message.seq),
            );
            self.lost.push((last.shard, lost));
        }
    }

    /// Whether the broker has again all that it has lost. Until then, a replay or a reshard would go
    /// beyond what [`is_recoverable`] describes.
    fn broker_has_recovered(&self) -> bool {
        let State { database, broker, .. } = &*self.world.state();
        self.lost.iter().all(|(shard, lost)| {
            let now = BrokerCopy::of(broker.position(*shard)).unwrap();
            let is_missing =
                |row: &Message| lost.cursor.covers(row.seq) && !now.cursor.covers(row.seq);
            now.generation > lost.generation
                || (now.releases >= lost.releases && !database.rows(*shard).any(is_missing))
        })
    }
}

/// Whether the relay promises to send `write` again, in order, if the broker's cursor goes back to
/// `left`. It does not if that goes back past a reshard or the start of a replay, or into a replay that
/// the database has forgotten.
fn is_recoverable(database: &Database, write: &Write, left: &BrokerCopy) -> bool {
    let row = &database.shards[write.shard as usize];
    let is_current = |message: &Message| message.seq >> SHARD_MAP_SHIFT == database.version;
    let replay_allows = match &row.replay {
        None => row.term.generation == 0 || !left.cursor.has_gaps(),
        Some((ReplayState::Begun, _)) => true,
        Some(_) => false,
    };
    left.generation == row.term.generation
        && replay_allows
        && write.messages.iter().all(is_current)
        && database.rows(write.shard).all(|row| is_current(row) || left.cursor.covers(row.seq))
}
