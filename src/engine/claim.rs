//! How a submit gets a run or a verdict: ask the machine, call the store, and repeat.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::admission::Pass;
use super::calls::Engine;
use super::context::{Context, Outer};
use super::downstream::Downstream;
use super::lease::{Lease, Signal, valid_until};
use super::machine::{self, Claimed, Found, Hold, Next, Prior, Verdict, Wish};
use super::reconcile::{Reconciler, reconcile};
use super::run::{Finish, Run};
use super::tasks::Caller;
use super::terms::{Kind, Mode};
use super::waiting::BeforeWaiting;
use crate::RecordId;
use crate::digest::Digest;
use crate::format::{Description, Origin, Submit};
use crate::store::{StoreError, StoreErrorKind, Write};

/// A record that changes under every one of this many calls has others busy with it.
const MAX_CALLS: usize = 12;

/// The record that a submit asks for.
pub(crate) struct Subject<'a> {
    pub(crate) id: RecordId,
    /// Compared with the record's. For a lock, it only goes into the downstream id.
    pub(crate) payload: Option<Digest>,
    pub(crate) origin: Origin,
    pub(crate) key: Option<&'a str>,
    pub(crate) description: Description<'a>,
}

impl Subject<'_> {
    pub(crate) fn new(id: RecordId) -> Self {
        let (origin, description) = (Origin::default(), Description::default());
        Self { id, payload: None, origin, key: None, description }
    }
}

/// One caller's try to claim one record.
pub(crate) struct Claimant<'a> {
    pub(crate) engine: &'a Arc<Engine>,
    pub(crate) subject: Subject<'a>,
    pub(crate) reconciler: Option<&'a Reconciler>,
    pub(crate) caller: &'a Caller,
    pub(crate) outer: Outer,
}

impl Claimant<'_> {
    /// Claims the record, waiting as long as the terms allow for a run that holds it.
    pub(crate) fn claim<'a>(
        &'a mut self,
        before_waiting: BeforeWaiting<'a>,
    ) -> BoxFuture<'a, Result<Run, Verdict>> {
        if self.engine.terms.wait.is_zero() {
            return Box::pin(self.claim_now(before_waiting, false));
        }
        Box::pin(self.claim_in_turn(before_waiting))
    }

    async fn claim_in_turn(&mut self, before_waiting: BeforeWaiting<'_>) -> Result<Run, Verdict> {
        let (engine, Wish { payload, origin, .. }) = (self.engine, self.wish());
        let mut place =
            engine.shared.queues.join((self.subject.id, payload, origin), &engine.terms);
        let _turn = place.turn(before_waiting).await?;
        loop {
            let inquiry = place.ask();
            match Box::pin(self.claim_now(before_waiting, place.has_waited)).await {
                Err(Verdict::Running)
                    if Instant::now() < place.deadline && !self.caller.has_left() =>
                {
                    place.pause(inquiry, before_waiting).await?;
                }
                claimed @ (Ok(_) | Err(Verdict::Running)) => return claimed,
                Err(verdict) => return Err(place.share(inquiry, verdict)),
            }
        }
    }

    /// `seen_taken` starts with a read, which is all that a poll needs.
    async fn claim_now(
        &mut self,
        before_waiting: BeforeWaiting<'_>,
        mut seen_taken: bool,
    ) -> Result<Run, Verdict> {
        let (engine, id) = (self.engine, self.subject.id);
        let reads_first = seen_taken || engine.terms.kind == Kind::Token;
        let mut next = if reads_first { Next::Read } else { Next::Claim(None) };
        let mut found: Option<Found> = None;
        let in_transaction = self.outer.attempt().map(|attempt| &attempt.lease.engine);
        let in_transaction =
            in_transaction.filter(|it| it.terms.mode == Mode::Transactional).cloned();
        let _pass = match (&in_transaction, engine.terms.mode) {
            // A lock inside a transactional run does not wait, but counts towards that backlog.
            (Some(outer), _) => outer.shared.admission.as_ref().map(|it| it.gate.reenter()),
            (None, Mode::Transactional) => Box::pin(admit(engine, id, self.wish())).await?,
            (None, _) => None,
        };
        for _ in 0..MAX_CALLS {
            let failed = move |error| {
                if seen_taken { Verdict::Withheld(error) } else { Verdict::Unavailable(error) }
            };
            seen_taken = true;
            found = match next {
                Next::Refuse(verdict) => return Err(verdict),
                Next::Read => engine.read(id).await.map_err(failed)?,
                Next::Probe => {
                    let in_transaction = Some(engine.probe(id).await.map_err(failed)?);
                    found.map(|found| Found { in_transaction, ..found })
                }
                Next::Claim(prior) => {
                    engine.check_backlog().map_err(Verdict::Withheld)?;
                    self.caller.set_claiming(true);
                    let sent = self.send_claim(self.wish(), prior.as_deref()).await;
                    self.caller.set_claiming(matches!(sent, Ok(Ok(_))));
                    match sent.map_err(failed)? {
                        Err(value) => value.map(Found::by_write),
                        Ok(lease) if prior.is_some_and(|prior| prior.is_for_lookup()) => {
                            before_waiting();
                            Box::pin(self.look_up_for_retry(lease, found)).await?;
                            engine.read(id).await.map_err(failed)?
                        }
                        Ok(lease) => return Ok(Run::new(lease, mem::take(&mut self.outer))),
                    }
                }
            };
            next = machine::meet(&engine.terms, self.wish(), found.as_ref());
        }
        Err(Verdict::Running)
    }

    /// Asks the reconciler about the doubt that a retry has met. `Ok` if the retry can go on.
    async fn look_up_for_retry(
        &self,
        lease: Arc<Lease>,
        doubt: Option<Found>,
    ) -> Result<(), Verdict> {
        let finish = self.look_up(Arc::clone(&lease), doubt).await;
        self.caller.set_claiming(false);
        match finish {
            Finish::Done | Finish::Freed if !self.caller.has_left() => Ok(()),
            _ => Err(lease.ask(|hold, _| hold.until_next_lookup())),
        }
    }

    async fn look_up(&self, lease: Arc<Lease>, doubt: Option<Found>) -> Finish {
        let run = Run::new(lease, Outer { locks: self.outer.locks.clone(), ..Outer::default() });
        match self.reconciler.zip(doubt) {
            Some((reconciler, doubt)) => reconcile(run, reconciler, doubt).await,
            None => run.finish(machine::Report::unknown()).await,
        }
    }

    /// Hands a doubt that a scan has found to the reconciler. If it is not due or not this layer's,
    /// or another was quicker, this gives what the record holds.
    pub(crate) async fn claim_for_sweep(
        &self,
        mut found: Found,
    ) -> Result<Result<Finish, Option<Bytes>>, StoreError> {
        let (terms, wish) = (&self.engine.terms, Wish { is_sweep: true, ..Wish::default() });
        if matches!(machine::meet(terms, wish, Some(&found)), Next::Probe) {
            found.in_transaction = Some(self.engine.probe(self.subject.id).await?);
        }
        let prior = match machine::meet(terms, wish, Some(&found)) {
            Next::Claim(Some(prior)) if prior.is_for_lookup() => prior,
            _ => return Ok(Err(Some(found.value))),
        };
        self.caller.set_claiming(true);
        Ok(match self.send_claim(wish, Some(&prior)).await? {
            Ok(lease) => Ok(self.look_up(lease, Some(found)).await),
            Err(value) => Err(value),
        })
    }

    /// The context of work that runs with no record, since the store has failed.
    pub(crate) fn bypass(&self) -> Context {
        let (terms, Subject { id, description, .. }) = (&self.engine.terms, &self.subject);
        let (hold, _) = Hold::claim(terms, *id, self.wish(), description, rand::random(), None);
        let lease = self.lease(hold, Instant::now());
        lease.raise(Signal::Ended);
        Context::new(lease, self.outer.locks.clone())
    }

    fn wish(&self) -> Wish {
        let payload = self.subject.payload.filter(|_| self.engine.terms.mode != Mode::Lock);
        Wish { payload, origin: self.subject.origin, is_sweep: false }
    }

    /// If the claim loses, gives what the record holds instead.
    async fn send_claim(
        &self,
        wish: Wish,
        prior: Option<&Prior>,
    ) -> Result<Result<Arc<Lease>, Option<Bytes>>, StoreError> {
        let (terms, Subject { id, description, .. }) = (&self.engine.terms, &self.subject);
        let owner = rand::random::<u128>().to_le_bytes();
        let (mut hold, swap) = Hold::claim(terms, *id, wish, description, owner, prior);
        let sent = Instant::now();
        let claimed = self.engine.write(swap).await.map(|written| {
            hold.after_claim(written, || Instant::now() >= valid_until(sent, hold.lease()))
        });
        let error = match claimed {
            Ok(Claimed::Won) => return Ok(Ok(self.lease(hold, sent))),
            Ok(Claimed::Lost(value)) => return Ok(Err(value)),
            Ok(Claimed::TooLate) => {
                StoreError::new(StoreErrorKind::Uncertain, "making the claim used up its lease")
            }
            Err(error) if error.kind() == StoreErrorKind::Uncertain && !self.recall(&hold) => error,
            Err(error) => return Err(error),
        };
        let withdrawal = hold.withdraw(terms, prior, sent.elapsed());
        self.lease(hold, sent).settle_in_background(withdrawal);
        Err(error)
    }

    fn lease(&self, hold: Hold, started: Instant) -> Arc<Lease> {
        let (Subject { id, payload, key, .. }, submit) = (&self.subject, hold.submit());
        let downstream = match self.engine.terms.kind {
            Kind::Lock => Downstream::new(*id, Kind::Lock, Submit { payload: *payload, ..submit }),
            kind => Downstream::new(*id, kind, submit),
        };
        Lease::new(self.engine, hold, started, downstream, *key)
    }

    /// Takes back a claim that the store has not sent yet, which then needs no withdrawal.
    fn recall(&self, hold: &Hold) -> bool {
        let claim = Write::claim(hold.id(), hold.value().clone(), hold.lease());
        self.engine.shared.transactor.as_ref().is_some_and(|transactor| transactor.recall(&claim))
    }
}

/// Waits for a pass to claim with. A duplicate needs none, if reading shows it to be one.
async fn admit(engine: &Engine, id: RecordId, wish: Wish) -> Result<Option<Pass<'_>>, Verdict> {
    let Some(admission) = &engine.shared.admission else { return Ok(None) };
    let read_verdict = async {
        let mut found = engine.read(id).await.ok()?;
        loop {
            match (machine::meet(&engine.terms, wish, found.as_ref()), &mut found) {
                (Next::Refuse(verdict), _) => return Some(verdict),
                (Next::Probe, Some(found)) => {
                    found.in_transaction = Some(engine.probe(id).await.ok()?)
                }
                _ => return None,
            }
        }
    };
    admission.admit(read_verdict).await.map(Some)
}
