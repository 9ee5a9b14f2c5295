//! Stands in for the election: it keeps a leader on every shard, and replaces one that has gone.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::broker::Rejecter;
use super::database::ReplayState;
use super::sinks::{ScriptedSink, ScriptedStep};
use super::store::Session;
use super::world::{SinkKind, World};
use crate::config::{self, Destination, Route, SinkConfig, Start};
use crate::cursor::Shard;
use crate::delivery::{ShardContext, ShardStore, SinkState, lead};
use crate::feed::{Budget, LargeRows};
use crate::metrics::{Meters, Metrics};
use crate::registry::BuiltSink;
use crate::tick::Ticks;

const HEARTBEAT: Duration = Duration::from_millis(400);
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(100);

/// The sink selects only messages with this header.
pub(super) const SELECTED: &str = "selected";

/// How a leader's time ends.
#[derive(Clone, Copy)]
pub(super) enum Takeover {
    /// It stops at once, and its last checkpoint is lost.
    Kill,
    /// It loses its lock, but a request that it has sent may still reach the broker.
    Freeze,
    /// It hands over in good order.
    Drain,
    /// The broker stops accepting its password, and it hands over a while later.
    Misconfigure,
}

pub(super) struct Relays {
    world: Arc<World>,
    /// For each shard, its latest leader.
    leaders: Vec<Arc<Mutex<Option<Leader>>>>,
    elections: JoinSet<()>,
}

struct Leader {
    session: Arc<Session>,
    drain: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Relays {
    pub(super) fn start(world: &Arc<World>) -> Self {
        let mut relays =
            Self { world: world.clone(), leaders: Vec::new(), elections: JoinSet::new() };
        relays.lead_new_shards();
        relays
    }

    pub(super) fn lead_new_shards(&mut self) {
        for shard in self.leaders.len()..self.world.state().database.shards.len() {
            self.leaders.push(Arc::default());
            self.elections.spawn(elect(
                self.world.clone(),
                shard as Shard,
                self.leaders[shard].clone(),
            ));
        }
    }

    pub(super) fn take_over(&self, shard: Shard, how: Takeover) {
        let Some(Leader { session, drain, task }) = &*self.leaders[shard as usize].lock() else {
            return;
        };
        let what = match how {
            Takeover::Kill => {
                task.abort();
                session.lost.cancel();
                "leader killed"
            }
            Takeover::Freeze => {
                session.lost.cancel();
                "leader frozen"
            }
            Takeover::Drain => {
                drain.cancel();
                "leader drained"
            }
            Takeover::Misconfigure => {
                session.is_misconfigured.store(true, Ordering::Relaxed);
                let drain = drain.clone();
                tokio::spawn(async move {
                    sleep(5 * HEARTBEAT).await;
                    drain.cancel();
                });
                "leader misconfigured"
            }
        };
        self.world.state().note(shard, what, []);
    }
}

async fn elect(world: Arc<World>, shard: Shard, current: Arc<Mutex<Option<Leader>>>) {
    let meters = Metrics::new().of_sink("simulated");
    // The leader before the current one runs on, as a frozen process does when it wakes up.
    let mut _previous;
    loop {
        let (session, drain) = (Session::new(&world, shard), CancellationToken::new());
        let (context, held) = (context(&session, &drain, meters.clone()), session.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            if let Err(error) = lead(context).await {
                held.world.state().violations.push(format!("the leader gave up: {error}"));
            }
            let _ = held.flush().await;
            held.lost.cancel();
        }));
        _previous = current.lock().replace(Leader { session: session.clone(), drain, task });
        tokio::select! {
            biased;
            () = session.lost.cancelled() => {}
            () = write_checkpoints(&session) => {}
            () = send_heartbeats(&session) => {}
        }
        let vacancy = world.state().random.u64(1..400);
        sleep(Duration::from_millis(vacancy)).await;
    }
}

async fn write_checkpoints(session: &Arc<Session>) {
    loop {
        session.moved.notified().await;
        sleep(CHECKPOINT_INTERVAL).await;
        let _ = session.flush().await;
    }
}

async fn send_heartbeats(session: &Session) {
    loop {
        sleep(HEARTBEAT).await;
        let database = &session.world.state().database;
        if database.parked_in(session.shard).any(|parked| parked.is_due()) {
            session.signals.redelivery_due.notify_one();
        }
        if database.shards[session.shard as usize]
            .replay
            .as_ref()
            .is_some_and(|(state, _)| *state != ReplayState::Begun)
        {
            session.signals.replay_requested.notify_one();
        }
    }
}

fn context(session: &Arc<Session>, drain: &CancellationToken, meters: Meters) -> ShardContext {
    let (world, sink) = (&session.world, Arc::new(ScriptedSink(session.clone())));
    let mut settings = SinkConfig::new("simulated", config::SinkKind::Stdout(Default::default()));
    settings.match_headers.insert(SELECTED.into(), "".into());
    let built = BuiltSink {
        programs: None,
        claimed_keys: Vec::new(),
        encoder: None,
        route: Route::new(&settings),
        origin: Arc::new(crate::registry::Origin::of(&settings)),
        name: settings.name,
        ephemeral: false,
        start: Start::Earliest,
        on_reject: world.setup.on_reject,
        destination: match world.setup.kind {
            SinkKind::AtLeastOnce => Destination::AtLeastOnce(sink),
            SinkKind::ExactlyOnce | SinkKind::Staging => Destination::Once(sink),
        },
        digests: serde_json::Value::Null,
    };
    let mut sink = SinkState::new(built, Budget::new(&LargeRows::for_sinks(1)), meters, None);
    // Any payload makes a message large.
    sink.budget.batch_bytes = 0;
    for role in [Rejecter::Transform, Rejecter::Encoder] {
        sink.steps.0.push(Arc::new(ScriptedStep(session.clone(), role)));
    }
    ShardContext {
        sink: Arc::new(sink),
        shard: session.shard,
        installation: Uuid::nil(),
        store: Arc::new(session.clone()),
        dead_letters: Box::new(session.clone()),
        batch_size: world.setup.batch_size,
        ticks: Ticks(world.start),
        drain: drain.clone(),
        drain_timeout: Duration::from_secs(1),
    }
}
