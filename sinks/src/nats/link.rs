//! Telling a slow connection from a dead one, and a slow connection from a silent stream.
//!
//! Every request takes a numbered [`Ticket`]. The server reads a connection in order, so once it has
//! answered request 8 it has received request 7. If 7 is still unanswered, the network is not why.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_nats::Statistics;
use parking_lot::Mutex;

/// How often something that waits looks at the link.
pub(super) const TICK: Duration = Duration::from_millis(100);
/// The client does not expose its socket, so bytes that the socket has buffered are out of sight
/// until the server answers. This is as many as Linux buffers by default.
const SOCKET_BUFFER: usize = 4 << 20;
/// Those bytes are assumed to leave at this many a second, or faster.
const MIN_RATE: usize = 32 << 10;
/// Smaller writes are no sign of progress, because the socket of a dead connection takes them too.
const MIN_WRITE: u64 = 64 << 10;

pub(super) struct Link {
    statistics: Arc<Statistics>,
    issued: AtomicU64,
    /// The highest ticket that was answered.
    answered: AtomicU64,
    /// The ticket of the message that a stream answered most recently.
    latest_ack: AtomicU64,
    /// The sizes of the large messages whose tickets still exist.
    large: Mutex<Vec<Weak<usize>>>,
}

/// Keep it for as long as the answer is awaited.
pub(super) struct Ticket {
    pub(super) number: u64,
    _large: Option<Arc<usize>>,
}

impl Link {
    pub(super) fn new(statistics: Arc<Statistics>) -> Self {
        let (issued, answered, latest_ack, large) = Default::default();
        Self { statistics, issued, answered, latest_ack, large }
    }

    /// Call just before sending this many `bytes`.
    pub(super) fn ticket(&self, bytes: usize) -> Ticket {
        let _large = (bytes > MIN_RATE).then(|| {
            let (size, mut large) = (Arc::new(bytes), self.large.lock());
            large.retain(|size| size.strong_count() > 0);
            large.push(Arc::downgrade(&size));
            size
        });
        Ticket { number: self.issued.fetch_add(1, Relaxed) + 1, _large }
    }

    pub(super) fn record_answer(&self, ticket: &Ticket) {
        self.answered.fetch_max(ticket.number, Relaxed);
    }

    pub(super) fn record_ack(&self, ticket: &Ticket) {
        self.record_answer(ticket);
        self.latest_ack.store(ticket.number, Relaxed);
    }

    pub(super) fn latest_ack(&self) -> u64 {
        self.latest_ack.load(Relaxed)
    }

    /// Whether the server is known to have received the request with this ticket.
    pub(super) fn has_arrived(&self, number: u64) -> bool {
        self.answered.load(Relaxed) >= number
    }

    /// The size of the largest large message that awaits an answer, if there is one.
    pub(super) fn largest(&self) -> Option<usize> {
        self.large.lock().iter().filter_map(|size| Some(*size.upgrade()?)).max()
    }

    /// Returns once nothing has been read or written for `timeout`, plus the time that a large message
    /// may need to leave the socket's buffer. For 1 MiB, that is 32 s more.
    pub(super) async fn stalled(&self, timeout: Duration) {
        let Statistics { in_bytes, out_bytes, .. } = &*self.statistics;
        let counts = || (in_bytes.load(Relaxed), out_bytes.load(Relaxed));
        let allowance = || (self.largest().unwrap_or(0).min(SOCKET_BUFFER) / MIN_RATE) as u64;
        let (mut before, mut quiet) = (counts(), Duration::ZERO);
        loop {
            tokio::time::sleep(TICK).await;
            quiet += TICK;
            let now @ (read, written) = counts();
            if read > before.0 || written >= before.1 + MIN_WRITE {
                (before, quiet) = (now, Duration::ZERO);
            } else if quiet >= timeout + Duration::from_secs(allowance()) {
                return;
            }
        }
    }
}
