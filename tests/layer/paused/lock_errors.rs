//! What a handler's `LockError` means for its client and its key.

use axum::Router;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use tokio::time::sleep;
use tower_once::store::MemoryStore;
use tower_once::{Attempt, JobError, Jobs, LockError, LockLayer, OnceBuilder};

use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, Reply, SECOND, keyed, once, users};

/// What a handler does before it asks for the lock that is held.
#[derive(Clone, Copy, Debug)]
enum Before {
    Nothing,
    LockedWork,
    DownstreamId,
    EffectBegins,
}

/// Sends a transfer while its user's lock is held, and again once it is free. Also counts the
/// transfers.
async fn refused_and_retried(
    once: OnceBuilder<MemoryStore>,
    before: Before,
    answer: impl Fn(LockError) -> Response + Clone + Send + Sync + 'static,
) -> (Reply, Reply, usize) {
    let lock = LockLayer::builder(MemoryStore::new(), users()).build().unwrap();
    let (inner, transfers) = (lock.clone(), Handler::default());
    let counted = transfers.clone();
    let transfer = async move |attempt: Attempt| {
        match before {
            Before::Nothing => {}
            Before::LockedWork => inner.run("bob", async |_| ()).await.unwrap(),
            Before::DownstreamId => drop(attempt.downstream_id()),
            Before::EffectBegins => attempt.effect_begins(),
        }
        let moved = inner.run("ann", async |_| counted.count(None)).await;
        moved.map_or_else(answer, |_| "moved".into_response())
    };
    let app = Router::new().fallback(transfer).layer(once.build().unwrap());
    let refused = lock.run("ann", |_| keyed().spawn(&app)).await.unwrap().unwrap();
    (refused, keyed().send(&app).await, transfers.runs())
}

#[tokio::test]
async fn a_handlers_own_word_for_busy_frees_the_key_unless_it_had_acted() {
    for (status, after_acting) in [
        (409, "409 held again"),
        (422, "422 held again"),
        (423, "500 in-doubt"),
        (429, "500 in-doubt"),
        (503, "500 in-doubt"),
    ] {
        let answer = move |_| (StatusCode::from_u16(status).unwrap(), "held").into_response();
        let (refused, retry, transfers) =
            refused_and_retried(once(), Before::Nothing, answer).await;
        assert_eq!(refused, &*format!("{status} held"));
        assert_eq!((&*retry.summary(), transfers), ("200 moved", 1), "{status}");
        for before in [Before::LockedWork, Before::DownstreamId, Before::EffectBegins] {
            let (_, retry, transfers) = refused_and_retried(once(), before, answer).await;
            assert_eq!((&*retry.summary(), transfers), (after_acting, 0), "{status} {before:?}");
        }
    }
}

#[tokio::test]
async fn a_success_after_a_busy_lock_is_stored() {
    let queued = |_| (StatusCode::ACCEPTED, "queued").into_response();
    let (_, retry, transfers) = refused_and_retried(once(), Before::Nothing, queued).await;
    assert_eq!((&*retry.summary(), transfers), ("202 queued again", 0));
}

#[tokio::test]
async fn as_a_response_it_invites_a_retry_only_if_the_handler_had_not_acted() {
    let answer = LockError::into_response;
    let (refused, retry, transfers) = refused_and_retried(once(), Before::Nothing, answer).await;
    assert_eq!((&*refused.summary(), &refused.headers["retry-after"]), ("409 busy", &1.into()));
    assert_eq!((&*retry.summary(), transfers), ("200 moved", 1));
    for before in [Before::LockedWork, Before::DownstreamId, Before::EffectBegins] {
        let (refused, retry, transfers) = refused_and_retried(once(), before, answer).await;
        assert_eq!(refused, "500 in-doubt", "{before:?}");
        assert_eq!((&*retry.summary(), transfers), ("500 in-doubt", 0), "{before:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_error_goes_through_on_reject_and_frees_the_key_only_if_no_work_began() {
    for (trouble, code, is_freed) in [
        ("cooldown", "cooling-down", true),
        ("down", "store-unavailable", true),
        ("lost", "in-doubt", false),
        ("stopped", "in-doubt", false),
    ] {
        let (store, works) = (Faulty::memory(), Handler::default());
        let lock = LockLayer::builder(store.clone(), users()).cooldown(10 * SECOND);
        let lock = lock.max_run(100 * SECOND).build().unwrap();
        match trouble {
            "cooldown" => lock.run("ann", async |_| ()).await.unwrap(),
            "down" => store.set(Fault::Down),
            _ => {}
        }
        let (faulty, counted) = (store.clone(), works.clone());
        let work = async move |_| {
            counted.count(None);
            faulty.set_down(trouble == "lost");
            sleep(if trouble == "stopped" { 200 } else { 60 } * SECOND).await;
        };
        let once = once().on_reject(|rejection, _| {
            http::Response::builder().status(418).body(rejection.code().into()).ok()
        });
        let app = Router::new().fallback(async move || lock.run("ann", work).await);
        let app = app.layer(once.build().unwrap());

        let page = keyed().send(&app).await;
        assert_eq!((page.status.as_u16(), &page.body[..]), (418, code.as_bytes()), "{trouble}");
        store.set(Fault::None);
        sleep(100 * SECOND).await;
        let retry = keyed().send(&app).await;
        assert_eq!((retry.status == 200, works.runs()), (is_freed, 1), "{trouble}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_lease_is_an_error_and_leaves_a_job_in_doubt() {
    let (store, works) = (Faulty::memory(), Handler::default());
    let lock = LockLayer::builder(store.clone(), users()).build().unwrap();
    let outage = async |seconds: u32| {
        store.set(Fault::Down);
        sleep(seconds * SECOND).await;
        store.set(Fault::None);
    };
    lock.run("ann", |_| outage(15)).await.unwrap();
    let lost = lock.run_pair("ann", "bob", |_| outage(31)).await.unwrap_err();
    assert!(matches!(lost, LockError::Lost) && !lost.should_requeue(), "{lost:?}");

    let jobs = Jobs::builder(MemoryStore::new()).build().unwrap();
    for _ in 0..2 {
        let (lock, store, works) = (lock.clone(), store.clone(), works.clone());
        let debit = async move |_| {
            works.count(None);
            store.set(Fault::Down);
            sleep(31 * SECOND).await;
            store.set(Fault::None);
        };
        let job = async move |_| lock.run("eve", debit).await.map_err(LockError::into_failure);
        let ended = jobs.run("debits", "m1", job).await;
        assert!(matches!(ended, Err(JobError::InDoubt { .. })), "{ended:?}");
    }
    assert_eq!(works.runs(), 1);
}
