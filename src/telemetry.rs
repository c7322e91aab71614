//! Spans and metrics. Every label comes from a fixed set.

use std::fmt::Display;

use tracing::{Level, Span, field};

#[cfg(feature = "metrics")]
const DECISIONS: &str = "tower_once_decisions_total";
#[cfg(feature = "metrics")]
const STORE_DURATION: &str = "tower_once_store_duration_seconds";
#[cfg(feature = "metrics")]
const STORE_ERRORS: &str = "tower_once_store_errors_total";
#[cfg(feature = "metrics")]
const RESOLUTIONS: &str = "tower_once_resolutions_total";
#[cfg(feature = "metrics")]
const SWEEPS: &str = "tower_once_sweeps_total";
#[cfg(feature = "metrics")]
const DOUBTS: &str = "tower_once_doubts";
#[cfg(feature = "metrics")]
const OLDEST_DOUBT: &str = "tower_once_oldest_doubt_age_seconds";
pub(crate) const DOUBTS_FOUND: &str = "tower_once_doubts_found_total";
pub(crate) const RUNS_IN_DOUBT: &str = "tower_once_runs_in_doubt_total";
pub(crate) const LEASES_LOST: &str = "tower_once_leases_lost_total";
#[cfg(any(feature = "metrics", feature = "redis"))]
pub(crate) const STORE_LOSSES: &str = "tower_once_store_losses_total";
pub(crate) const RECORDS_RESTORED: &str = "tower_once_records_restored_total";
pub(crate) const WAITERS: &str = "tower_once_waiters";
pub(crate) const DETACHED_TASKS: &str = "tower_once_detached_tasks";

/// The span of one guarded request or job, and the place where its decision is counted.
pub(crate) struct Trace {
    pub(crate) span: Span,
    #[cfg(feature = "metrics")]
    layer: &'static str,
}

impl Trace {
    pub(crate) fn new(layer: &'static str) -> Self {
        // Even a span that nobody listens to has a cost, where `log` is in the build.
        let span = if tracing::level_enabled!(Level::INFO) {
            tracing::info_span!(
                "tower_once",
                layer,
                record_id = field::Empty,
                decision = field::Empty
            )
        } else {
            Span::none()
        };
        Self {
            span,
            #[cfg(feature = "metrics")]
            layer,
        }
    }

    pub(crate) fn identified(&self, record_id: impl Display) {
        self.span.record("record_id", field::display(record_id));
    }

    pub(crate) fn decided(&self, decision: &'static str) {
        self.span.record("decision", decision);
        tracing::debug!(decision, "decided");
        #[cfg(feature = "metrics")]
        metrics::counter!(DECISIONS, "layer" => self.layer, "decision" => decision).increment(1);
    }
}

/// The span of one step, inside that of its request or job.
pub(crate) fn step_span(name: &str) -> Span {
    tracing::info_span!("tower_once_step", step = name)
}

/// Describes the metrics, and starts at zero those that alerts watch: a rate cannot see the first
/// step of a series that was not there before it.
pub(crate) fn register() {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge};

        describe_counter!(DECISIONS, "Guarded requests and jobs, by what was decided.");
        describe_histogram!(STORE_DURATION, Unit::Seconds, "How long calls to the store took.");
        describe_counter!(STORE_ERRORS, "Calls to the store that failed or timed out.");
        describe_counter!(RUNS_IN_DOUBT, "Runs that ended with their effect unknown.");
        describe_counter!(LEASES_LOST, "Leases that were lost before their runs ended.");
        describe_counter!(STORE_LOSSES, "Times that Redis may have lost records.");
        describe_counter!(RECORDS_RESTORED, "Lost records that a journal wrote back.");
        describe_counter!(DOUBTS_FOUND, "Doubts that sweeps found, once for each sweep.");
        describe_counter!(
            RESOLUTIONS,
            "Tries to settle a doubt, by who tried and what came of it."
        );
        describe_counter!(SWEEPS, "Sweeps, by whether they reached the end of the store.");
        describe_gauge!(DOUBTS, "Doubts that the last sweep left.");
        describe_gauge!(OLDEST_DOUBT, Unit::Seconds, "The age of the oldest of those.");
        describe_gauge!(WAITERS, "Requests and jobs that are waiting for another to end.");
        describe_gauge!(DETACHED_TASKS, "Background tasks, which `max_detached` limits.");

        for name in [RUNS_IN_DOUBT, LEASES_LOST, STORE_LOSSES, RECORDS_RESTORED] {
            counter!(name).increment(0);
        }
        for name in [WAITERS, DETACHED_TASKS] {
            gauge!(name).increment(0);
        }
        for result in ["ok", "failed"] {
            counter!(SWEEPS, "result" => result).increment(0);
        }
        for (by, results) in [
            ("reconciler", &["done", "no-effect", "unsettled", "failed"][..]),
            ("operator", &["done", "no-effect", "unsettled"]),
            ("retry", &["done"]),
        ] {
            for result in results {
                counter!(RESOLUTIONS, "by" => by, "result" => *result).increment(0);
            }
        }
        for (decision, layers) in [
            ("bypass", &["once"][..]),
            ("in-doubt", &["once", "job"]),
            ("store-unavailable", &["once", "lock", "job"]),
        ] {
            for layer in layers {
                counter!(DECISIONS, "layer" => *layer, "decision" => decision).increment(0);
            }
        }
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
    pub(crate) fn stop(&self, operation: &'static str, failed: bool) {
        #[cfg(feature = "metrics")]
        {
            metrics::histogram!(STORE_DURATION, "operation" => operation)
                .record(self.started.elapsed());
            if failed {
                metrics::counter!(STORE_ERRORS, "operation" => operation).increment(1);
            }
        }
    }
}

/// Counts one try to settle a doubt.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn resolved(by: &'static str, result: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!(RESOLUTIONS, "by" => by, "result" => result).increment(1);
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn swept(is_ok: bool) {
    #[cfg(feature = "metrics")]
    metrics::counter!(SWEEPS, "result" => if is_ok { "ok" } else { "failed" }).increment(1);
}

/// What a sweep has left in doubt. The labels are the program's own settings.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn doubts(namespace: &str, reconciler: &str, left: u64, oldest: std::time::Duration) {
    #[cfg(feature = "metrics")]
    {
        let labels = [("namespace", namespace.to_owned()), ("reconciler", reconciler.to_owned())];
        metrics::gauge!(DOUBTS, &labels).set(left as f64);
        metrics::gauge!(OLDEST_DOUBT, &labels).set(oldest);
    }
}
