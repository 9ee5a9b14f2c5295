//! What the NATS client reports in the background: denied publishes, and the end of the connection.

use std::collections::HashMap;

use async_nats::{Event, ServerError};
use tokio::sync::watch;

/// The most denied subjects to remember. At the next one, the connection is replaced.
const MAX_DENIED: usize = 10_000;

/// Records the client's events, and marks the connection as broken when it is dropped.
///
/// This is how the client is supervised. async-nats spawns two tasks and returns no handle to either.
/// One drives the socket and sends events. The other receives them and owns the event callback, which
/// owns this value. If the first task ends or panics, the second sees its queue close and ends too.
/// So whichever task stops, or if their whole thread does, this value is dropped.
pub(super) struct EventRecorder(pub(super) watch::Sender<Events>);

impl EventRecorder {
    pub(super) fn record(&self, event: Event) {
        self.0.send_modify(|events| events.record(event));
    }
}

impl Drop for EventRecorder {
    fn drop(&mut self) {
        self.0.send_modify(|events| {
            events.broken.get_or_insert("the client stopped unexpectedly".into());
        });
    }
}

/// What the client has reported, in the order that it read it from the server.
#[derive(Default)]
pub(super) struct Events {
    /// Why the connection can no longer be used, once that is so.
    pub(super) broken: Option<String>,
    /// Subjects on which a publish was denied, each with the value of `denials` at its latest
    /// denial.
    pub(super) denied: HashMap<String, usize>,
    /// How many publishes were denied.
    pub(super) denials: usize,
    /// How many messages arrived for a subscription that was full.
    pub(super) overflows: usize,
}

impl Events {
    /// Whether a publish to `subject` has been denied since `denials` had that value.
    pub(super) fn is_denied_since(&self, subject: &str, denials: usize) -> bool {
        self.denied.get(subject).is_some_and(|at| *at > denials)
    }

    fn record(&mut self, event: Event) {
        match event {
            Event::SlowConsumer(_) => self.overflows += 1,
            Event::ServerError(error) => match denied_subject(&error) {
                Some(subject) if self.denied.len() < MAX_DENIED => {
                    self.denials += 1;
                    self.denied.insert(subject, self.denials);
                }
                _ => _ = self.broken.get_or_insert(error.to_string()),
            },
            Event::Disconnected | Event::Closed => {
                self.broken.get_or_insert("the connection was lost".into());
            }
            _ => {}
        }
    }
}

/// The subject in a permissions error. The server quotes it with Go's syntax, which a JSON parser
/// can read because the sink has already escaped the subject.
fn denied_subject(error: &ServerError) -> Option<String> {
    let ServerError::Other(text) = error else { return None };
    let (_, quoted) = text.split_once("Violation for Publish to ")?;
    serde_json::Deserializer::from_str(quoted).into_iter().next()?.ok()
}
