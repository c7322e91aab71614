//! What a handler is told about its run.

use std::fmt;
use std::future::pending;
use std::sync::Arc;

use super::lease::{Lease, Signal};
use super::{Claim, Kind, Subject, Unit};
use crate::RecordId;
use crate::digest::{self, Digest};

/// One run of a handler, found in the request's extensions. With axum it is an extractor.
///
/// Inside both layers it describes the submit, and signals the loss of either lease.
#[derive(Clone)]
pub struct Attempt {
    record_id: RecordId,
    key: Option<String>,
    /// What retries of this submit share, beside the record.
    series: Digest,
    earlier_run_in_doubt: bool,
    /// Whether it describes a submit, and not just the holder of a lock.
    pub(crate) is_submit: bool,
    pub(super) lease: Option<Arc<Lease>>,
    pub(crate) unit: Option<Arc<Unit>>,
}

impl Attempt {
    /// `claim` is `None` for a run that bypasses the store.
    pub(crate) fn new(
        kind: Kind,
        subject: &Subject,
        key: Option<&str>,
        claim: Option<&Claim>,
    ) -> Self {
        let lease = claim.map(|claim| Arc::clone(&claim.lease));
        let mut series = Digest::default();
        match kind {
            Kind::Key | Kind::Token => series = subject.payload.unwrap_or_default(),
            Kind::Content | Kind::Lock => series[..16].copy_from_slice(
                &lease.as_ref().map_or_else(rand::random, |lease| lease.bid.submit.series),
            ),
        }
        Self {
            record_id: subject.id,
            key: key.map(str::to_owned),
            series,
            earlier_run_in_doubt: lease.as_ref().is_some_and(|lease| lease.bid.submit.doubtful),
            is_submit: kind != Kind::Lock,
            lease,
            unit: claim.and_then(Claim::unit),
        }
    }

    /// Adds a lock to this attempt, and holds it until the attempt's transaction has ended.
    pub(crate) fn holding(self, lock: &mut Claim) -> Self {
        lock.outlasts = self.unit.clone();
        Self { lease: Some(Arc::clone(&lock.lease)), ..self }
    }

    pub(crate) fn holds(&self, id: RecordId) -> bool {
        self.leases().any(|lease| lease.id == id)
    }

    fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.lease.iter().flat_map(|lease| lease.with_outer())
    }

    /// The record that this run holds. Keep it with the effect, so that an operator who is asked
    /// about a record in doubt can look the effect up.
    pub fn record_id(&self) -> RecordId {
        self.record_id
    }

    /// The client's key, without quotes. `None` for a request known by its content or a token.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// An idempotency key for the APIs that the handler calls: 32 hexadecimal digits.
    ///
    /// It is the same on a retry. It is new for another user, route or payload, and for a later
    /// repeat of a request known only by its content.
    pub fn downstream_id(&self) -> String {
        let fields = [b"downstream", &self.record_id.as_bytes()[..], &self.series];
        hex::encode(&digest::of_fields(fields)[..16])
    }

    /// Whether an earlier run may have taken effect, which only
    /// [`OnDoubt::Rerun`](crate::OnDoubt::Rerun) allows.
    pub fn earlier_run_in_doubt(&self) -> bool {
        self.earlier_run_in_doubt
    }

    /// Whether the lease has lapsed or was taken over, so that another run may be under way.
    pub fn is_lease_lost(&self) -> bool {
        self.leases().any(Lease::is_lost)
    }

    /// Completes when the lease is lost, and never otherwise.
    pub async fn lease_lost(&self) {
        match &self.lease {
            Some(_) if self.is_lease_lost() => {}
            Some(lease) => lease.wait_for_any(Signal::Lost).await,
            None => pending().await,
        }
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("record_id", &self.record_id)
            .field("earlier_run_in_doubt", &self.earlier_run_in_doubt)
            .finish_non_exhaustive()
    }
}
