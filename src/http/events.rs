//! `/v1/channels/{channel}/events`: a channel as Server-Sent Events.
//!
//! Each subscriber reads the history from its own position, and reads the next page only when its
//! client has received the last one. So it misses nothing, and a slow client builds up no queue.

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
use pgcourier_client::Position;
use pgcourier_client::internal::{Access, Follower, HistoryReader};
use pgcourier_sinks::Format;
use serde::Deserialize;

use super::api::Api;
use super::error::ApiError;
use super::paging::{DEFAULT_ROWS, read_page, response_body};
use crate::store::admin::history::{self, HistoryQuery};

/// An idle stream gets a comment this often. That keeps proxies from closing it, and shows us when
/// the client has gone.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE: Bytes = Bytes::from_static(b":\n\n");
/// The wait after a read that failed for a transient reason, such as a database outage.
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EventsQuery {
    after_offset: Option<i64>,
    epoch: Option<String>,
}

pub(super) async fn events(
    State(api): State<Arc<Api>>,
    channel: Result<Path<String>, PathRejection>,
    query: Result<Query<EventsQuery>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let (Path(channel), Query(query)) = (channel?, query?);
    let permit = api.subscriber_permit()?;
    let position = match requested_position(&headers, query)? {
        Some(position) => position,
        None => history::latest_position(&api.channels, &channel).await?,
    };
    let wakeups = api.channels.watch(&channel);
    // This event has an id so that a client can resume even if it is cut off before any message.
    let ready = format!("retry: 1000\nevent: ready\nid: {}\ndata: {{}}\n\n", event_id(&position));
    let mut follower = Follower::new(EventReader { api, channel }, position, wakeups);
    // Read once before responding, so that a bad position gets an HTTP error status.
    let first = follower.read().await?;
    let rest = stream::unfold(Some((follower, permit)), async |state| {
        let (mut follower, permit) = state?;
        match follower.next(KEEPALIVE_INTERVAL).await {
            Ok(events) => Some((events.unwrap_or(KEEPALIVE), Some((follower, permit)))),
            // Failed reads are retried, so this means that the wakeups have stopped. The position is
            // still good, so end without `lost`. The client reconnects and resumes from its last id.
            Err(error) if error.is_transient() => {
                tracing::error!(cause = error.problem, "closing an event stream");
                None
            }
            Err(error) => Some((format!("event: lost\ndata: {}\n\n", error.body()).into(), None)),
        }
    });
    let body = stream::iter([ready.into(), first])
        .chain(rest)
        .filter(|events| std::future::ready(!events.is_empty()));
    Ok(([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(body.map(Ok::<_, Infallible>)))
        .into_response())
}

/// Where the client asks to start, if it does. `Last-Event-ID` overrides the query string.
fn requested_position(
    headers: &HeaderMap,
    query: EventsQuery,
) -> Result<Option<Position>, ApiError> {
    let bad_request = |problem| ApiError::new(StatusCode::BAD_REQUEST, problem);
    match (headers.get("last-event-id").filter(|id| !id.is_empty()), query.after_offset) {
        (Some(id), _) => parse_event_id(id.to_str().unwrap_or_default())
            .map(Some)
            .ok_or_else(|| bad_request("Last-Event-ID must be the id of an event")),
        (None, Some(offset)) => Ok(Some(Position { offset, epoch: query.epoch })),
        (None, None) if query.epoch.is_some() => Err(bad_request("epoch needs after_offset")),
        (None, None) => Ok(None),
    }
}

fn event_id(position: &Position) -> String {
    format!("{}:{}", position.epoch.as_deref().unwrap_or_default(), position.offset)
}

fn parse_event_id(id: &str) -> Option<Position> {
    let (epoch, offset) = id.split_once(':')?;
    Some(Position {
        offset: offset.parse().ok()?,
        epoch: (!epoch.is_empty()).then(|| epoch.into()),
    })
}

/// Reads a channel's history as the text of events.
struct EventReader {
    api: Arc<Api>,
    channel: String,
}

impl HistoryReader for EventReader {
    type Batch = Bytes;
    type Error = ApiError;

    /// Reads from the primary, since a replica may not yet have the message that caused the wakeup.
    async fn read_after(
        &mut self,
        position: &Position,
    ) -> Result<(Bytes, Option<Position>), ApiError> {
        let Self { api, channel } = &*self;
        let query = HistoryQuery {
            after_offset: Some(position.offset),
            epoch: position.epoch.clone(),
            max_rows: Some(DEFAULT_ROWS),
            ..HistoryQuery::default()
        };
        let read =
            |bytes| history::messages(&api.channels, channel, &query, bytes, Access::ReadPrimary);
        let (messages, permit) = read_page(api, read).await?;
        let (mut text, mut last) = (Vec::new(), None);
        for message in messages {
            let (offset, epoch) = (message.offset.unwrap_or_default(), message.epoch.clone());
            let _ =
                write!(text, "id: {}\ndata: ", event_id(last.insert(Position { offset, epoch })));
            Format::Envelope.write(&message, &mut text);
            text.extend(b"\n\n");
        }
        Ok((response_body(text, permit), last))
    }

    fn retry_delay(&mut self, error: &ApiError) -> Option<Duration> {
        error.is_transient().then_some(RETRY_DELAY)
    }
}
