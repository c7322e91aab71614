//! Taking a user's lock with no request.

use std::fmt::Display;
use std::panic::resume_unwind;
use std::sync::Arc;

use super::enclosing::Enclosing;
use super::held::Held;
use super::{LockError, LockLayer};
use crate::engine::{
    Answer, Detachable, Ending, Interrupted, Kind, Recoverable, Run, Subject, Verdict,
};
use crate::{Attempt, ConfigError, RecordId};

impl LockLayer {
    /// Runs `work` under the lock that this layer's routes take for `user`, with the same lease,
    /// wait and cooldown. The cooldown follows whatever `work` returns.
    ///
    /// `user` is the id that the scope finds, and `tenant/user` for a scope with
    /// [`and`](crate::Scope::and). A scope with `and` or `or` needs
    /// [`by_user_id`](crate::LockBuilder::by_user_id).
    ///
    /// `work` may borrow. If this future is dropped, so is `work`, and the lock is released. Inside
    /// a job or a guarded handler, `work` gets that one's [`Attempt`], and the lock is held until
    /// its transaction, if any, has ended. A task that the job or handler spawns is not inside it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), tower_once::BoxError> {
    /// use tower_once::{LockLayer, Scope, store::MemoryStore};
    ///
    /// #[derive(Clone)]
    /// struct User(u64);
    ///
    /// let scope = Scope::extension(|user: &User| user.0);
    /// let lock = LockLayer::builder(MemoryStore::new(), scope).by_user_id().build()?;
    /// let mut balance = 100;
    /// lock.run(42, |_attempt| async { balance -= 30 }).await?;
    /// assert_eq!(balance, 70);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the lock is not to be had, or `work` is stopped. Also if no request could have this
    /// user, if the caller holds the lock already, or inside a step's transaction.
    pub async fn run<F: Future>(
        &self,
        user: impl Display,
        work: impl FnOnce(Attempt) -> F,
    ) -> Result<F::Output, LockError> {
        let ids = vec![self.lock_of(&user.to_string())?];
        self.run_under(ids, work).await
    }

    /// As [`run`](Self::run), under the locks of two users, as for a transfer. They may be one user.
    ///
    /// Every instance takes two locks in the same order, so opposite transfers cannot deadlock.
    /// `wait` applies to each. If the second is refused, the first starts no cooldown.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub async fn run_pair<F: Future>(
        &self,
        one: impl Display,
        other: impl Display,
        work: impl FnOnce(Attempt) -> F,
    ) -> Result<F::Output, LockError> {
        let mut ids = vec![self.lock_of(&one.to_string())?, self.lock_of(&other.to_string())?];
        ids.sort_by_key(|id| *id.as_bytes());
        ids.dedup();
        self.run_under(ids, work).await
    }

    fn lock_of(&self, user: &str) -> Result<RecordId, LockError> {
        self.0.options.record_id_of(user).map_err(LockError::Misconfigured)
    }

    async fn run_under<F: Future>(
        &self,
        ids: Vec<RecordId>,
        work: impl FnOnce(Attempt) -> F,
    ) -> Result<F::Output, LockError> {
        let mut enclosing = Enclosing::current();
        if enclosing.attempt.as_ref().is_some_and(Attempt::is_in_transaction_step) {
            let cure = "would be released before the commit of the step that takes it: take the \
                        lock around the step";
            return Err(LockError::Misconfigured(ConfigError::new("lock", cure)));
        }
        let mut held = Held::default();
        let taken = self.take(ids, &mut enclosing, &mut held).await;
        // The first lease can be lost during the wait for the second lock.
        let attempt = enclosing.attempt.clone().filter(|attempt| !attempt.has_lost_a_lock());
        let attempt = match taken.and_then(|()| attempt.ok_or(LockError::Busy)) {
            Ok(attempt) => attempt,
            Err(error) => {
                held.release().await;
                return Err(error);
            }
        };

        held.will_end(|| Ending::Unknown);
        enclosing.further_out.extend(held.0.iter().map(|(run, _)| Arc::clone(run.lease())));
        let Some((innermost, _)) = held.0.last() else { return Err(LockError::Busy) };
        let result = innermost.supervise(enclosing.around(async { work(attempt).await })).await;
        if result.is_ok() {
            held.will_end(|| Ending::Done(Answer::default()));
        }
        held.release().await;
        result.map_err(|interrupted| match interrupted {
            Interrupted::Stopped => LockError::Stopped,
            Interrupted::Panic(panic) => resume_unwind(panic),
        })
    }

    /// Adds each lock to `held`, and to the enclosing attempt.
    async fn take(
        &self,
        ids: Vec<RecordId>,
        enclosing: &mut Enclosing,
        held: &mut Held,
    ) -> Result<(), LockError> {
        let mut add = |outer: &mut Option<Attempt>, (mut run, ending): (Run, Ending)| {
            *outer = Some(match outer.take() {
                Some(outer) => outer.holding(&mut run),
                None => Attempt::new(Kind::Lock, run.record_id(), None, None, Some(&run)),
            });
            held.0.push((run, ending));
        };
        let outer = enclosing.attempt.clone();
        let mut to_claim = Vec::new();
        for id in ids {
            match outer.as_ref().and_then(|outer| awaiting_commit(outer, id)) {
                Some(lock) => add(&mut enclosing.attempt, lock),
                None if enclosing.locks().any(|lock| lock.holds(id)) => {
                    let cure = "is locked by the caller already: take the lock once, and use \
                                `run_pair` for two users who may be the same";
                    return Err(LockError::Misconfigured(ConfigError::new("user", cure)));
                }
                None => to_claim.push(id),
            }
        }
        for id in to_claim {
            let outer = enclosing.attempt.as_ref().and_then(|outer| outer.lease.clone());
            let mut claimed = self.claim(Subject { id, payload: None, outer }).await?;
            claimed.0.drain(..).for_each(|lock| add(&mut enclosing.attempt, lock));
        }
        Ok(())
    }

    /// A claim that is on its way when the caller leaves is released, with no cooldown.
    fn claim(&self, subject: Subject) -> Detachable<Result<Held, LockError>> {
        let engine = Arc::clone(&self.0.engine);
        Detachable::new("lock", &self.0.engine.shared.tasks, |caller| async move {
            caller.trace.identified(subject.id);
            let claimed =
                engine.claim(&subject, &Recoverable::default(), &caller, &mut || {}).await;
            let claimed = claimed.map(|run| Held(vec![(run, Ending::Failed)])).map_err(refusal);
            caller.trace.decided(claimed.as_ref().map_or_else(LockError::decision, |_| "run"));
            claimed
        })
    }
}

/// A lock that this attempt took earlier, and keeps until its transaction ends. Claiming it again
/// would wait for that end, which never comes. One that a job still keeps is not free to use.
fn awaiting_commit(attempt: &Attempt, id: RecordId) -> Option<(Run, Ending)> {
    let mut locks = attempt.transaction.as_ref()?.1.lock();
    let locks = locks.as_mut()?;
    let position =
        locks.iter().position(|(lock, _)| lock.record_id() == id && !lock.lease().is_kept())?;
    Some(locks.remove(position))
}

fn refusal(verdict: Verdict) -> LockError {
    match verdict {
        Verdict::CoolingDown(time_left) => LockError::CoolingDown { time_left },
        Verdict::Unavailable(error) | Verdict::Withheld(error) => {
            LockError::StoreUnavailable(error)
        }
        _ => LockError::Busy,
    }
}
