//! Reading one channel in memory.

use super::channel::Channel;
use super::limits::{page_size, require};
use crate::error::Error;
use crate::reply::{Entry, Message, Page, Position};
use crate::request::{History, Order, State};

fn cannot_resume(why: &str) -> Error {
    Error::CannotResume(format!("the position cannot be resumed: {why}"))
}

impl Channel {
    pub(super) fn position(&self, expected: Option<&String>) -> Result<Position, Error> {
        if expected.is_some_and(|epoch| *epoch != self.epoch) {
            return Err(cannot_resume("the channel is in another epoch"));
        }
        Ok(Position {
            offset: self.history.len() as i64,
            epoch: (!self.history.is_empty()).then(|| self.epoch.clone()),
        })
    }

    pub(super) fn state(&self, request: &State) -> Result<Page, Error> {
        let (size, order) = (page_size(request.max_rows)?, request.order_by.unwrap_or(Order::Key));
        // Entries sort by (score, key), with no score when the order is by key. A cursor is that pair
        // as `SCORE:KEY`, or `k:KEY`.
        let score = |entry: &Entry| (order != Order::Key).then(|| entry.score.unwrap_or(0));
        let after = request.after.as_deref().map(|cursor| {
            let (first, key) = cursor.split_once(':').filter(|(_, key)| !key.is_empty())?;
            Some((
                if order == Order::Key {
                    (first == "k").then_some(None)?
                } else {
                    Some(first.parse().ok()?)
                },
                key,
            ))
        });
        require(after != Some(None), "after must be the cursor of a page in the same order")?;
        let position = self.position(request.epoch.as_ref())?;
        let mut entries: Vec<_> = self.keys.values().map(|stored| &stored.entry).collect();
        entries.sort_by_key(|entry| score(entry));
        let mut later = std::cmp::Ordering::Greater;
        if order == Order::ScoreDescending {
            entries.reverse();
            later = later.reverse();
        }
        entries.retain(|entry| {
            request.key.as_ref().is_none_or(|key| *key == entry.key)
                && after
                    .flatten()
                    .is_none_or(|after| (score(entry), entry.key.as_str()).cmp(&after) == later)
        });
        let with_cursor = |entry: &Entry| {
            let first = score(entry).map_or("k".into(), |score| score.to_string());
            Entry { cursor: format!("{first}:{}", entry.key), ..entry.clone() }
        };
        Ok(Page { entries: entries.into_iter().take(size).map(with_cursor).collect(), position })
    }

    pub(super) fn history(&self, request: &History) -> Result<Vec<Message>, Error> {
        let size = page_size(request.max_rows)?;
        let (after, before) =
            (request.after_offset.unwrap_or(0), request.before_offset.unwrap_or(i64::MAX));
        require(after >= 0, "after_offset must not be negative")?;
        require(before >= 1, "before_offset must be above 0")?;
        let top = self.position(request.epoch.as_ref())?.offset;
        if after > top {
            return Err(cannot_resume("after_offset is beyond the channel's top"));
        }
        let range = self
            .history
            .get(after as usize..top.min(before - 1) as usize)
            .unwrap_or_default()
            .iter();
        Ok(match request.newest_first {
            Some(true) => range.rev().take(size).cloned().collect(),
            _ => range.take(size).cloned().collect(),
        })
    }
}
