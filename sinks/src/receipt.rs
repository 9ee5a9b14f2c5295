//! What the relay keeps in order to notice that a destination has lost messages.

use std::time::Instant;

use jiff::Timestamp;

/// Says where a destination stored the last message that it acknowledged on one topic.
///
/// It is for a destination that acknowledges a message before it is safe on disk. See
/// [`Sink::take_receipts`](crate::Sink::take_receipts).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The topic or stream.
    pub topic: String,
    /// The message's position in it.
    pub position: u64,
    /// What tells the message from another one at the same position.
    pub id: String,
    /// When the message was acknowledged.
    pub acknowledged_at: Instant,
    /// The earliest [`time`](crate::Message::time) of the messages that were acknowledged on the topic
    /// since its previous receipt. A replay has to start there to send them all again.
    pub oldest: Timestamp,
    /// Whether the sink already knows that the destination has lost the message.
    pub is_lost: bool,
}

impl Receipt {
    /// A receipt for a message that has just been acknowledged.
    pub fn new(topic: String, position: u64, id: String, oldest: Timestamp) -> Self {
        Self { topic, position, id, acknowledged_at: Instant::now(), oldest, is_lost: false }
    }
}
