//! `/v1/dead-letters`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::api::Api;
use super::error::{ApiError, json};
use super::paging::page_size;
use crate::store::admin::dead_letters::{DeadLetterFilter, Verdict};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    sink: Option<String>,
    channel: Option<String>,
    max_rows: Option<i32>,
}

async fn with_dead_letters<T>(
    api: &Api,
    query: ListQuery,
    work: impl AsyncFnOnce(DeadLetterFilter<'_>) -> anyhow::Result<T>,
) -> Result<T, ApiError> {
    let _read = api.read_permit()?;
    let work = async {
        let client = api.admin.client().await?;
        Ok(work(DeadLetterFilter { client: &client, sink: query.sink, channel: query.channel })
            .await?)
    };
    tokio::time::timeout(Duration::from_secs(10), work)
        .await
        .unwrap_or_else(|_| Err(ApiError::unavailable("the database does not answer")))
}

pub(super) async fn list(
    State(api): State<Arc<Api>>,
    query: Result<Query<ListQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let Query(query) = query?;
    let limit = page_size(query.max_rows)? as usize;
    let (dead_letters, more) =
        with_dead_letters(&api, query, async move |filter| filter.list(limit).await).await?;
    Ok(json(format!("{{\"letters\":[{}],\"more\":{more}}}", dead_letters.join(","))))
}

pub(super) async fn retry(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    mark(&api, id, Verdict::Retry).await
}

pub(super) async fn discard(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    mark(&api, id, Verdict::Discard).await
}

async fn mark(api: &Api, id: String, verdict: Verdict) -> Result<Response, ApiError> {
    let marked = with_dead_letters(api, ListQuery::default(), async move |filter| {
        filter.mark(Some(&id), verdict).await
    })
    .await?;
    Ok((StatusCode::ACCEPTED, json(format!("{{\"marked\":{marked}}}"))).into_response())
}
