//! What a handler is told about its run.

use std::fmt;
use std::future::pending;
use std::sync::Arc;

use super::lease::{Lease, Signal};
use super::record::Owner;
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
    pub(crate) downstream: Downstream,
    key: Option<Arc<str>>,
    earlier_run_in_doubt: bool,
    /// Whether it describes a submit, and not just the holder of a lock.
    pub(crate) is_submit: bool,
    pub(crate) lease: Option<Arc<Lease>>,
    pub(crate) transaction: Option<(Arc<RunTransaction>, InnerLocks)>,
}

/// What the retries of a submit share, from which its ids for other services are made.
#[derive(Clone, Copy)]
pub(crate) struct Downstream {
    record_id: RecordId,
    shared: Digest,
}

impl Downstream {
    pub(crate) fn by_payload(record_id: RecordId, payload: Option<Digest>) -> Self {
        Self { record_id, shared: payload.unwrap_or_default() }
    }

    /// With no key, only its series tells a retry from a later repeat.
    pub(crate) fn by_series(record_id: RecordId, series: Owner) -> Self {
        let mut shared = Digest::default();
        shared[..series.len()].copy_from_slice(&series);
        Self { record_id, shared }
    }

    pub(crate) fn id(&self) -> String {
        let fields = [b"downstream", &self.record_id.as_bytes()[..], &self.shared];
        hex::encode(&digest::of_fields(fields)[..16])
    }

    pub(crate) fn of_step(&self, name: &str) -> String {
        let fields = [b"step", &self.record_id.as_bytes()[..], &self.shared, name.as_bytes()];
        hex::encode(&digest::of_fields(fields)[..16])
    }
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
        let downstream = match kind {
            Kind::Key | Kind::Token => {
                Downstream::by_payload(record_id, submit.map_or(payload, |submit| submit.payload))
            }
            Kind::Lock if payload.is_some() => Downstream::by_payload(record_id, payload),
            Kind::Content | Kind::Lock => Downstream::by_series(
                record_id,
                submit.map_or_else(rand::random, |submit| submit.series),
            ),
        };
        Self {
            downstream,
            key: key.map(Arc::from),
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
        self.leases().any(|lease| lease.holds(id))
    }

    pub(crate) fn has_lost_a_lock(&self) -> bool {
        self.leases().any(|lease| lease.is_lock() && lease.is_lost())
    }

    pub(crate) fn submit_lease(&self) -> Option<&Arc<Lease>> {
        self.lease.as_ref()?.of_submit()
    }

    /// Whether a step's transaction is open, which no lock that is taken now would outlast.
    pub(crate) fn is_in_transaction_step(&self) -> bool {
        let lease = self.submit_lease();
        lease.is_some_and(|lease| !lease.submit.transactional && lease.has(Signal::InTransaction))
    }

    fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.lease.iter().flat_map(|lease| lease.with_outer())
    }

    /// The record that this run holds. Keep it with the effect, so that an operator who is asked
    /// about a record in doubt can look the effect up.
    pub fn record_id(&self) -> RecordId {
        self.downstream.record_id
    }

    /// The client's key, without quotes. `None` for a request known by its content or a token.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// An idempotency key for the APIs that the handler calls: 32 hexadecimal digits.
    ///
    /// It is the same on a retry. It is new for another user, route or payload, and for a later
    /// repeat of a request known only by its content. Under a [`LockLayer`](crate::LockLayer) alone
    /// it follows the `Idempotency-Key` header, and with no such key it is new every time. A job's
    /// follows its scope and key alone, so give another payload another key.
    ///
    /// In the transactional mode, taking it fixes the payload: after a rollback the key runs again
    /// only for the same request, since another would get another id.
    pub fn downstream_id(&self) -> String {
        if let Some(lease) = self.submit_lease().filter(|lease| lease.submit.transactional) {
            lease.hold.lock().payload_is_fixed = true;
        }
        self.downstream.id()
    }

    /// Says that an effect is about to begin. From here on no status frees the key, not even a
    /// relayed 503, 429 or 404: only a stated [`Outcome::Failed`](crate::Outcome::Failed) does. Any
    /// other failure leaves the submit in doubt. It costs no write.
    pub fn effect_begins(&self) {
        for lease in self.leases() {
            lease.hold.lock().effect_began = true;
        }
    }

    /// Whether an earlier run may have taken effect: after
    /// [`OnDoubt::Rerun`](crate::OnDoubt::Rerun), or when a submit with steps is resumed.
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
            .field("record_id", &self.record_id())
            .field("earlier_run_in_doubt", &self.earlier_run_in_doubt)
            .finish_non_exhaustive()
    }
}
