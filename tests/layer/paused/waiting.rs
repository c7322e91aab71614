//! Duplicates that wait for the first.

use std::slice;

use tokio::time::{Instant, sleep};
use tower_once::OnceLayer;

use crate::faulty::Faulty;
use crate::kit::{Handler, SECOND, Stores, count, keyed, once, order, users};

#[tokio::test(start_paused = true)]
async fn ten_thousand_waiters_cost_the_store_what_one_does_and_wake_at_the_settle() {
    let mut calls = Vec::new();
    for waiters in [1, 10_000] {
        let (store, handler) = (Faulty::memory(), Handler::default());
        let app = handler.behind(OnceLayer::builder(store.clone(), users()));
        let copies = order().doing("hold").copies(1 + waiters, &[app]);
        sleep(5 * SECOND).await;
        handler.release();
        let settled = Instant::now();
        assert_eq!(count(&copies.join_all().await, "201 run 1 again"), waiters);
        assert!(settled.elapsed().is_zero());
        assert_eq!(handler.runs(), 1);
        calls.push(store.calls().len());
    }
    assert_eq!(calls[0], calls[1]);
}

#[tokio::test(start_paused = true)]
async fn a_settle_on_another_instance_is_seen_at_the_next_poll() {
    let (stores, handler) = (Stores::memory(), Handler::default());
    let _first = order().doing("hold").spawn(&handler.behind(stores.once(0)));
    handler.has_started(1).await;
    let waiter = order().spawn(&handler.behind(stores.once(1)));
    sleep(5 * SECOND).await;
    handler.release();
    let settled = Instant::now();
    assert_eq!(waiter.await.unwrap(), "201 run 1 again");
    assert!(settled.elapsed() <= SECOND / 10);
}

#[tokio::test(start_paused = true)]
async fn the_wait_ends_in_flight() {
    let handler = Handler::default();
    let app = handler.behind(once());
    let _first = order().doing("hold").spawn(&app);
    handler.has_started(1).await;
    let start = Instant::now();
    assert_eq!(count(&order().copies(50, &[app]).join_all().await, "409 in-flight"), 50);
    assert_eq!((start.elapsed(), handler.runs()), (10 * SECOND, 1));
}

#[tokio::test(start_paused = true)]
async fn after_a_failure_one_waiter_runs_for_the_rest() {
    let handler = Handler::default();
    let app = handler.behind(once());
    let first = order().doing("hold 429").spawn(&app);
    handler.has_started(1).await;
    let waiters = order().copies(50, &[app]);
    sleep(SECOND).await;
    handler.release();
    assert_eq!(first.await.unwrap(), "429 run 1");
    let replies = waiters.join_all().await;
    assert_eq!((count(&replies, "201 run 2"), count(&replies, "201 run 2 again")), (1, 49));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_leaves_never_runs() {
    let handler = Handler::default();
    let app = handler.behind(once());
    let _first = order().doing("hold 429").spawn(&app);
    handler.has_started(1).await;
    let waiters = order().copies(3, &[app]);
    sleep(SECOND).await;
    drop(waiters);
    sleep(SECOND).await;
    handler.release();
    sleep(60 * SECOND).await;
    assert_eq!(handler.runs(), 1);
}

#[tokio::test(start_paused = true)]
async fn past_the_cap_or_with_another_payload_nobody_waits() {
    let handler = Handler::default();
    let app = handler.behind(once().wait(60 * SECOND).max_waiters(3));
    let admitted = keyed().doing("hold").copies(4, slice::from_ref(&app));
    sleep(SECOND).await;
    let start = Instant::now();
    assert_eq!(keyed().send(&app).await, "409 in-flight");
    assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");
    assert_eq!(order().key("other").send(&app).await, "201 run 2");
    assert!(start.elapsed().is_zero());
    handler.release();
    assert_eq!(count(&admitted.join_all().await, "201 run 1 again"), 3);
}
