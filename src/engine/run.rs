//! The right to run, as a value. A route, a job, a lock's worker and a reconciler all
//! [`drive`](Run::drive) their work and [`finish`](Run::finish), and only translate the result.

use std::any::Any;
use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use pin_project_lite::pin_project;

use super::completion;
use super::context::{Context, Outer};
use super::lease::{Lease, LockShare, Sharer, Signal, release};
use super::machine::{Answer, Ending, Event, Keep, Report, Ruling, Settled, Verdict};
use super::terms::Mode;
use super::transaction::{Commit, RunTransaction};
use crate::store::transaction::TransactionError;
use crate::{RecordId, telemetry};

/// A claim that was won. It is renewed until it is finished, and ends as unknown if it is dropped.
pub(crate) struct Run {
    context: Context,
    /// A lock's holder. Its lease is the context's only if the lock has joined no attempt.
    holder: Option<Box<LockShare>>,
    is_lock: bool,
}

/// Why some work gave no result.
pub(crate) enum Interrupted {
    Panic(Box<dyn Any + Send>),
    /// It passed `max_run`, or lost a lease that it may not outlive.
    Stopped,
}

/// What came of a run.
pub(crate) enum Finish {
    /// The work's answer is the submit's.
    Done,
    /// The work had no effect.
    Freed,
    /// The work may have taken effect. A retry can help after `retry`, if there is one.
    InDoubt { record_id: RecordId, retry: Option<Duration> },
    /// The caller must hear this, whatever the work would have told it.
    Overruled(Verdict),
}

impl Run {
    pub(super) fn new(lease: Arc<Lease>, outer: Outer) -> Self {
        lease.keep_alive();
        lease.keep_locks(outer.shares);
        if lease.mode() != Mode::Lock {
            lease.engine.shared.tasks.begin();
            return Self {
                context: Context::new(lease, outer.locks),
                holder: None,
                is_lock: false,
            };
        }
        let holder = LockShare::new(&lease, Sharer::Holder(Ending::Unknown));
        let context = match outer.attempt {
            None => Context::new(lease, outer.locks),
            Some(attempt) => {
                if attempt.lease.mode() == Mode::Transactional {
                    let sharer = Sharer::Transaction { may_have_committed: true };
                    attempt.lease.keep_locks(LockShare::new(&lease, sharer).into_iter().collect());
                }
                let others = outer.locks.into_iter().filter(|it| !Arc::ptr_eq(it, &attempt.lease));
                Context { locks: others.chain([lease]).collect(), ..attempt }
            }
        };
        Self { context, holder: holder.map(Box::new), is_lock: true }
    }

    /// Takes a lock again that `attempt` took earlier, and that only its transaction keeps. A new
    /// claim would wait for the transaction's end, which would never come.
    pub(crate) fn retake_lock(attempt: &Context, id: RecordId) -> Option<Self> {
        let lock = attempt.lease.kept_locks().into_iter().find(|lock| lock.id == id)?;
        if attempt.holds_lock(id) {
            return None;
        }
        let holder = LockShare::new(&lock, Sharer::Holder(Ending::Unknown))?;
        let mut context = attempt.clone();
        context.locks.push(lock);
        Some(Self { context, holder: Some(Box::new(holder)), is_lock: true })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// The lease on this run's own record.
    pub(crate) fn lease(&self) -> &Arc<Lease> {
        self.holder.as_ref().map_or(&self.context.lease, |holder| &holder.lock)
    }

    pub(crate) fn note(&self, event: Event) {
        self.lease().ask(|hold, _| hold.note(event));
    }

    /// Says what is kept of the answer, in case the work records that itself.
    pub(crate) fn keep(&self, keep: Keep) {
        if let Some(transaction) = &self.context.transaction {
            transaction.keep.get_or_init(|| keep);
        }
    }

    /// Says whether a lock that is dropped has been used, and so starts its cooldown.
    pub(crate) fn set_lock_used(&mut self, is_used: bool) {
        if let Some(holder) = &mut self.holder {
            holder.will_end_as(if is_used { Ending::Unknown } else { Ending::Failed });
        }
    }

    /// Runs `work` in this run's context, until it ends, panics or is stopped.
    pub(crate) fn drive<F: Future>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<F::Output, Interrupted>> {
        Driven { work: self.context.clone().around(work), context: &self.context, stop: None }
    }

    /// The only way to end a run. It goes on in the background if the store fails.
    #[expect(clippy::manual_async_fn, reason = "its future would hold the arguments twice")]
    pub(crate) fn finish(mut self, report: Report) -> impl Future<Output = Finish> {
        async move {
            let (lease, ruling) = (Arc::clone(self.lease()), report.ruling);
            // A lock is renewed until its last share ends.
            if !self.is_lock {
                lease.raise(Signal::Ended);
                if self.context.transaction.is_some()
                    && lease.ask(|hold, _| hold.completes_itself())
                {
                    return Box::pin(self.finish_completion(report)).await;
                }
            }
            let (ending, intended) = self.judge(report);
            let cookies = match &ending {
                Ending::Done(Answer { cookies, .. }) if !cookies.is_empty() => {
                    Some(cookies.clone())
                }
                _ => None,
            };
            let is_success = ruling == Ruling::TookEffect && matches!(intended, Finish::Done);
            let (settled, finish) = match (self.holder.take(), &self.context.transaction) {
                (Some(mut holder), _) => {
                    holder.will_end_as(ending);
                    Box::pin(holder.end()).await;
                    (None, intended)
                }
                (None, Some(transaction)) if is_success => {
                    Box::pin(self.commit(transaction, ending)).await
                }
                (None, Some(transaction)) => {
                    Box::pin(self.roll_back(transaction, ending, intended)).await
                }
                (None, None) => {
                    let settled = lease.write_ending(ending).await;
                    (settled, confirm(&lease, intended, settled))
                }
            };

            let is_done = matches!(finish, Finish::Done);
            if let Some(cookies) = cookies.filter(|_| is_done) {
                Box::pin(put_aside(&lease, cookies)).await;
            }
            let locks = lease.take_locks();
            if !locks.is_empty() {
                let may_have_committed =
                    (is_success && is_done) || lease.may_have_committed(settled);
                Box::pin(release(locks, may_have_committed)).await;
            }
            finish
        }
    }

    /// What the record is to say, and what the caller hears if that is written.
    fn judge(&self, report: Report) -> (Ending, Finish) {
        let is_success = report.ruling == Ruling::TookEffect;
        let (ending, overruled) = self.lease().ask(|hold, terms| hold.judge(terms, report));
        if is_success && overruled.is_some() {
            explain_overruled_success(self.lease());
        }
        let intended = overruled.map_or_else(|| self.finish_of(&ending), Finish::Overruled);
        (ending, intended)
    }

    /// Ends a run whose work was to commit the done record by itself.
    async fn finish_completion(&self, mut report: Report) -> Finish {
        let (lease, cookies) = (&self.context.lease, std::mem::take(&mut report.answer.cookies));
        self.context.transaction.iter().for_each(RunTransaction::abandon);
        let (concluded, settled) = completion::conclude(lease, report).await;
        if concluded.is_ok() && settled == Some(Settled::DoneEarlier) && !cookies.is_empty() {
            put_aside(lease, cookies).await;
        }
        release(lease.take_locks(), lease.may_have_committed(settled)).await;
        concluded.map_or_else(Finish::Overruled, |ending| self.finish_of(&ending))
    }

    /// For a lock inside a submit, it is the submit that an unknown ending leaves in doubt.
    fn finish_of(&self, ending: &Ending) -> Finish {
        let lease = &self.context.lease;
        match ending {
            Ending::Done(_) => Finish::Done,
            Ending::Unknown if lease.ask(|hold, _| hold.is_left_in_doubt()) => {
                let retry = lease.engine.terms.reconciler.as_ref().map(|_| Duration::ZERO);
                Finish::InDoubt { record_id: lease.id, retry }
            }
            Ending::Unknown | Ending::Failed => Finish::Freed,
        }
    }

    /// Commits the work's rows together with the done record.
    async fn commit(
        &self,
        transaction: &Arc<RunTransaction>,
        done: Ending,
    ) -> (Option<Settled>, Finish) {
        let lease = &self.context.lease;
        if !lease.ask(|hold, _| hold.is_covered()) {
            // Whatever it did stands, so it is recorded as any other run's effect is.
            transaction.abandon();
            return (lease.write_ending(done).await, Finish::Done);
        }
        let mut settlement = lease.end(&done);
        drop(done);
        let locks = self.context.locks.clone();
        let committed = match transaction.commit(settlement.swap.write.clone(), locks).await {
            Ok(Commit::Made) => Ok(()),
            Ok(Commit::NothingBegun) => match lease.settle(&mut settlement).await {
                Ok(Settled::Displaced) => Err(TransactionError::refused("a retry has taken over")),
                written => written.map(drop).map_err(TransactionError::Store),
            },
            Err(error) => Err(error),
        };
        let Err(error) = committed else {
            lease.wake_waiters();
            return (Some(Settled::AsAsked), Finish::Done);
        };

        // This swap is answered only once the transaction has ended, and so tells whether the
        // commit landed after all.
        let settled = lease.write_ending(Ending::Unknown).await;
        let is_in_doubt =
            settled == Some(Settled::Marked) || lease.ask(|hold, _| hold.has_effect_begun());
        let verdict = match error {
            _ if settled == Some(Settled::DoneEarlier) => return (settled, Finish::Done),
            error if is_in_doubt => {
                let error = &error.into_cause() as &dyn Error;
                tracing::error!(record_id = %lease.id, error, "the commit failed, and the run may have taken effect");
                Verdict::InDoubt(None)
            }
            TransactionError::Rejected(error) => {
                tracing::error!(error = &error as &dyn Error, "the database refused the commit");
                Verdict::CommitRefused(error)
            }
            error => Verdict::Withheld(error.into_cause()),
        };
        (settled, Finish::Overruled(verdict))
    }

    /// Undoes the work's rows, and then settles the record by itself.
    async fn roll_back(
        &self,
        transaction: &Arc<RunTransaction>,
        ending: Ending,
        intended: Finish,
    ) -> (Option<Settled>, Finish) {
        let (lease, in_doubt) = (&self.context.lease, Finish::Overruled(Verdict::InDoubt(None)));
        // A transaction that cannot be reached is never committed either.
        if let Err(TransactionError::EndedEarly(_)) = transaction.roll_back().await {
            return (lease.write_ending(Ending::Unknown).await, in_doubt);
        }
        let settled = lease.write_ending(ending).await;
        if settled == Some(Settled::Marked) {
            tracing::error!(record_id = %lease.id, "the handler committed the layer's transaction");
            return (settled, in_doubt);
        }
        (settled, intended)
    }
}

/// A reconciler's finding, or the end of a submit with steps, counts only once it is stored.
/// Otherwise a sweep could undo a payment that its client has heard of.
fn confirm(lease: &Lease, intended: Finish, settled: Option<Settled>) -> Finish {
    if !lease.engine.terms.recovers() {
        return intended;
    }
    let (is_lookup, has_steps) =
        lease.ask(|hold, terms| (hold.is_lookup(), hold.has_begun_steps(terms)));
    let is_stored = matches!(settled, Some(Settled::AsAsked | Settled::DoneEarlier));
    let at_once = Some(Duration::ZERO);
    match intended {
        _ if is_lookup && !is_stored => Finish::InDoubt { record_id: lease.id, retry: at_once },
        Finish::Done if has_steps && !is_stored => Finish::Overruled(Verdict::InDoubt(at_once)),
        Finish::Done if has_steps && lease.follows_doubt && !is_lookup => {
            telemetry::resolved("retry", "done");
            Finish::Done
        }
        intended => intended,
    }
}

fn explain_overruled_success(lease: &Lease) {
    let (is_covered, unmet) = lease.ask(|hold, _| {
        let unmet = hold.unmet_step().filter(|_| hold.are_steps_in_order());
        (hold.is_covered(), unmet.map(str::to_owned))
    });
    let record_id = lease.id;
    match (lease.mode(), unmet) {
        (Mode::Transactional, _) => tracing::error!(
            %record_id,
            "a transactional handler or job succeeded without its `Tx` or `Completion`, so after a crash it \
             would run again: write through the `Tx`, or make its layer `non_transactional`"
        ),
        _ if !is_covered => tracing::error!(
            %record_id,
            "a resumable handler or job succeeded without taking its `Steps`, so after a crash it \
             would run again: put its effects in steps, or give it a layer that is not `resumable`"
        ),
        (_, Some(step)) => tracing::error!(
            %record_id,
            step,
            "the handler answered without reaching a step that an earlier run recorded: restore \
             the step or, if it was removed, call `steps.retire` with its name"
        ),
        (_, None) => tracing::error!(
            %record_id,
            "the handler answered although a step had failed or given no value yet: await each \
             step, and pass every `StepError` on"
        ),
    }
}

/// If it fails, a double click loses its cookies and nothing else.
async fn put_aside(lease: &Lease, cookies: Vec<u8>) {
    if let Err(error) = lease.engine.write(lease.ask(|hold, _| hold.put_aside(&cookies))).await {
        tracing::warn!(error = &error as &dyn Error, "the response's cookies could not be kept");
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let holder = self.holder.take();
        let lease = holder.as_ref().map_or(&self.context.lease, |holder| &holder.lock);
        if !self.is_lock && !lease.has(Signal::Settling) {
            self.context.transaction.iter().for_each(RunTransaction::abandon);
            lease.settle_in_background(lease.end(&Ending::Unknown));
        }
        if holder.is_some() || !self.is_lock {
            drop(lease.take_locks());
        }
        if !self.is_lock {
            lease.engine.shared.tasks.finish();
        }
    }
}

pin_project! {
    struct Driven<'a, F> {
        #[pin]
        work: F,
        context: &'a Context,
        // Made only once the work has to wait.
        stop: Option<BoxFuture<'a, ()>>,
    }
}

impl<F: Future> Future for Driven<'_, F> {
    type Output = Result<F::Output, Interrupted>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if this.context.must_stop() {
            return Poll::Ready(Err(Interrupted::Stopped));
        }
        let poll =
            catch_unwind(AssertUnwindSafe(|| this.work.poll(cx))).map_err(Interrupted::Panic)?;
        if poll.is_ready() {
            return poll.map(Ok);
        }
        let stop = this.stop.get_or_insert_with(|| Box::pin(this.context.wait_for(Signal::Stop)));
        stop.as_mut().poll(cx).map(|()| Err(Interrupted::Stopped))
    }
}
