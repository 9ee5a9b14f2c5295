//! One connection that watches the channels of all subscribers of a store.
//!
//! It asks for their positions in one statement, and wakes those that moved. It does not LISTEN:
//! writers notify only for a sleeping relay, and making them notify for every application process
//! that has a subscriber would slow them all.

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

/// The least pause between two looks. With many channels it is four times what a look took.
const PAUSE: Duration = Duration::from_millis(25);

type Channels = Mutex<HashMap<String, watch::Sender<Position>>>;

/// The listener of each schema, while it has a subscriber.
#[derive(Default)]
pub(super) struct Listeners(Mutex<HashMap<String, Weak<Listener>>>);

/// Each subscriber holds it. With the last, its task and its connection end.
pub(super) struct Listener {
    channels: Arc<Channels>,
    _task: AbortOnDropHandle<()>,
}

impl Listeners {
    pub(super) fn watch(
        &self,
        target: &Target,
        schema: &Schema,
        channel: &str,
    ) -> (Arc<Listener>, watch::Receiver<Position>) {
        let mut listeners = self.0.lock();
        let slot = listeners.entry(schema.name().into()).or_default();
        let listener = slot.upgrade().unwrap_or_else(|| {
            let channels = Arc::<Channels>::default();
            let task = tokio::spawn(listen(
                Server::new(target.clone(), Role::Primary),
                schema.clone(),
                channels.clone(),
            ));
            Arc::new(Listener { channels, _task: AbortOnDropHandle::new(task) })
        });
        *slot = Arc::downgrade(&listener);
        let changes = listener.channels.lock().entry(channel.into()).or_default().subscribe();
        (listener, changes)
    }
}

async fn listen(server: Server, schema: Schema, channels: Arc<Channels>) {
    let (sql, mut retry) = (
        schema.sql("SELECT * FROM @schema@.positions($1)"),
        Alarm::new("the subscribers' listener").retry(),
    );
    loop {
        let started = Instant::now();
        let pause = match look(&server, &sql, &channels).await {
            Ok(()) => {
                retry.worked();
                PAUSE.max(4 * started.elapsed())
            }
            Err(error) => {
                // Each subscriber then asks for itself, and learns of an error that will last.
                channels.lock().values().for_each(|channel| channel.send_modify(|_| {}));
                retry.failed(&error.to_string())
            }
        };
        tokio::time::sleep(pause).await;
    }
}

async fn look(server: &Server, sql: &str, channels: &Channels) -> Result<(), Error> {
    let names: Vec<String> = {
        let mut channels = channels.lock();
        channels.retain(|_, channel| channel.receiver_count() > 0);
        channels.keys().cloned().collect()
    };
    let rows = server.query(sql, &[(&names, Type::TEXT_ARRAY)], Access::ReadPrimary).await?;
    let mut found: HashMap<&str, _> = rows
        .iter()
        .map(|row| (row.get(0), Position { offset: row.get(1), epoch: row.get(2) }))
        .collect();
    for (name, channel) in channels.lock().iter() {
        let now = found.remove(name.as_str()).unwrap_or_default();
        channel.send_if_modified(|last| std::mem::replace(last, now) != *last);
    }
    Ok(())
}
