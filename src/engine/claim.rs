//! How a submit gets a run or a verdict: ask the machine, call the store, and repeat.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::lease::{Lease, valid_until};
use super::machine::{self, Claimed, Found, Hold, Next, Prior, Verdict};
use super::run::Run;
use super::shared::Engine;
use super::tasks::Caller;
use super::terms::Kind;
use super::waiting::BeforeWaiting;
use crate::RecordId;
use crate::digest::Digest;
use crate::store::{StoreError, StoreErrorKind};

/// A record that changes under every one of this many calls has others busy with it.
const MAX_CALLS: usize = 12;

/// The record that a submit asks for.
pub(crate) struct Subject {
    pub(crate) id: RecordId,
    /// Compared with the record's, where both have one.
    pub(crate) payload: Option<Digest>,
    /// The lease of a layer around this one.
    pub(crate) outer: Option<Arc<Lease>>,
}

impl Engine {
    /// Claims the record, waiting as long as the terms allow for a run that holds it.
    pub(crate) async fn claim(
        self: &Arc<Self>,
        subject: &Subject,
        caller: &Caller,
        before_waiting: BeforeWaiting<'_>,
    ) -> Result<Run, Verdict> {
        if self.terms.wait.is_zero() {
            return self.claim_now(subject, caller, false).await;
        }
        // Boxed, so that a request which cannot wait has a smaller future.
        Box::pin(async {
            let mut place = self.shared.queues.join((subject.id, subject.payload), &self.terms);
            let _turn = place.turn(before_waiting).await?;
            loop {
                match self.claim_now(subject, caller, place.has_waited).await {
                    Err(Verdict::Running)
                        if Instant::now() < place.deadline && !caller.has_left() =>
                    {
                        place.pause(before_waiting).await?;
                    }
                    claimed @ (Ok(_) | Err(Verdict::Running)) => return claimed,
                    Err(verdict) => return Err(place.share(verdict)),
                }
            }
        })
        .await
    }

    /// `seen_taken` starts with a read, which is all that a poll needs.
    async fn claim_now(
        self: &Arc<Self>,
        subject: &Subject,
        caller: &Caller,
        mut seen_taken: bool,
    ) -> Result<Run, Verdict> {
        let reads_first = seen_taken || self.terms.kind == Kind::Token;
        let mut next = if reads_first { Next::Read } else { Next::Claim(None) };
        let mut found = None;
        for _ in 0..MAX_CALLS {
            let failed = move |error| {
                if seen_taken { Verdict::Withheld(error) } else { Verdict::Unavailable(error) }
            };
            seen_taken = true;
            found = match next {
                Next::Refuse(verdict) => return Err(verdict),
                Next::Read => self.read(subject.id).await.map_err(failed)?,
                Next::Probe => {
                    let in_transaction = Some(self.probe(subject.id).await.map_err(failed)?);
                    found.map(|found| Found { in_transaction, ..found })
                }
                Next::Claim(_)
                    if self.shared.tasks.detached() >= self.terms.limits.max_detached =>
                {
                    let message = "the background work has reached `max_detached`";
                    let error = StoreError::new(StoreErrorKind::Refused, message);
                    return Err(Verdict::Withheld(error));
                }
                Next::Claim(prior) => {
                    caller.set_claiming(true);
                    let sent = self.send_claim(subject, prior.as_deref()).await;
                    caller.set_claiming(matches!(sent, Ok(Ok(_))));
                    match sent.map_err(failed)? {
                        Ok(run) => return Ok(run),
                        Err(value) => value.map(Found::by_write),
                    }
                }
            };
            next = machine::meet(&self.terms, subject.payload, found.as_ref());
        }
        Err(Verdict::Running)
    }

    /// If the claim loses, gives what the record holds instead.
    async fn send_claim(
        self: &Arc<Self>,
        subject: &Subject,
        prior: Option<&Prior>,
    ) -> Result<Result<Run, Option<Bytes>>, StoreError> {
        let owner = rand::random::<u128>().to_le_bytes();
        let (hold, swap) = Hold::claim(&self.terms, subject.id, subject.payload, owner, prior);
        let sent = Instant::now();
        let claimed = self.write(swap).await.map(|written| {
            hold.after_claim(written, || Instant::now() >= valid_until(sent, hold.lease))
        });
        let error = match claimed {
            Ok(Claimed::Won) => {
                return Ok(Ok(Run::new(Lease::new(self, hold, sent, subject.outer.clone()))));
            }
            Ok(Claimed::Lost(value)) => return Ok(Err(value)),
            Ok(Claimed::TooLate) => {
                StoreError::new(StoreErrorKind::Uncertain, "making the claim used up its lease")
            }
            Err(error) if error.kind() == StoreErrorKind::Uncertain => error,
            Err(error) => return Err(error),
        };
        let withdrawal = hold.withdraw(&self.terms, prior, sent.elapsed());
        Lease::new(self, hold, sent, None).settle_in_background(withdrawal);
        Err(error)
    }
}
