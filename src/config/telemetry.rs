//! `[telemetry]`.

use super::error::ConfigError;
use super::secret::Secret;

const HINT: &str = "write one such as \"http://127.0.0.1:4318\"";

/// `[telemetry]`: where OpenTelemetry spans are sent. By default they are not sent.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Telemetry {
    /// The full URL that spans are posted to, which usually ends in `/v1/traces`.
    pub traces_url: Option<Secret>,
}

impl Telemetry {
    /// Sends spans to the collector at `endpoint`, as the file's `otlp_endpoint` does.
    pub fn otlp_endpoint(endpoint: &str) -> Self {
        Self { traces_url: Some(format!("{}/v1/traces", endpoint.trim_end_matches('/')).into()) }
    }

    /// What the `OTEL_*` variables say. They may be meant for another program, so a bad one causes
    /// only a warning.
    pub fn from_environment() -> Self {
        let variable = |name| {
            let url = std::env::var(name).ok().filter(|url| !url.is_empty())?;
            if !is_http(&url) {
                tracing::warn!(variable = name, hint = HINT, "not an HTTP URL, so it is ignored");
                return None;
            }
            Some(url)
        };
        match variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") {
            Some(url) => Self { traces_url: Some(url.into()) },
            None => variable("OTEL_EXPORTER_OTLP_ENDPOINT")
                .map_or_else(Self::default, |endpoint| Self::otlp_endpoint(&endpoint)),
        }
    }

    pub(crate) fn traces_url(&self) -> Option<&str> {
        self.traces_url.as_ref().map(Secret::expose)
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        self.traces_url().map_or(Ok(()), check_endpoint)
    }
}

pub(super) fn check_endpoint(url: &str) -> Result<(), ConfigError> {
    is_http(url)
        .then_some(())
        .ok_or_else(|| ConfigError::at("otlp_endpoint", "not an HTTP URL", HINT))
}

fn is_http(url: &str) -> bool {
    url::Url::parse(url).is_ok_and(|url| ["http", "https"].contains(&url.scheme()))
}
