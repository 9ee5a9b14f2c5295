//! What a sink knows about its topics, and which of them to ask about next. It does no I/O: that is
//! in [`lookups`](super::lookups).
//!
//! All of a sink's producers share it. If each had a partition count of its own, a channel would go
//! back and forth between two partitions from when one learns of a new count until all have.
//!
//! A broker gives the same answer for a topic that is missing and for one that it has just begun to
//! create. So a topic is at first only unavailable, and counts as missing once that answer has
//! lasted for a [grace period](Directory::grace).

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;

use super::codes;
use super::layout::{Answer, Layout, Partition};
use super::topic_settings::TopicSettings;
use crate::Rejection;

/// A topic in use is looked up again this often. It is less often if there are many, to keep to
/// about one lookup in each `REFRESH_SPACING`.
const MIN_REFRESH: Duration = Duration::from_secs(5);
const MAX_REFRESH: Duration = Duration::from_secs(60);
const REFRESH_SPACING: Duration = Duration::from_millis(20);
/// The same, for a topic that cannot be written to or is in doubt.
const TROUBLE_REFRESH: Duration = Duration::from_millis(500);
/// For how long a refusal says anything about the present.
const REFUSAL_LASTS: Duration = Duration::from_secs(5);
/// For how long a broker may lag behind the others, and show too few partitions.
const LAG: Duration = Duration::from_secs(3);
/// The grace period where nothing creates topics automatically.
const SHORT_GRACE: Duration = Duration::from_millis(1500);
const SETTING_LASTS: Duration = Duration::from_secs(60);
/// A topic that has not been used for this long is forgotten.
const UNUSED: Duration = Duration::from_secs(600);
/// Further topics are unavailable until there is room.
const MAX_QUEUED: usize = 65_536;

/// A topic's partitions, or why it cannot be written to.
pub(super) type Lookup = Result<Layout, Rejection>;

pub(super) struct Directory {
    entries: HashMap<String, Entry>,
    /// The topics that are yet to be asked about.
    queue: VecDeque<String>,
    /// How long a new topic may take to appear.
    propagation: Duration,
    /// Whether asking about a topic creates it, if that is known.
    pub(super) auto_creates: Option<bool>,
    /// Whether the sink creates a missing topic itself, when it asks for that topic by name.
    pub(super) creates_topics: bool,
    /// Whether the sink writes in transactions.
    pub(super) is_transactional: bool,
    /// When a missing topic last appeared.
    appeared: Option<Instant>,
}

struct Entry {
    state: State,
    /// When the request was sent that `state` is the answer to.
    asked: Option<Instant>,
    used: Instant,
    /// Whether it is in the queue, or is being asked about.
    is_pending: bool,
    /// The partition count that channels were last spread over.
    spread_over: usize,
    /// For how long the answers have been `Missing` or `Shrunk`.
    unsettled: Duration,
    /// The topic's settings, and when they were read.
    settings: Option<(Instant, TopicSettings)>,
    /// Why the sink's last attempt to create it failed.
    creation_error: Option<String>,
}

enum State {
    Unknown,
    /// It was not in the list of all topics. Only asking for it by name shows why, or creates it.
    Unlisted,
    Found(Arc<[Partition]>),
    /// It has fewer partitions than before. Either it has been made anew, or the broker lags.
    Shrunk,
    Missing,
    Refused(Code),
}

impl Entry {
    fn is_younger_than(&self, age: Duration, now: Instant) -> bool {
        self.asked.is_some_and(|asked| now - asked < age)
    }

    fn bars_transactions(&self) -> bool {
        self.settings.is_some_and(|(_, settings)| settings.may_refuse_markers)
    }

    /// Whether the sink may write to it. If not, someone may be fixing that, so the answer is soon outdated.
    fn is_writable(&self, is_transactional: bool) -> bool {
        matches!(self.state, State::Found(_)) && !(is_transactional && self.bars_transactions())
    }

    fn is_usable(&self, is_transactional: bool, now: Instant) -> bool {
        self.is_writable(is_transactional) || self.is_younger_than(REFUSAL_LASTS, now)
    }

    fn needs_settings(&self, answer: &Answer, is_transactional: bool, now: Instant) -> bool {
        let Ok(partitions) = answer else { return false };
        let are_due = self.settings.is_none_or(|(read, settings)| {
            // A transaction needs them up to date, but a broker logs each request that it denies.
            now - read >= SETTING_LASTS || (is_transactional && settings.were_read)
        });
        are_due && (is_transactional || partitions.iter().any(Partition::lacks_replicas))
    }
}

impl Directory {
    pub(super) fn new(propagation: Duration, auto_creates: Option<bool>) -> Self {
        let (entries, queue) = Default::default();
        Self {
            entries,
            queue,
            propagation,
            auto_creates,
            creates_topics: false,
            is_transactional: false,
            appeared: None,
        }
    }

    /// For how long a topic must be absent to count as missing.
    ///
    /// Where topics are being created, it is long: a broker that is asked for thousands takes minutes.
    /// It still ends, because a broker does not say that it has failed to create one.
    fn grace(&self, now: Instant) -> Duration {
        let have_appeared = self.appeared.is_some_and(|at| now - at < self.propagation);
        match self.auto_creates {
            Some(false) => self.propagation.min(SHORT_GRACE),
            None if !have_appeared => self.propagation,
            _ => 10 * self.propagation,
        }
    }

    fn refresh_interval(&self) -> Duration {
        (REFRESH_SPACING * self.entries.len() as u32).clamp(MIN_REFRESH, MAX_REFRESH)
    }

    /// Notes that there is a message for topic `name`, and queues a lookup if one is due.
    pub(super) fn want(&mut self, name: &str, now: Instant) {
        let refresh = self.refresh_interval();
        let Some(entry) = self.entries.get_mut(name) else {
            if self.entries.len() == self.entries.capacity() {
                self.entries.retain(|_, entry| entry.is_pending || now - entry.used < UNUSED);
            }
            let entry = Entry {
                state: State::Unknown,
                asked: None,
                used: now,
                is_pending: false,
                spread_over: 0,
                unsettled: Duration::ZERO,
                settings: None,
                creation_error: None,
            };
            self.entries.insert(name.into(), entry);
            return self.doubt(name, now);
        };
        entry.used = now;
        if !entry.is_writable(self.is_transactional) || !entry.is_younger_than(refresh, now) {
            self.doubt(name, now);
        }
    }

    /// Queues a lookup of topic `name`, unless there has just been one.
    pub(super) fn doubt(&mut self, name: &str, now: Instant) {
        if let Some(entry) = self.entries.get_mut(name)
            && !entry.is_pending
            && !entry.is_younger_than(TROUBLE_REFRESH, now)
            && self.queue.len() < MAX_QUEUED
        {
            entry.is_pending = true;
            self.queue.push_back(name.into());
        }
    }

    /// Whether a send that `began` then should wait for the lookup of `name`. A topic in steady use
    /// is refreshed early enough that none does.
    pub(super) fn is_awaited(&self, name: &str, began: Instant) -> bool {
        self.entries.get(name).is_some_and(|entry| {
            let age = match entry.is_writable(self.is_transactional) {
                true => 2 * self.refresh_interval(),
                false => TROUBLE_REFRESH,
            };
            entry.is_pending && !entry.is_younger_than(age, began)
        })
    }

    /// Whether [`get`](Self::get) has more to say than that there is no answer yet.
    pub(super) fn knows(&self, name: &str, now: Instant) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.is_usable(self.is_transactional, now))
    }

    /// An outdated refusal blames no message, but its reason is still given. It becomes the error of a
    /// dead letter whose retry does not get a new answer in time, and stays that until the next retry.
    pub(super) fn get(&self, name: &str, now: Instant) -> Lookup {
        let Some(entry) = self.entries.get(name).filter(|entry| entry.asked.is_some()) else {
            return Err(Rejection::unavailable(format!("topic {name:?} is being looked up")));
        };
        let is_usable = entry.is_usable(self.is_transactional, now);
        self.latest_answer(name, entry, now).map_err(|refusal| match is_usable {
            true => refusal,
            false => Rejection::unavailable(format!("{} (as of the last lookup)", refusal.reason)),
        })
    }

    fn latest_answer(&self, name: &str, entry: &Entry, now: Instant) -> Lookup {
        let unavailable = |why: &str| Rejection::unavailable(format!("topic {name:?} {why}"));
        Err(match &entry.state {
            State::Found(partitions) => {
                let settings = entry.settings.map(|(_, settings)| settings).unwrap_or_default();
                match settings.transaction_problem(name).filter(|_| self.is_transactional) {
                    Some(problem) => Rejection::transient(problem),
                    None => {
                        let min_in_sync = settings.min_in_sync;
                        return Ok(Layout { partitions: partitions.clone(), min_in_sync });
                    }
                }
            }
            // The cause is the sink's settings or its user's rights, and no message's fault.
            State::Missing if self.creates_topics => match &entry.creation_error {
                Some(error) => {
                    unavailable(&format!("cannot be created; check create_topics: {error}"))
                }
                None => unavailable("is being created"),
            },
            State::Missing if entry.unsettled >= self.grace(now) => {
                Rejection::transient(format!("topic {name:?} does not exist"))
            }
            State::Missing | State::Unlisted | State::Unknown => unavailable("does not exist yet"),
            State::Shrunk => unavailable("has fewer partitions than before"),
            State::Refused(code) => codes::rejection(name, *code)
                .unwrap_or_else(|| unavailable(&format!("cannot be looked up: {code}"))),
        })
    }

    /// Why `partition` of topic `name` can take nothing for now, if that is so.
    pub(super) fn outage(&self, name: &str, partition: usize, now: Instant) -> Option<Rejection> {
        self.get(name, now).map_or_else(Some, |layout| layout.outage(name, partition))
    }

    pub(super) fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Takes the next topic to ask about. Follow with [`answered`](Self::answered) or
    /// [`give_up`](Self::give_up).
    pub(super) fn next(&mut self) -> Option<String> {
        self.queue.pop_front()
    }

    pub(super) fn answered(&mut self, name: &str, asked: Instant, answer: Answer) {
        self.record(name, asked, answer);
        if let Some(entry) = self.entries.get_mut(name) {
            entry.is_pending = false;
        }
    }

    /// Drops every pending lookup.
    pub(super) fn give_up(&mut self) {
        self.queue.clear();
        self.entries.values_mut().for_each(|entry| entry.is_pending = false);
    }

    /// Takes in the `answer` to a request that was sent at `asked`.
    pub(super) fn record(&mut self, name: &str, asked: Instant, answer: Answer) {
        let Some(entry) = self.entries.get_mut(name) else { return };
        let before = entry.asked.unwrap_or(asked);
        if asked < before {
            return;
        }
        entry.unsettled = match entry.state {
            // Time without answers does not count. The cluster may have been down.
            State::Missing | State::Shrunk => entry.unsettled + REFUSAL_LASTS.min(asked - before),
            _ => Duration::ZERO,
        };
        if answer.is_ok() && matches!(entry.state, State::Missing) {
            self.appeared = Some(asked);
        }
        entry.asked = Some(asked);
        entry.state = match answer {
            Ok(found) if found.len() < entry.spread_over && entry.unsettled < LAG => State::Shrunk,
            Ok(found) => {
                entry.spread_over = found.len();
                State::Found(found)
            }
            Err(Code::UnknownTopicOrPartition | Code::UnknownTopic) => State::Missing,
            Err(code) => State::Refused(code),
        };
    }

    /// Takes in a list of all topics, as the answer for as many of the queued ones as possible.
    pub(super) fn listed(&mut self, asked: Instant, all: &HashMap<String, Answer>) {
        for name in std::mem::take(&mut self.queue) {
            let Some(entry) = self.entries.get_mut(&name) else { continue };
            match (all.get(&name), &entry.state) {
                (Some(answer), _)
                    if !entry.needs_settings(answer, self.is_transactional, asked) =>
                {
                    self.answered(&name, asked, answer.clone());
                }
                (None, State::Missing) if self.creates_topics => self.queue.push_back(name),
                (None, State::Missing) => {
                    self.answered(&name, asked, Err(Code::UnknownTopicOrPartition));
                }
                (None, State::Unknown | State::Unlisted) => {
                    (entry.state, entry.asked) = (State::Unlisted, Some(asked));
                    self.queue.push_back(name);
                }
                _ => self.queue.push_front(name),
            }
        }
    }

    /// Whether it takes the topic's settings to tell what `answer` means.
    pub(super) fn needs_settings(&self, name: &str, answer: &Answer, now: Instant) -> bool {
        self.entries
            .get(name)
            .is_some_and(|entry| entry.needs_settings(answer, self.is_transactional, now))
    }

    pub(super) fn set_creation_error(&mut self, name: &str, error: Option<String>) {
        if let Some(entry) = self.entries.get_mut(name) {
            entry.creation_error = error;
        }
    }

    /// A failed read does not replace settings that bar transactions.
    pub(super) fn set_settings(&mut self, name: &str, settings: TopicSettings, now: Instant) {
        if let Some(entry) = self.entries.get_mut(name)
            && (settings.were_read || !(self.is_transactional && entry.bars_transactions()))
        {
            entry.settings = Some((now, settings));
        }
    }

    /// Notes that a record for `partition` has timed out. If brokers answer, the partition lacks
    /// replicas, and the user may not read how many it needs, then it is taken to need more.
    pub(super) fn timed_out(&mut self, name: &str, partition: usize, now: Instant) {
        if let Some(entry) = self.entries.get_mut(name)
            && entry.is_younger_than(REFUSAL_LASTS, now)
            && let Some((read, settings @ TopicSettings { min_in_sync: None, .. })) =
                &mut entry.settings
            && let State::Found(partitions) = &entry.state
            && let Some(partition) = partitions.get(partition).filter(|it| it.lacks_replicas())
        {
            (*read, settings.min_in_sync) = (now, Some(partition.in_sync + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Blame;

    const MISSING: Answer = Err(Code::UnknownTopicOrPartition);

    fn found(partitions: usize, in_sync: usize) -> Answer {
        Ok(vec![Partition { has_leader: true, in_sync, replicas: 3 }; partitions].into())
    }

    /// A directory with the one topic "t", and a clock that counts seconds.
    fn directory(auto_creates: Option<bool>) -> (Directory, impl Fn(u64) -> Instant) {
        let (mut directory, start) =
            (Directory::new(Duration::from_secs(30), auto_creates), Instant::now());
        directory.want("t", start);
        (directory, move |seconds| start + Duration::from_secs(seconds))
    }

    /// The first of these seconds, each with a lookup, at which the topic counts as missing.
    fn missing_at(
        auto_creates: Option<bool>,
        seconds: impl IntoIterator<Item = u64>,
    ) -> Option<u64> {
        let (mut directory, at) = directory(auto_creates);
        seconds.into_iter().find(|second| {
            directory.record("t", at(*second), MISSING);
            directory.get("t", at(*second)).is_err_and(|it| it.blame == Blame::Message)
        })
    }

    #[test]
    fn a_topic_is_missing_only_when_it_has_had_time_to_be_created() {
        assert_eq!(missing_at(Some(false), 0..1000), Some(2));
        assert_eq!(missing_at(None, 0..1000), Some(30));
        assert_eq!(missing_at(Some(true), 0..1000), Some(300));
        assert_eq!(missing_at(None, [0, 1000, 1001]), None, "an outage is no such time");
    }

    #[test]
    fn an_outdated_refusal_keeps_its_reason_and_blames_no_message() {
        for code in [Code::UnknownTopicOrPartition, Code::TopicAuthorizationFailed] {
            let (mut directory, at) = directory(Some(false));
            (0..=2).for_each(|second| directory.record("t", at(second), Err(code)));
            let [current, outdated] =
                [2, 60].map(|second| directory.get("t", at(second)).err().unwrap());
            assert_eq!([current.blame, outdated.blame], [Blame::Message, Blame::Destination]);
            assert_eq!(outdated.reason, current.reason + " (as of the last lookup)");
        }
    }

    #[test]
    fn a_topic_whose_settings_bar_transactions_is_looked_up_again_for_each_retry() {
        let (mut directory, at) = directory(None);
        directory.is_transactional = true;
        let barred = TopicSettings { were_read: true, may_refuse_markers: true, min_in_sync: None };
        directory.set_settings("t", barred, at(0));
        directory.answered("t", at(0), found(1, 3));
        assert!(directory.get("t", at(0)).is_err_and(|it| it.blame == Blame::Message));

        directory.want("t", at(1));
        assert!(directory.is_awaited("t", at(1)));
        assert!(directory.get("t", at(60)).is_err_and(|it| it.blame == Blame::Destination));
        directory.set_settings("t", TopicSettings::default(), at(60));
        assert!(directory.get("t", at(60)).is_err(), "settings that cannot be read lift no bar");
        directory.set_settings("t", TopicSettings { may_refuse_markers: false, ..barred }, at(60));
        directory.answered("t", at(60), found(1, 3));
        assert!(directory.get("t", at(60)).is_ok());
    }

    #[test]
    fn a_partition_count_falls_only_if_the_brokers_keep_to_it() {
        let (mut directory, at) = directory(None);
        let counts = [(0, 3), (1, 6), (2, 3), (3, 6), (2, 3), (4, 3), (6, 3), (7, 3)];
        let used = counts.map(|(second, count)| {
            directory.record("t", at(second), found(count, 3));
            directory.get("t", at(second)).ok().map(|layout| layout.partitions.len())
        });
        assert_eq!(used, [Some(3), Some(6), None, Some(6), Some(6), None, None, Some(3)]);
    }

    #[test]
    fn a_list_answers_for_the_topics_in_it_and_leaves_the_others_to_be_asked_by_name() {
        let (mut directory, at) = directory(None);
        directory.want("absent", at(0));
        directory.listed(at(0), &HashMap::from([("t".into(), found(1, 3))]));
        assert!(directory.get("t", at(0)).is_ok() && !directory.is_awaited("absent", at(0)));
        assert_eq!([directory.next(), directory.next()], [Some("absent".into()), None]);
    }

    #[test]
    fn a_timeout_stands_in_for_a_minimum_of_replicas_that_cannot_be_read() {
        let (mut directory, at) = directory(None);
        directory.record("t", at(0), found(1, 1));
        directory.set_settings("t", TopicSettings::default(), at(0));
        assert!(directory.outage("t", 0, at(0)).is_none());
        directory.timed_out("t", 0, at(1));
        assert!(directory.outage("t", 0, at(1)).is_some());
        directory.record("t", at(2), found(1, 2));
        assert!(directory.outage("t", 0, at(2)).is_none());
    }
}
