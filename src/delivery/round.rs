//! What one call of a sink settled.

use std::collections::HashSet;

use pgcourier_sinks::{Message, Outcome, Rejection};

#[derive(Default)]
pub(super) struct SendResult {
    pub(super) delivered: Vec<Message>,
    /// In the batch's order.
    pub(super) rejected: Vec<(Message, Rejection)>,
}

impl SendResult {
    /// Takes out all of `messages`, as delivered.
    pub(super) fn all(messages: &mut Vec<Message>) -> Self {
        Self { delivered: std::mem::take(messages), rejected: Vec::new() }
    }

    /// Takes the settled messages out of `messages`.
    ///
    /// An outcome counts only if everything before it on its channel was acknowledged. So when a
    /// broker acknowledges 2 and 3 but not 1, all three go again, and the channel ends on 3.
    pub(super) fn in_order(messages: &mut Vec<Message>, outcomes: Vec<Outcome>) -> Self {
        if outcomes.iter().all(|outcome| *outcome == Outcome::Acknowledged) {
            return Self::all(messages);
        }
        let (mut round, mut broken) = (Self::default(), HashSet::new());
        for (message, outcome) in std::mem::take(messages).into_iter().zip(outcomes) {
            match outcome {
                _ if broken.contains(&message.channel) => messages.push(message),
                Outcome::Acknowledged => round.delivered.push(message),
                Outcome::Rejected(rejection) => {
                    broken.insert(message.channel.clone());
                    round.rejected.push((message, rejection));
                }
                Outcome::Unknown => {
                    broken.insert(message.channel.clone());
                    messages.push(message);
                }
            }
        }
        round
    }

    /// Takes out the messages at these indexes, for which a once-only sink stored nothing.
    pub(super) fn refused(
        messages: &mut Vec<Message>,
        mut rejections: Vec<(usize, Rejection)>,
    ) -> Self {
        rejections.sort_by_key(|(index, _)| *index);
        rejections.dedup_by_key(|(index, _)| *index);
        let (mut round, mut rejections) = (Self::default(), rejections.into_iter().peekable());
        for (index, message) in std::mem::take(messages).into_iter().enumerate() {
            match rejections.next_if(|(at, _)| *at == index) {
                Some((_, rejection)) => round.rejected.push((message, rejection)),
                None => messages.push(message),
            }
        }
        round
    }

    pub(super) fn is_empty(&self) -> bool {
        self.delivered.is_empty() && self.rejected.is_empty()
    }
}
