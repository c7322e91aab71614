//! Calling the reconciler, under a lease of its own.

use std::error::Error;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::lease::Lease;
use super::machine::{Answer, Finding, Found, Reconciled, Verdict};
use super::run::{Interrupted, Run};
use crate::{BoxError, telemetry};

/// Gets the doubt as it was found, and gives the answer of a run that took effect.
pub(crate) type Reconciler =
    dyn Fn(Found, Arc<Lease>) -> BoxFuture<'static, Result<Option<Answer>, BoxError>> + Send + Sync;

impl Run {
    /// Also gives what a retry hears if the record is still in doubt.
    pub(super) async fn reconcile(
        self,
        reconciler: &Reconciler,
        found: Found,
    ) -> (Reconciled, Verdict) {
        let (lease, record_id) = (Arc::clone(&self.lease), self.lease.id);
        let finding = match self
            .supervise(async { reconciler(found, Arc::clone(&lease)).await })
            .await
        {
            Ok(Ok(Some(answer))) => Finding::Done(answer),
            Ok(Ok(None)) => Finding::NoEffect,
            Ok(Err(error)) => {
                tracing::warn!(%record_id, error = &*error as &dyn Error, "the reconciler cannot tell");
                Finding::CannotTell
            }
            Err(Interrupted::Panic(_)) => {
                tracing::error!(%record_id, "the reconciler panicked");
                Finding::CannotTell
            }
            Err(Interrupted::Stopped) => {
                tracing::warn!(%record_id, "the reconciler passed `max_run` or lost its lease");
                Finding::CannotTell
            }
        };
        self.close();
        let (ending, mut reconciled) = lease.hold.lock().after_lookup(finding);
        if !self.settle(ending).await {
            reconciled = Reconciled::Failed;
        }
        let result = match reconciled {
            Reconciled::Done => "done",
            Reconciled::Freed => "no-effect",
            Reconciled::Unsettled => "unsettled",
            Reconciled::Failed => "failed",
        };
        tracing::info!(%record_id, result, "the reconciler was called");
        telemetry::resolved("reconciler", result);
        (reconciled, lease.hold.lock().until_next_lookup())
    }
}
