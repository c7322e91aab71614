//! A lock that is taken inside a transaction lasts until its end.

use std::future::pending;

use axum::{Router, routing};
use tokio::sync::oneshot;
use tower_once::store::MemoryStore;
use tower_once::{Attempt, LockBuilder, LockError, LockLayer, OnceLayer, Scope};

use super::SqlStore;
use super::ledger::{Job, Ledger, book};
use crate::support::{AMPLE, post};

mod test {
    use super::Ledger;

    scenario!(the_lock_outlasts_the_commit);
    scenario!(a_handlers_lock_outlasts_the_commit);
    scenario!(a_dropped_lock_outlasts_the_commit);
    scenario!(only_a_commit_starts_the_cooldown);
}

fn lock() -> LockBuilder {
    LockLayer::builder(MemoryStore::new(), Scope::header("x-user")).lease(AMPLE)
}

/// Asks from a task of its own, as another worker would.
async fn is_busy(lock: &LockLayer) -> bool {
    let lock = lock.clone();
    let taken = tokio::spawn(async move { lock.run(42, async |_| ()).await });
    matches!(taken.await.unwrap(), Err(LockError::Busy))
}

async fn the_lock_outlasts_the_commit(ledger: Ledger) {
    let lock = lock().build().unwrap();
    let inner = lock.clone();
    let job = async move |_| -> Job {
        inner.run(42, async |attempt| book(&attempt).await).await??;
        assert!(is_busy(&inner).await);
        // The job can take it again, though it is kept for the commit.
        inner.run_pair(7, 42, async |attempt| book(&attempt).await).await??;
        assert!(is_busy(&inner).await);
        Ok(())
    };
    ledger.jobs.try_run("bookings", "m1", job).await.unwrap();
    assert_eq!(lock.run_pair(7, 42, |_| ledger.rows()).await.unwrap(), 2);
}

async fn a_handlers_lock_outlasts_the_commit(ledger: Ledger) {
    let lock = lock().build().unwrap();
    let inner = lock.clone();
    let handler = async move |attempt: Attempt| {
        inner.run(42, |_| book(&attempt)).await.unwrap().unwrap();
        assert!(is_busy(&inner).await);
    };
    let once = OnceLayer::builder(SqlStore::new(ledger.observer.clone()), Scope::shared());
    let once = once.store_timeout(AMPLE).transactional().build().unwrap();
    let app = Router::new().route("/", routing::post(handler)).layer(once);
    assert_eq!(post(&app, &[("idempotency-key", "k")]).await, "200");
    assert_eq!(lock.run(42, |_| ledger.rows()).await.unwrap(), 1);
}

async fn a_dropped_lock_outlasts_the_commit(ledger: Ledger) {
    let lock = lock().build().unwrap();
    let inner = lock.clone();
    let job = async move |_| -> Job {
        let (booked, has_booked) = oneshot::channel();
        let work = async |attempt: Attempt| {
            booked.send(book(&attempt).await).unwrap();
            pending::<()>().await;
        };
        tokio::select! {
            _ = inner.run(42, work) => panic!("the work ended"),
            result = has_booked => result??,
        }
        let _ = tokio::time::timeout(AMPLE / 600, inner.drain()).await;
        assert!(is_busy(&inner).await);
        Ok(())
    };
    ledger.jobs.try_run("bookings", "m1", job).await.unwrap();
    lock.drain().await;
    assert_eq!(lock.run(42, |_| ledger.rows()).await.unwrap(), 1);
}

async fn only_a_commit_starts_the_cooldown(ledger: Ledger) {
    let lock = lock().cooldown(10 * AMPLE).build().unwrap();
    let deliver = |succeeds: bool| {
        let lock = lock.clone();
        ledger.jobs.try_run("bookings", "m1", async move |_| -> Job {
            lock.run(42, async |attempt| book(&attempt).await).await??;
            if succeeds { Ok(()) } else { Err("declined".into()) }
        })
    };
    deliver(false).await.unwrap_err();
    deliver(true).await.unwrap();
    assert!(matches!(lock.run(42, async |_| ()).await, Err(LockError::CoolingDown { .. })));
    assert_eq!(ledger.rows().await, 1);
}
