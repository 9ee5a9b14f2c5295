//! Changing one channel in memory.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use uuid::Uuid;

use super::limits::require;
use crate::error::Error;
use crate::payload::Data;
use crate::reply::{Entry, Message, Outcome, Position, Suppressed};
use crate::request::{KeyMode, Publish, Put, Remove};

pub(super) struct Channel {
    pub(super) epoch: String,
    /// The sequenced messages. The one with offset n is at index n - 1.
    pub(super) history: Vec<Message>,
    pub(super) keys: BTreeMap<String, StoredKey>,
    /// The outcome of the first call with each idempotency key.
    idempotency: HashMap<String, Outcome>,
    /// Scheduled messages, the earliest first.
    scheduled: Vec<(Timestamp, Publish)>,
}

pub(super) struct StoredKey {
    pub(super) entry: Entry,
    version: Option<i64>,
    version_epoch: Option<String>,
}

fn new_epoch() -> String {
    format!("{:08x}", fastrand::u32(..))
}

impl Default for Channel {
    fn default() -> Self {
        Self {
            epoch: new_epoch(),
            history: Vec::new(),
            keys: BTreeMap::new(),
            idempotency: HashMap::new(),
            scheduled: Vec::new(),
        }
    }
}

impl Channel {
    pub(super) fn publish(&mut self, request: Publish, now: Timestamp) -> Outcome {
        self.duplicate(request.idempotency_key.as_ref())
            .unwrap_or_else(|| self.append(request, false, None, now))
    }

    /// The outcome to return if this idempotency key was used before.
    fn duplicate(&self, idempotency_key: Option<&String>) -> Option<Outcome> {
        Some(Outcome {
            suppressed: Some(Suppressed::Idempotency),
            ..self.idempotency.get(idempotency_key?)?.clone()
        })
    }

    fn append(
        &mut self,
        request: Publish,
        removed: bool,
        previous: Option<Data>,
        time: Timestamp,
    ) -> Outcome {
        let Publish { payload, key, kind, headers, id, idempotency_key, sequenced, .. } = request;
        let mut outcome =
            Outcome { id: Some(id.unwrap_or_else(Uuid::new_v4)), ..Outcome::default() };
        if let (Some(id), true) = (outcome.id, sequenced.unwrap_or(true)) {
            let position =
                Position { offset: self.history.len() as i64 + 1, epoch: Some(self.epoch.clone()) };
            outcome.position = Some(position.clone());
            let (headers, payload) = (headers.unwrap_or_default(), (!removed).then_some(payload));
            self.history.push(Message {
                id,
                position,
                key,
                kind,
                headers,
                payload,
                previous,
                time,
            });
        }
        self.idempotency.extend(idempotency_key.map(|key| (key, outcome.clone())));
        outcome
    }

    /// The outcome to return if the change must be suppressed. The checks run in the same order as in
    /// SQL: the idempotency key, then `reason` (the caller's check of the version and the key mode),
    /// then the expected position.
    fn suppression(
        &self,
        key: &str,
        idempotency_key: Option<&String>,
        reason: Option<Suppressed>,
        expected: Option<&Position>,
    ) -> Option<Outcome> {
        let entry = self.keys.get(key).map(|stored| &stored.entry);
        let current = entry.and_then(|entry| {
            Some((
                entry.payload.clone(),
                Position { offset: entry.offset?, epoch: Some(self.epoch.clone()) },
            ))
        });
        let mismatch = expected.is_some_and(|expected| {
            entry.and_then(|entry| entry.offset) != Some(expected.offset)
                || expected.epoch.as_ref().is_some_and(|epoch| *epoch != self.epoch)
        });
        let suppressed =
            |reason, current| Outcome { suppressed: Some(reason), current, ..Outcome::default() };
        self.duplicate(idempotency_key)
            .or(reason.map(|reason| suppressed(reason, None)))
            .or(mismatch.then(|| suppressed(Suppressed::PositionMismatch, current)))
    }

    pub(super) fn put(&mut self, request: Put, now: Timestamp) -> Result<Outcome, Error> {
        let Put { channel, key, payload, kind, headers, idempotency_key, sequenced, score, .. } =
            request;
        let stored = self.keys.get(&key);
        let same_mode =
            stored.is_none_or(|stored| stored.entry.offset.is_some() == sequenced.unwrap_or(true));
        require(same_mode, "sequenced must be as it was when the key was created")?;
        let (old_version, old_epoch) =
            stored.map_or((None, None), |stored| (stored.version, stored.version_epoch.clone()));
        let version_epoch = request.version_epoch.or(old_epoch.clone());
        let reason = match (request.version.zip(old_version), request.key_mode) {
            (Some((new, old)), _) if new <= old && version_epoch == old_epoch => {
                Some(Suppressed::Version)
            }
            (_, Some(KeyMode::IfNew)) if stored.is_some() => Some(Suppressed::KeyExists),
            (_, Some(KeyMode::IfExists)) if stored.is_none() => Some(Suppressed::KeyNotFound),
            _ => None,
        };
        let previous = stored
            .filter(|_| request.with_previous == Some(true))
            .map(|stored| stored.entry.payload.clone());
        let expires_at = request.ttl.and_then(|ttl| now.checked_add(ttl).ok());
        if let Some(outcome) =
            self.suppression(&key, idempotency_key.as_ref(), reason, request.expected.as_ref())
        {
            let outcome = outcome_or_error(outcome, request.or_fail)?;
            let refreshes = request.refresh_ttl == Some(true)
                && outcome.suppressed == Some(Suppressed::KeyExists);
            if let Some(stored) = self.keys.get_mut(&key).filter(|_| refreshes) {
                stored.entry.expires_at =
                    stored.entry.expires_at.and(stored.entry.expires_at.max(expires_at));
            }
            return Ok(outcome);
        }
        let publish = Publish {
            channel,
            payload,
            key: Some(key.clone()),
            kind,
            headers,
            id: None,
            idempotency_key,
            sequenced,
        };
        let outcome = self.append(publish.clone(), false, previous, now);
        let Publish { payload, kind, headers, .. } = publish;
        let (offset, headers) = (
            outcome.position.as_ref().map(|position| position.offset),
            headers.unwrap_or_default(),
        );
        let entry = Entry {
            key: key.clone(),
            payload,
            kind,
            headers,
            offset,
            score,
            expires_at,
            cursor: String::new(),
        };
        self.keys.insert(
            key,
            StoredKey { entry, version: request.version.or(old_version), version_epoch },
        );
        Ok(outcome)
    }

    pub(super) fn remove(&mut self, request: Remove, now: Timestamp) -> Result<Outcome, Error> {
        let (stored, expected) = (self.keys.get(&request.key), request.expected.as_ref());
        require(
            expected.is_none() || stored.is_none_or(|stored| stored.entry.offset.is_some()),
            "expected_offset needs a sequenced key",
        )?;
        let reason = (stored.is_none() && expected.is_none()).then_some(Suppressed::KeyNotFound);
        match self.suppression(&request.key, request.idempotency_key.as_ref(), reason, expected) {
            Some(outcome) => outcome_or_error(outcome, request.or_fail),
            None => Ok(self.remove_key(request, now)),
        }
    }

    fn remove_key(
        &mut self,
        Remove { channel, key, headers, idempotency_key, .. }: Remove,
        now: Timestamp,
    ) -> Outcome {
        let Some(StoredKey { mut entry, .. }) = self.keys.remove(&key) else {
            return Outcome::default();
        };
        entry.headers.extend(headers.unwrap_or_default());
        let removal =
            Publish { kind: entry.kind, idempotency_key, ..Publish::new(channel, entry.payload) };
        self.append(
            removal.key(key).headers(entry.headers).sequenced(entry.offset.is_some()),
            true,
            None,
            now,
        )
    }

    fn remove_keys(&mut self, selected: impl Fn(&Entry) -> bool, now: Timestamp) {
        let entries =
            self.keys.values().map(|stored| &stored.entry).filter(|entry| selected(entry));
        for key in entries.map(|entry| entry.key.clone()).collect::<Vec<_>>() {
            self.remove_key(Remove::new("", key), now);
        }
    }

    pub(super) fn clear(&mut self, now: Timestamp) -> String {
        self.remove_keys(|_| true, now);
        self.epoch = new_epoch();
        self.epoch.clone()
    }

    pub(super) fn schedule(&mut self, mut request: Publish, at: Timestamp) -> Uuid {
        if let Some(id) =
            self.duplicate(request.idempotency_key.as_ref()).and_then(|original| original.id)
        {
            return id;
        }
        let id = Uuid::new_v4();
        self.idempotency.extend(
            request
                .idempotency_key
                .take()
                .map(|key| (key, Outcome { id: Some(id), ..Outcome::default() })),
        );
        self.scheduled.insert(
            self.scheduled.partition_point(|(other, _)| *other <= at),
            (at, request.id(id)),
        );
        id
    }

    pub(super) fn cancel(&mut self, selected: impl Fn(&Publish) -> bool) -> bool {
        self.scheduled.extract_if(.., |(_, request)| selected(request)).count() > 0
    }

    pub(super) fn run_timers(&mut self, now: Timestamp) {
        self.remove_keys(|entry| entry.expires_at.is_some_and(|at| at <= now), now);
        let due = self.scheduled.partition_point(|(at, _)| *at <= now);
        for (_, request) in self.scheduled.drain(..due).collect::<Vec<_>>() {
            self.append(request, false, None, now);
        }
    }
}

fn outcome_or_error(outcome: Outcome, or_fail: Option<bool>) -> Result<Outcome, Error> {
    match outcome.suppressed {
        Some(reason) if or_fail == Some(true) => Err(Error::Suppressed(reason)),
        _ => Ok(outcome),
    }
}
