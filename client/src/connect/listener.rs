//! The listener: one task and one connection that watch the channels of all of a store's subscribers.
//!
//! It polls the positions of those channels in one statement, and wakes the subscribers of each
//! channel that has moved. It does not use LISTEN. Writers send a NOTIFY only when a relay is asleep,
//! and sending one for every application process that has a subscriber would slow them all down.
//!
//! The task owns the sending end of every wakeup. So if it panics, or its runtime shuts down, the
//! senders are dropped and each subscriber gets an error instead of waiting for ever. The next
//! subscriber starts a new task.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_postgres::types::Type;
use tokio_util::task::AbortOnDropHandle;

use super::login::Role;
use super::server::Server;
use super::target::Target;
use crate::error::Error;
use crate::executor::Access;
use crate::reply::Position;
use crate::retry::Alarm;
use crate::schema::Schema;
use crate::wakeups::Wakeups;

/// The shortest pause between two polls. The pause is at least four times as long as the last poll
/// took, which limits the load when there are many channels.
const MIN_PAUSE: Duration = Duration::from_millis(25);

/// By the channel's name.
type Channels = Mutex<HashMap<String, WatchedChannel>>;

#[derive(Default)]
struct WatchedChannel {
    /// As of the last poll.
    position: Position,
    wakeup: watch::Sender<()>,
}

/// The listener of each schema that has a subscriber, by the schema's name.
#[derive(Default)]
pub(super) struct Listeners(Mutex<HashMap<String, Weak<Listener>>>);

/// Each subscriber holds a reference. When the last is dropped, the task and its connection end.
struct Listener {
    /// Cannot be upgraded once the task has ended.
    channels: Weak<Channels>,
    _task: AbortOnDropHandle<()>,
}

impl Listeners {
    /// Wakeups for `channel`. Starts a listener if the schema has none running.
    pub(super) fn watch(&self, target: &Target, schema: &Schema, channel: &str) -> Wakeups {
        let mut listeners = self.0.lock();
        let slot = listeners.entry(schema.name().into()).or_default();
        let running =
            slot.upgrade().and_then(|listener| Some((listener.channels.upgrade()?, listener)));
        let (channels, listener) = running.unwrap_or_else(|| {
            let channels = Arc::<Channels>::default();
            let server = Server::new(target.clone(), Role::Primary);
            let task = tokio::spawn(listen(server, schema.clone(), channels.clone()));
            let listener = Listener {
                channels: Arc::downgrade(&channels),
                _task: AbortOnDropHandle::new(task),
            };
            (channels, Arc::new(listener))
        });
        *slot = Arc::downgrade(&listener);
        let receiver = channels.lock().entry(channel.into()).or_default().wakeup.subscribe();
        Wakeups { receiver, poll_interval: Duration::MAX, _sender: listener }
    }
}

async fn listen(server: Server, schema: Schema, channels: Arc<Channels>) {
    let sql = schema.sql("SELECT * FROM @schema@.positions($1)");
    let mut retry = Alarm::new("the subscribers' listener").retry();
    loop {
        let started = Instant::now();
        let pause = match poll(&server, &sql, &channels).await {
            Ok(()) => {
                retry.worked();
                MIN_PAUSE.max(4 * started.elapsed())
            }
            Err(error) => {
                // Wake everyone. Each subscriber then reads for itself, so it still gets its
                // messages, or else sees the error and returns it if it is permanent.
                channels.lock().values().for_each(|channel| channel.wakeup.send_replace(()));
                retry.failed(&error.to_string())
            }
        };
        tokio::time::sleep(pause).await;
    }
}

async fn poll(server: &Server, sql: &str, channels: &Channels) -> Result<(), Error> {
    let names: Vec<String> = {
        let mut channels = channels.lock();
        channels.retain(|_, channel| channel.wakeup.receiver_count() > 0);
        channels.keys().cloned().collect()
    };
    let rows = server.query(sql, &[(&names, Type::TEXT_ARRAY)], Access::ReadPrimary).await?;
    let mut positions = HashMap::<&str, _>::new();
    for row in &rows {
        let position = Position { offset: row.try_get(1)?, epoch: row.try_get(2)? };
        positions.insert(row.try_get(0)?, position);
    }
    for (name, channel) in channels.lock().iter_mut() {
        let position = positions.remove(name.as_str()).unwrap_or_default();
        if position != channel.position {
            channel.position = position;
            channel.wakeup.send_replace(());
        }
    }
    Ok(())
}
