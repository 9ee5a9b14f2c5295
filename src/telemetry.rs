//! OpenTelemetry: a span for each delivery of a message that carries a sampled `traceparent`.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use opentelemetry::KeyValue;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Span, SpanKind, TraceContextExt, Tracer, TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use pgcourier_sinks::Message;

/// Spans are sent from a thread of their own, so a collector that is down delays nothing.
#[derive(Clone)]
pub(crate) struct Telemetry {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

struct Headers<'a>(&'a BTreeMap<String, String>);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }
}

impl Telemetry {
    /// Exports by OTLP over HTTP to `url`.
    pub(crate) fn start(url: &str) -> Result<Self> {
        let exporter = SpanExporter::builder().with_http().with_endpoint(url).build();
        let exporter = exporter.ok().context("the OTLP endpoint is not a usable URL")?;
        let name = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "pgcourier".into());
        let resource = Resource::builder().with_service_name(name).build();
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource)
            .build();
        Ok(Self { tracer: provider.tracer("pgcourier"), provider })
    }

    /// The span runs from the publish until now.
    pub(crate) fn delivered(&self, sink: &str, message: &Message) {
        if !message.headers.contains_key("traceparent") {
            return;
        }
        let parent = TraceContextPropagator::new().extract(&Headers(&message.headers));
        if !parent.span().span_context().is_sampled() {
            return;
        }
        let attributes = [
            KeyValue::new("messaging.system", "pgcourier"),
            KeyValue::new("messaging.operation.type", "send"),
            KeyValue::new("messaging.destination.name", message.channel.clone()),
            KeyValue::new("messaging.message.id", message.id.to_string()),
            KeyValue::new("pgcourier.sink", sink.to_owned()),
        ];
        let span =
            self.tracer.span_builder(format!("deliver {sink}")).with_kind(SpanKind::Producer);
        let published = UNIX_EPOCH + message.time.as_duration().unsigned_abs();
        span.with_start_time(published)
            .with_attributes(attributes)
            .start_with_context(&self.tracer, &parent)
            .end();
    }

    /// Sends the spans that are still queued.
    pub(crate) async fn stop(self) {
        let flush = move || self.provider.shutdown_with_timeout(Duration::from_secs(2));
        let flushed =
            crate::tasks::joined("the span exporter", tokio::task::spawn_blocking(flush).await);
        if let Err(error) = flushed {
            tracing::warn!(%error, "the last spans were not sent");
        }
    }
}
