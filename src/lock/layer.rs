//! The layer itself, and taking a user's lock with no request.

use std::fmt::{self, Display};
use std::panic::resume_unwind;
use std::sync::Arc;

use super::error::LockError;
use crate::engine::{
    Answer, Claimant, Context, Detachable, Engine, Event, Interrupted, Kind, Outer, Report, Ruling,
    Run, Subject, Verdict,
};
use crate::guard::HttpSettings;
use crate::request::User;
use crate::store::StoreError;
use crate::{Attempt, ConfigError, RecordId};

/// Runs one request at a time for each user, across all routes whose locks have the same name.
///
/// Put it inside a [`OnceLayer`](crate::OnceLayer), so that a replay skips the lock. Safe methods
/// pass untouched. If a process is paused for longer than its lease, two requests can hold the lock
/// at once, so guard balances with a transaction or a version check as well.
///
/// ```
/// use std::time::Duration;
///
/// use axum::{Router, routing::post};
/// use tower_once::{LockLayer, Scope, store::MemoryStore};
///
/// /// Your authentication, outside the layer, puts this in the request's extensions.
/// #[derive(Clone)]
/// struct User(u64);
///
/// let lock = LockLayer::builder(MemoryStore::new(), Scope::extension(|user: &User| user.0))
///     .name("withdraw")
///     .cooldown(Duration::from_secs(30))
///     .build()?;
/// let app: Router = Router::new().route("/withdrawals", post(|| async { "paid" })).layer(lock);
/// # Ok::<(), tower_once::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct LockLayer(pub(super) Arc<LockInner>);

pub(super) struct LockInner {
    pub(super) engine: Arc<Engine>,
    pub(super) http: HttpSettings,
    pub(super) name: String,
    pub(super) by_user_id: bool,
}

impl LockInner {
    /// The record that is this user's lock.
    pub(super) fn record_id(&self, user: &User<'_>) -> RecordId {
        let user = if self.by_user_id { &User::by_id(user.id()) } else { user };
        user.record_id(&self.engine.terms.namespace, Kind::Lock, &[self.name.as_bytes()])
    }
}

impl LockLayer {
    /// Runs `work` under the lock that this layer's routes take for `user`, with the same lease,
    /// wait and cooldown. The cooldown starts when `work` returns, even if it returns an error.
    ///
    /// `user` is the id that the scope finds, and `tenant/user` for a scope with
    /// [`and`](crate::Scope::and). A scope with `or` needs
    /// [`by_user_id`](crate::LockBuilder::by_user_id).
    ///
    /// `work` may borrow. If this future is dropped, so is `work`, and the lock is released. Inside
    /// a job or a guarded handler, `work` gets the [`Attempt`] of that job or handler, and the lock
    /// is held until its transaction, if any, has ended. A spawned task is not inside the handler.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), tower_once::BoxError> {
    /// use tower_once::{LockLayer, Scope, store::MemoryStore};
    ///
    /// #[derive(Clone)]
    /// struct User(u64);
    ///
    /// let scope = Scope::extension(|user: &User| user.0);
    /// let lock = LockLayer::builder(MemoryStore::new(), scope).build()?;
    /// let mut balance = 100;
    /// lock.run(42, |_attempt| async { balance -= 30 }).await?;
    /// assert_eq!(balance, 70);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the lock cannot be taken, `work` is stopped, or the lock's lease is lost while it runs.
    /// It also fails if the scope could never find this user id, if the caller already holds the
    /// lock, or if it is called inside a transaction step.
    pub async fn run<F: Future>(
        &self,
        user: impl Display,
        work: impl FnOnce(Attempt) -> F,
    ) -> Result<F::Output, LockError> {
        let ids = vec![self.lock_of(&user.to_string())?];
        self.run_under(ids, work).await
    }

    /// As [`run`](Self::run), under the locks of two users, as for a transfer. The two ids may be
    /// equal.
    ///
    /// Every instance takes two locks in the same order, so opposite transfers cannot deadlock.
    /// `wait` applies to each. If the second lock is refused, the first is released with no
    /// cooldown.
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

    /// Waits until every holder has ended and released its lock. See
    /// [`OnceLayer::drain`](crate::OnceLayer::drain).
    pub async fn drain(&self) {
        self.0.engine.shared.tasks.drain().await;
    }

    /// A readiness check: `Ok` only if a free lock could be taken now.
    ///
    /// # Errors
    ///
    /// As [`OnceLayer::check`](crate::OnceLayer::check).
    pub async fn check(&self) -> Result<(), StoreError> {
        self.0.engine.check().await
    }

    /// The same layer, but with axum's `Body` as the type of both requests and responses. Use it
    /// with `option_layer`, or beside `from_fn` in a `ServiceBuilder`.
    ///
    /// Needs the feature `axum`.
    #[cfg(feature = "axum")]
    pub fn axum(&self) -> crate::AxumLayer<Self> {
        crate::guard::axum::AxumLayer(self.clone())
    }

    /// The lock that the routes take for the user with this id, if there is no doubt which.
    fn lock_of(&self, id: &str) -> Result<RecordId, LockError> {
        let scope = &self.0.http.scope;
        let user =
            if self.0.by_user_id { Some(User::by_id(id.as_bytes())) } else { scope.sole(id) };
        let fix = "must be set on every lock of this name before `run` can be used with this scope";
        let user = user.ok_or_else(|| misconfigured("by_user_id", fix))?;
        if !scope.can_find(id) {
            let fix = "must be an id that the lock's scope can find, such as `tenant/user` for \
                       `and`, or `all` for `Scope::shared()`: give a worker the routes' scope";
            return Err(misconfigured("user", fix));
        }
        Ok(self.0.record_id(&user))
    }

    async fn run_under<F: Future>(
        &self,
        ids: Vec<RecordId>,
        work: impl FnOnce(Attempt) -> F,
    ) -> Result<F::Output, LockError> {
        let caller = Context::current();
        if caller.as_ref().is_some_and(Context::is_in_transaction_step) {
            let fix = "would be released before the commit of the step that takes it: take the \
                       lock around the step";
            return Err(misconfigured("lock", fix));
        }
        let mut held = Vec::new();
        let taken = self.take(&ids, caller.as_ref(), &mut held).await;
        // The first lease can be lost during the wait for the second lock.
        let is_held = held.last().is_some_and(|run| !run.context().has_lost_a_lock());
        if let Err(error) = taken.and_then(|()| is_held.then_some(()).ok_or(LockError::Busy)) {
            if let Some((caller, id)) = caller.zip(ids.get(held.len()).or(ids.first())) {
                caller.note(Event::WasRefusedLock(*id));
            }
            self.release(held, || Report::stated(Ruling::NoEffect)).await;
            return Err(error);
        }

        held.iter_mut().for_each(|run| run.set_lock_used(true));
        let Some(innermost) = held.last() else { return Err(LockError::Busy) };
        ids.iter().for_each(|id| innermost.context().note(Event::WasGivenLock(*id)));
        innermost.context().note(Event::RanUnderLock);
        let attempt = Attempt(innermost.context().clone());
        let result = innermost.drive(async { work(attempt).await }).await;

        let leases: Vec<_> = held.iter().map(|run| Arc::clone(run.lease())).collect();
        // The clock can show the loss before the release, and the release can show it too.
        let is_lost = || leases.iter().any(|lease| lease.is_lost());
        let was_lost = is_lost();
        let report =
            if result.is_ok() { || Report::done(Answer::default()) } else { Report::unknown };
        self.release(held, report).await;
        match result {
            Ok(_) if was_lost || is_lost() => Err(LockError::Lost),
            Ok(output) => Ok(output),
            Err(Interrupted::Stopped) => Err(LockError::Stopped),
            Err(Interrupted::Panic(panic)) => resume_unwind(panic),
        }
    }

    /// Adds each lock to `held`. The context of each is inside that of the one before.
    async fn take(
        &self,
        ids: &[RecordId],
        caller: Option<&Context>,
        held: &mut Vec<Run>,
    ) -> Result<(), LockError> {
        if ids.iter().any(|id| caller.is_some_and(|caller| caller.holds_lock(*id))) {
            let fix = "is locked by the caller already: take the lock once, and use `run_pair` for \
                       two users who may be the same";
            return Err(misconfigured("user", fix));
        }
        for &id in ids {
            let attempt = held.last().map(Run::context).or(caller).cloned();
            let run = match attempt.as_ref().and_then(|attempt| Run::retake_lock(attempt, id)) {
                Some(run) => unused(run),
                None => self.claim(id, attempt).await?,
            };
            held.push(run);
        }
        Ok(())
    }

    fn claim(&self, id: RecordId, attempt: Option<Context>) -> Detachable<Result<Run, LockError>> {
        let engine = Arc::clone(&self.0.engine);
        Detachable::new("lock", &self.0.engine.shared.tasks, move |caller| async move {
            caller.trace.identified(id);
            let (subject, outer) = (Subject::new(id), Outer::default().joining(attempt));
            let mut claimant =
                Claimant { engine: &engine, subject, reconciler: None, caller: &caller, outer };
            let claimed = claimant.claim(&mut || {}).await.map(unused).map_err(refusal);
            caller.trace.decided(claimed.as_ref().map_or_else(LockError::decision, |_| "run"));
            claimed
        })
    }

    /// In a task, so that a caller who leaves meanwhile does not keep the user out for a lease.
    async fn release(&self, held: Vec<Run>, report: fn() -> Report) {
        if !held.is_empty() {
            let release = async move {
                for run in held.into_iter().rev() {
                    run.finish(report()).await;
                }
            };
            let _ = self.0.engine.shared.tasks.shield(release).await;
        }
    }
}

/// If the caller leaves before the work begins, the lock is released with no cooldown.
fn unused(mut run: Run) -> Run {
    run.set_lock_used(false);
    run
}

fn misconfigured(setting: &'static str, fix: &'static str) -> LockError {
    LockError::Misconfigured(ConfigError::new(setting, fix))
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

impl fmt::Debug for LockLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockLayer").field("name", &self.0.name).finish_non_exhaustive()
    }
}
