//! How a submit gets a run or a verdict: ask the machine, call the store, and repeat.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tokio::time::Instant;

use super::gate::Pass;
use super::lease::{Lease, valid_until};
use super::machine::{self, Claimed, Found, Hold, Next, Prior, Reconciled, Verdict, Wish};
use super::notes::Description;
use super::reconcile::Reconciler;
use super::run::Run;
use super::shared::Engine;
use super::tasks::Caller;
use super::terms::Kind;
use super::waiting::BeforeWaiting;
use crate::RecordId;
use crate::digest::Digest;
use crate::store::{StoreError, StoreErrorKind, Write};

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

/// What it takes to settle a submit that ends in doubt. A lock needs neither.
#[derive(Default)]
pub(crate) struct Recoverable<'a> {
    pub(crate) description: Description<'a>,
    pub(crate) reconciler: Option<&'a Reconciler>,
}

impl Engine {
    /// Claims the record, waiting as long as the terms allow for a run that holds it.
    pub(crate) async fn claim(
        self: &Arc<Self>,
        subject: &Subject,
        recoverable: &Recoverable<'_>,
        caller: &Caller,
        before_waiting: BeforeWaiting<'_>,
    ) -> Result<Run, Verdict> {
        if self.terms.wait.is_zero() {
            return self.claim_now(subject, recoverable, caller, before_waiting, false).await;
        }
        // Boxed, so that a request which cannot wait has a smaller future.
        Box::pin(async {
            let mut place = self.shared.queues.join((subject.id, subject.payload), &self.terms);
            let _turn = place.turn(before_waiting).await?;
            loop {
                match self
                    .claim_now(subject, recoverable, caller, before_waiting, place.has_waited)
                    .await
                {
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
        recoverable: &Recoverable<'_>,
        caller: &Caller,
        before_waiting: BeforeWaiting<'_>,
        mut seen_taken: bool,
    ) -> Result<Run, Verdict> {
        let reads_first = seen_taken || self.terms.kind == Kind::Token;
        let mut next = if reads_first { Next::Read } else { Next::Claim(None) };
        let mut found: Option<Found> = None;
        let wish = self.wish(subject.payload, false);
        let may_queue = self.terms.transactional || subject.outer.is_some();
        let _pass = if may_queue { Box::pin(self.admit(subject, wish)).await? } else { None };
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
                    let sent =
                        self.send_claim(subject, wish, &recoverable.description, prior.as_deref());
                    let sent = sent.await;
                    caller.set_claiming(matches!(sent, Ok(Ok(_))));
                    match sent.map_err(failed)? {
                        Err(value) => value.map(Found::by_write),
                        Ok(run) if prior.is_some_and(|prior| prior.is_for_lookup()) => {
                            before_waiting();
                            Box::pin(look_up(run, found, recoverable, caller)).await?;
                            self.read(subject.id).await.map_err(failed)?
                        }
                        Ok(run) => return Ok(run),
                    }
                }
            };
            next = machine::meet(&self.terms, wish, found.as_ref());
        }
        Err(Verdict::Running)
    }

    /// A lock inside a transactional run does not wait, but counts towards that run's backlog.
    async fn admit<'a>(
        &'a self,
        subject: &'a Subject,
        wish: Wish,
    ) -> Result<Option<Pass<'a>>, Verdict> {
        if let Some(admission) = self.shared.admission.as_ref().filter(|_| self.terms.transactional)
        {
            return admission.admit(self.read_verdict(subject.id, wish)).await.map(Some);
        }
        let outer = subject.outer.as_ref().filter(|outer| outer.submit.transactional);
        let admission = outer.and_then(|outer| outer.engine.shared.admission.as_ref());
        Ok(admission.map(|admission| admission.gate.reenter()))
    }

    /// The verdict, if reading is enough to reach one.
    async fn read_verdict(&self, id: RecordId, wish: Wish) -> Option<Verdict> {
        let mut found = self.read(id).await.ok()?;
        loop {
            match (machine::meet(&self.terms, wish, found.as_ref()), &mut found) {
                (Next::Refuse(verdict), _) => return Some(verdict),
                (Next::Probe, Some(found)) => {
                    found.in_transaction = Some(self.probe(id).await.ok()?);
                }
                _ => return None,
            }
        }
    }

    /// Reconciles a doubt that a scan has found. `None` if it is not due, or not this layer's.
    pub(crate) async fn claim_for_sweep(
        self: &Arc<Self>,
        id: RecordId,
        found: Found,
        reconciler: &Reconciler,
        caller: &Caller,
    ) -> Result<Option<Reconciled>, StoreError> {
        let (subject, wish) = (Subject { id, payload: None, outer: None }, self.wish(None, true));
        let Next::Claim(Some(prior)) = machine::meet(&self.terms, wish, Some(&found)) else {
            return Ok(None);
        };
        if !prior.is_for_lookup() {
            return Ok(None);
        }
        caller.set_claiming(true);
        Ok(match self.send_claim(&subject, wish, &Description::default(), Some(&prior)).await? {
            Ok(run) => Some(run.reconcile(reconciler, found).await.0),
            Err(_) => None,
        })
    }

    fn wish(&self, payload: Option<Digest>, is_sweep: bool) -> Wish {
        Wish { payload, is_sweep, covers_other_routes: self.covers_other_routes.load(Relaxed) }
    }

    /// If the claim loses, gives what the record holds instead.
    async fn send_claim(
        self: &Arc<Self>,
        subject: &Subject,
        wish: Wish,
        description: &Description<'_>,
        prior: Option<&Prior>,
    ) -> Result<Result<Run, Option<Bytes>>, StoreError> {
        let owner = rand::random::<u128>().to_le_bytes();
        let (mut hold, swap) =
            Hold::claim(&self.terms, subject.id, wish, *description, owner, prior);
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
            Err(error) if error.kind() == StoreErrorKind::Uncertain && !self.recall(&hold) => error,
            Err(error) => return Err(error),
        };
        let withdrawal = hold.withdraw(&self.terms, prior, sent.elapsed());
        Lease::new(self, hold, sent, None).settle_in_background(withdrawal);
        Err(error)
    }

    /// Takes back a claim that the store has not sent yet, which then needs no withdrawal.
    fn recall(&self, hold: &Hold) -> bool {
        let claim = Write::claim(hold.id, hold.value.clone(), hold.lease);
        self.shared.transactor.as_ref().is_some_and(|transactor| transactor.recall(&claim))
    }
}

/// Asks the reconciler about the doubt that a retry has met. `Ok` if the retry can go on.
async fn look_up(
    run: Run,
    doubt: Option<Found>,
    recoverable: &Recoverable<'_>,
    caller: &Caller,
) -> Result<(), Verdict> {
    let (reconciler, doubt) = recoverable.reconciler.zip(doubt).ok_or(Verdict::InDoubt(None))?;
    let (result, verdict) = run.reconcile(reconciler, doubt).await;
    caller.set_claiming(false);
    let is_settled = matches!(result, Reconciled::Done | Reconciled::Freed);
    if is_settled && !caller.has_left() { Ok(()) } else { Err(verdict) }
}
