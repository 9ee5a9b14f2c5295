//! `/v1/channels/{channel}/history` and `/v1/channels/{channel}/state`.

use std::sync::Arc;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::response::Response;
use pgcourier_client::internal::Access;
use pgcourier_sinks::Format;
use serde_json::Value;

use super::api::Api;
use super::error::{ApiError, json};
use super::paging::{page_size, read_page, response_body};
use crate::store::admin::history::{self, HistoryQuery, StateQuery};

pub(super) async fn history(
    State(api): State<Arc<Api>>,
    channel: Result<Path<String>, PathRejection>,
    query: Result<Query<HistoryQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let (_read, Path(channel), Query(mut query)) = (api.read_permit()?, channel?, query?);
    query.max_rows = Some(page_size(query.max_rows)?);
    let read = |bytes| history::messages(&api.channels, &channel, &query, bytes, Access::Read);
    let (messages, permit) = read_page(&api, read).await?;
    let envelopes: Vec<_> =
        messages.iter().map(|message| Format::Envelope.body(message).into_owned()).collect();
    // "publications" is the released name for the messages.
    let body = [&b"{\"publications\":["[..], &envelopes.join(&b","[..]), b"]}"].concat();
    Ok(json(response_body(body, permit)))
}

pub(super) async fn state(
    State(api): State<Arc<Api>>,
    channel: Result<Path<String>, PathRejection>,
    query: Result<Query<StateQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let (_read, Path(channel), Query(mut query)) = (api.read_permit()?, channel?, query?);
    query.max_rows = Some(page_size(query.max_rows)?);
    let read = |bytes| history::state(&api.channels, &channel, &query, bytes);
    let (entries, permit) = read_page(&api, read).await?;
    let offset = entries.position.offset;
    let [epoch, cursor] = [entries.position.epoch, entries.cursor].map(Value::from);
    let body = format!(
        "{{\"offset\":{offset},\"epoch\":{epoch},\"cursor\":{cursor},\"entries\":[{}]}}",
        entries.json
    );
    Ok(json(response_body(body.into_bytes(), permit)))
}
