//! The relay's Prometheus metrics.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Registry, Unit};

type Seconds = Gauge<f64, AtomicU64>;

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) expiry_lag: Seconds,
    pub(crate) schedule_lag: Seconds,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut registry = Registry::with_prefix("pgcourier");
        let mut seconds = |name, help| {
            let gauge = Seconds::default();
            registry.register_with_unit(name, help, Unit::Seconds, gauge.clone());
            gauge
        };
        let expiry_lag =
            seconds("expiry_lag", "How long the oldest expired key has waited for its removal");
        let schedule_lag =
            seconds("schedule_lag", "How overdue the oldest scheduled publication is");
        Self { registry, expiry_lag, schedule_lag }
    }

    /// In the OpenMetrics text format.
    pub(crate) fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a String cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
