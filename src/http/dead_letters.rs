//! `/v1/dead-letters`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::channels::{page_size, take_turn};
use super::refusal::json;
use super::{Api, Refusal};
use crate::store::admin::dead_letters::{DeadLetterFilter, Verdict};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Choice {
    sink: Option<String>,
    channel: Option<String>,
    max_rows: Option<i32>,
}

async fn with<T>(
    api: &Api,
    choice: Choice,
    work: impl AsyncFnOnce(DeadLetterFilter<'_>) -> anyhow::Result<T>,
) -> Result<T, Refusal> {
    let _turn = take_turn(api)?;
    let work = async {
        let client = api.admin.client().await?;
        Ok(work(DeadLetterFilter { client: &client, sink: choice.sink, channel: choice.channel })
            .await?)
    };
    tokio::time::timeout(Duration::from_secs(10), work)
        .await
        .unwrap_or_else(|_| Err(Refusal::busy("the database does not answer")))
}

pub(super) async fn list(
    State(api): State<Arc<Api>>,
    choice: Result<Query<Choice>, QueryRejection>,
) -> Result<Response, Refusal> {
    let Query(choice) = choice?;
    let limit = page_size(choice.max_rows)? as usize;
    let (letters, more) =
        with(&api, choice, async move |letters| letters.list(limit).await).await?;
    Ok(json(format!("{{\"letters\":[{}],\"more\":{more}}}", letters.join(","))))
}

pub(super) async fn retry(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
) -> Result<Response, Refusal> {
    mark(&api, id, Verdict::Retry).await
}

pub(super) async fn discard(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
) -> Result<Response, Refusal> {
    mark(&api, id, Verdict::Discard).await
}

async fn mark(api: &Api, id: String, verdict: Verdict) -> Result<Response, Refusal> {
    let marked =
        with(api, Choice::default(), async move |letters| letters.mark(Some(&id), verdict).await)
            .await?;
    Ok((StatusCode::ACCEPTED, json(format!("{{\"marked\":{marked}}}"))).into_response())
}
