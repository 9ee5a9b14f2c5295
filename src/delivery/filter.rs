//! The filter stage: which of the rows that were read are meant for the sink.

use pgcourier_sinks::Message;

use crate::config::{Pattern, Route};
use crate::cursor::Seq;
use crate::store::replay::Replay;

pub(super) struct Filter<'a> {
    route: &'a Route,
    replay: Replay,
    replay_channels: Option<Pattern>,
}

impl<'a> Filter<'a> {
    pub(super) fn new(route: &'a Route, replay: Replay) -> Self {
        Self { route, replay_channels: replay.pattern.as_deref().map(Pattern::new), replay }
    }

    pub(super) fn selects(&self, message: &Message) -> bool {
        self.route.selects(message)
            && (!self.is_replayed(message.seq) || self.replay_selects(message))
    }

    /// Whether the row at `seq` is being read again because of a replay.
    pub(super) fn is_replayed(&self, seq: Seq) -> bool {
        let span = &self.replay.span;
        let at = span.partition_point(|(_, past)| *past <= seq);
        span.get(at).is_some_and(|(first, _)| *first <= seq)
    }

    fn replay_selects(&self, message: &Message) -> bool {
        let Replay { since, until, .. } = &self.replay;
        since.is_none_or(|since| message.time >= since)
            && until.is_none_or(|until| message.time < until)
            && self.replay_channels.as_ref().is_none_or(|pattern| pattern.matches(&message.channel))
    }
}
