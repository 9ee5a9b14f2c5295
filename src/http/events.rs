//! `/v1/channels/{channel}/events`, as Server-Sent Events.
//!
//! Each subscriber reads history from its own position, and only when its client has taken the last
//! page. So there is no gap, and no queue for a slow reader to fill.

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use pgcourier_client::internal::Access;
use pgcourier_sinks::Format;
use serde::Deserialize;
use tokio::sync::watch;
use tokio_postgres::types::Type;

use super::channels::{Range, read_history, response_body};
use super::{Api, ApiError, MAX_SUBSCRIBERS};
use crate::channels::Position;

/// A comment is sent this often, for proxies and to notice a client that has gone.
const KEEPALIVE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EventsQuery {
    after_offset: Option<i64>,
    epoch: Option<String>,
}

struct Subscriber {
    api: Arc<Api>,
    channel: String,
    position: Position,
    changes: watch::Receiver<Position>,
    caught_up: bool,
}

pub(super) async fn events(
    State(api): State<Arc<Api>>,
    channel: Result<Path<String>, PathRejection>,
    start: Result<Query<EventsQuery>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let (Path(channel), Query(start)) = (channel?, start?);
    let permit = api.subscribers.clone().try_acquire_owned();
    let permit = permit.map_err(|_| {
        ApiError::unavailable(format!("this relay has its {MAX_SUBSCRIBERS} subscribers"))
    })?;
    let position =
        match (headers.get("last-event-id").filter(|id| !id.is_empty()), start.after_offset) {
            (Some(id), _) => parse_id(id.to_str().unwrap_or_default()).ok_or_else(|| {
                ApiError::new(StatusCode::BAD_REQUEST, "Last-Event-ID must be the id of an event")
            })?,
            (None, Some(offset)) => Position { offset, epoch: start.epoch },
            (None, None) if start.epoch.is_some() => {
                return Err(ApiError::new(StatusCode::BAD_REQUEST, "epoch needs after_offset"));
            }
            (None, None) => top(&api, &channel).await?,
        };
    let (listener, changes) = api.channels.watch(&channel);
    // The id gives a client that has had no event yet a place to resume from.
    let greeting = format!("retry: 1000\nevent: ready\nid: {}\ndata: {{}}\n\n", id_of(&position));
    let mut subscriber = Subscriber { api, channel, position, changes, caught_up: false };
    let first = subscriber.read().await?;
    let rest = stream::unfold(Some((subscriber, permit, listener)), async |state| {
        let mut state = state?;
        Some(match state.0.next().await {
            Ok(page) => (page, Some(state)),
            Err(error) => (format!("event: lost\ndata: {}\n\n", error.body()).into(), None),
        })
    });
    let body = stream::iter([greeting.into(), first])
        .chain(rest)
        .filter(|page| std::future::ready(!page.is_empty()));
    Ok(([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(body.map(Ok::<_, Infallible>)))
        .into_response())
}

fn id_of(position: &Position) -> String {
    format!("{}:{}", position.epoch.as_deref().unwrap_or_default(), position.offset)
}

fn parse_id(id: &str) -> Option<Position> {
    let (epoch, offset) = id.split_once(':')?;
    Some(Position {
        offset: offset.parse().ok()?,
        epoch: (!epoch.is_empty()).then(|| epoch.into()),
    })
}

async fn top(api: &Api, channel: &str) -> Result<Position, ApiError> {
    let sql = "SELECT top_offset, epoch FROM @schema@.positions(ARRAY[$1]) WHERE top_offset > 0";
    let found = api.channels.read(sql, &[(&channel, Type::TEXT)], Access::ReadPrimary).await?.pop();
    Ok(found.map(|row| Position { offset: row.get(0), epoch: row.get(1) }).unwrap_or_default())
}

impl Subscriber {
    async fn next(&mut self) -> Result<Bytes, ApiError> {
        let comment = Bytes::from_static(b":\n\n");
        if self.caught_up && tokio::time::timeout(KEEPALIVE, self.changes.changed()).await.is_err()
        {
            return Ok(comment);
        }
        match self.read().await {
            Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => {
                self.caught_up = false;
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok(comment)
            }
            result => result,
        }
    }

    /// From the primary, since a replica may not yet have what the listener saw.
    async fn read(&mut self) -> Result<Bytes, ApiError> {
        self.changes.mark_unchanged();
        let range = Range {
            after_offset: Some(self.position.offset),
            epoch: self.position.epoch.clone(),
            ..Range::default()
        };
        let (messages, permit) =
            read_history(&self.api, &self.channel, &range, Access::ReadPrimary).await?;
        self.caught_up = messages.is_empty();
        let mut text = Vec::new();
        for message in messages {
            self.position = Position {
                offset: message.offset.unwrap_or_default(),
                epoch: message.epoch.clone(),
            };
            let _ = write!(text, "id: {}\ndata: ", id_of(&self.position));
            Format::Envelope.write(&message, &mut text);
            text.extend(b"\n\n");
        }
        Ok(response_body(text, permit))
    }
}
