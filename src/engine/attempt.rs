//! What a handler is told about its run.

use std::fmt;

use super::context::Context;
use super::lease::Signal;
use super::machine::Event;
use crate::RecordId;

/// One run of a handler, found in the request's extensions. With axum it is an extractor.
///
/// Under both a `OnceLayer` and a `LockLayer`, it describes the submit, and its lease counts as
/// lost if either layer's lease is lost.
#[derive(Clone)]
pub struct Attempt(pub(crate) Context);

impl Attempt {
    /// The record that this run holds. Keep it with the effect, so that an operator who is asked
    /// about a record in doubt can look the effect up.
    pub fn record_id(&self) -> RecordId {
        self.0.lease.id
    }

    /// The client's idempotency key, without quotes. It is `None` for a request that is identified
    /// by its content or by a form token.
    pub fn key(&self) -> Option<&str> {
        self.0.lease.key.as_deref()
    }

    /// An idempotency key for the APIs that the handler calls: 32 hexadecimal digits.
    ///
    /// It is the same on a retry. It is new for another user, route or payload, and for a later
    /// repeat of a request with no key. Under a [`LockLayer`](crate::LockLayer) with no
    /// `OnceLayer`, it is derived from the `Idempotency-Key` header, and is new every time if there
    /// is no such header. A job's id depends only on its scope and key, so use a new key for a
    /// changed payload.
    ///
    /// Taking it ties the key to this payload. If a status or a rollback then frees the key, only
    /// the same request can use it again, because a changed request would get another id. So check
    /// the request before you take the id.
    pub fn downstream_id(&self) -> String {
        self.0.note(Event::TookDownstreamId);
        self.0.lease.downstream.id()
    }

    /// Says that an effect is about to begin. From here on, no status lets a retry run, not even a
    /// 429 or 404 that you forward from another service. Only a stated
    /// [`Outcome::Failed`](crate::Outcome::Failed) does. A final refusal is still stored, and any
    /// other failure leaves the submit in doubt. This call does not write to the store.
    pub fn effect_begins(&self) {
        self.0.note(Event::EffectBegins);
    }

    /// Whether an earlier run may have taken effect: after
    /// [`OnDoubt::Rerun`](crate::OnDoubt::Rerun), or when a submit with steps is resumed.
    pub fn earlier_run_in_doubt(&self) -> bool {
        self.0.lease.follows_doubt
    }

    /// Whether the lease has lapsed or was taken over, so that another run may be under way.
    pub fn is_lease_lost(&self) -> bool {
        self.0.leases().any(|lease| lease.is_lost())
    }

    /// Completes when the lease is lost, and never otherwise.
    pub async fn lease_lost(&self) {
        if !self.is_lease_lost() {
            self.0.wait_for(Signal::Lost).await;
        }
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("record_id", &self.record_id())
            .field("earlier_run_in_doubt", &self.earlier_run_in_doubt())
            .finish_non_exhaustive()
    }
}
