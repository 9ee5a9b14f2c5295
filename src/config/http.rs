//! `[http]` and `[telemetry]`.

use super::{ConfigError, Table, env};

pub(super) fn listen(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
    let has_port = |address: &str| {
        address
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
    };
    match table.text("listen")? {
        Some(address) if !has_port(&address) => {
            Err(table.error("listen", "not an address", "write one such as \"127.0.0.1:9470\""))
        }
        address => Ok(address),
    }
}

pub(super) fn token(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
    match table.text("token")?.map(|token| token.trim().to_owned()) {
        Some(token) if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(table.error(
                "token",
                "not a usable token",
                "use ASCII with no spaces, such as openssl rand -hex 20 gives",
            ))
        }
        token => Ok(token),
    }
}

/// The `OTEL_*` variables may be meant for another program, so a bad one is only warned of.
pub(super) fn otlp_url(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
    const HINT: &str = "write one such as \"http://127.0.0.1:4318\"";
    let traces = |endpoint: String| format!("{}/v1/traces", endpoint.trim_end_matches('/'));
    let is_http =
        |url: &str| url::Url::parse(url).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
    let variable = |name| {
        let url = env(name).filter(|url| !url.is_empty())?;
        if !is_http(&url) {
            tracing::warn!(variable = name, hint = HINT, "not an HTTP URL, so it is ignored");
            return None;
        }
        Some(url)
    };
    match table.text("otlp_endpoint")? {
        Some(url) if url.is_empty() => Ok(None),
        Some(url) if is_http(&url) => Ok(Some(traces(url))),
        Some(_) => Err(table.error("otlp_endpoint", "not an HTTP URL", HINT)),
        None => Ok(variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
            .or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT").map(traces))),
    }
}
