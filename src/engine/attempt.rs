//! What a handler is told about its run.

use std::fmt;
use std::future::pending;
use std::sync::Arc;

use super::lease::{Lease, Signal};
use super::run::{InnerLocks, Run};
use super::terms::Kind;
use super::transaction::RunTransaction;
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
    pub(crate) lease: Option<Arc<Lease>>,
    pub(crate) transaction: Option<(Arc<RunTransaction>, InnerLocks)>,
}

impl Attempt {
    /// `run` is `None` for a request that bypasses the store.
    pub(crate) fn new(
        kind: Kind,
        record_id: RecordId,
        payload: Option<Digest>,
        key: Option<&str>,
        run: Option<&Run>,
    ) -> Self {
        let submit = run.map(|run| &run.lease.submit);
        let mut series = Digest::default();
        match kind {
            Kind::Key | Kind::Token => series = payload.unwrap_or_default(),
            Kind::Content | Kind::Lock => series[..16]
                .copy_from_slice(&submit.map_or_else(rand::random, |submit| submit.series)),
        }
        Self {
            record_id,
            key: key.map(str::to_owned),
            series,
            earlier_run_in_doubt: submit.is_some_and(|submit| submit.doubtful),
            is_submit: kind != Kind::Lock,
            lease: run.map(|run| Arc::clone(&run.lease)),
            transaction: run.and_then(|run| run.transaction.clone()),
        }
    }

    /// Adds a lock to this attempt, and holds it until the attempt's transaction has ended.
    pub(crate) fn holding(self, lock: &mut Run) -> Self {
        lock.outlasts = self.transaction.as_ref().map(|(_, locks)| Arc::clone(locks));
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
