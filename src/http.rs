//! The listener of `[http]`.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::metrics::Metrics;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves until the handle is dropped.
pub(crate) async fn serve(
    address: &str,
    metrics: Arc<Metrics>,
) -> Result<AbortOnDropHandle<std::io::Result<()>>> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let scrape = async move || ([(CONTENT_TYPE, OPEN_METRICS)], metrics.text());
    let routes = Router::new().route("/metrics", get(scrape));
    Ok(AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())))
}
