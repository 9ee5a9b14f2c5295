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

pub(super) fn otlp_url(table: &mut Table<'_>) -> Result<Option<String>, ConfigError> {
    let variable = |name| env(name).filter(|value| !value.is_empty());
    let traces = |endpoint: String| format!("{}/v1/traces", endpoint.trim_end_matches('/'));
    let url = table
        .text("otlp_endpoint")?
        .map(traces)
        .or_else(|| variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"));
    match url.or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT").map(traces)) {
        Some(url)
            if !url::Url::parse(&url)
                .is_ok_and(|url| ["http", "https"].contains(&url.scheme())) =>
        {
            Err(table.error(
                "otlp_endpoint",
                "not an HTTP URL",
                "write one such as \"http://127.0.0.1:4318\"",
            ))
        }
        url => Ok(url),
    }
}
