//! Spans and metrics. Every label comes from a fixed set.

use tracing::{Span, field};

use crate::RecordId;

/// The span of one guarded request or job, and the place where its decision is counted.
#[derive(Clone, Debug)]
pub(crate) struct Trace {
    pub(crate) span: Span,
    #[cfg(feature = "metrics")]
    layer: &'static str,
}

impl Trace {
    pub(crate) fn new(layer: &'static str) -> Self {
        Self {
            span: tracing::info_span!(
                "tower_once",
                layer,
                record_id = field::Empty,
                decision = field::Empty
            ),
            #[cfg(feature = "metrics")]
            layer,
        }
    }

    pub(crate) fn identified(&self, id: RecordId) {
        self.span.record("record_id", field::display(id));
    }

    pub(crate) fn decided(&self, decision: &'static str) {
        self.span.record("decision", decision);
        tracing::debug!(decision, "decided");
        #[cfg(feature = "metrics")]
        metrics::counter!("tower_once_decisions_total", "layer" => self.layer, "decision" => decision)
            .increment(1);
    }
}

/// Adds one to a counter.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn count(name: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!(name).increment(1);
}

/// Moves a gauge. Steps, unlike levels, add up over several layers.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn step(name: &'static str, by: f64) {
    #[cfg(feature = "metrics")]
    metrics::gauge!(name).increment(by);
}

/// Times one call to the store.
pub(crate) struct StoreTimer {
    #[cfg(feature = "metrics")]
    started: tokio::time::Instant,
}

impl StoreTimer {
    pub(crate) fn start() -> Self {
        Self {
            #[cfg(feature = "metrics")]
            started: tokio::time::Instant::now(),
        }
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn stop(self, operation: &'static str, failed: bool) {
        #[cfg(feature = "metrics")]
        {
            metrics::histogram!("tower_once_store_duration_seconds", "operation" => operation)
                .record(self.started.elapsed());
            if failed {
                metrics::counter!("tower_once_store_errors_total", "operation" => operation)
                    .increment(1);
            }
        }
    }
}
