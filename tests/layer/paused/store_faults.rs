//! A store that is down, frozen, full, late or repeats itself.

use axum::Router;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};
use tower_once::store::MemoryStore;
use tower_once::{OnStoreError, OnceBuilder, OnceLayer, Resolution};

use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, SECOND, count, keyed, order, users};

struct Shop {
    store: Faulty,
    handler: Handler,
    layer: OnceLayer,
    app: Router,
}

fn shop(settings: impl FnOnce(OnceBuilder<Faulty>) -> OnceBuilder<Faulty>) -> Shop {
    let (store, handler) = (Faulty::memory(), Handler::default());
    let layer = settings(OnceLayer::builder(store.clone(), users())).build().unwrap();
    Shop { app: handler.router().layer(layer.clone()), store, handler, layer }
}

#[tokio::test]
async fn a_first_request_costs_two_calls_a_replay_one_and_neither_a_task() {
    let Shop { store, app, .. } = shop(|layer| layer);
    order().key("starts the sweeper and the watchdog").send(&app).await;
    store.calls();
    let tasks = Handle::current().metrics().num_alive_tasks();
    for submit in [keyed(), order()] {
        submit.send(&app).await;
        assert_eq!(store.calls(), ["insert", "swap"]);
        submit.send(&app).await;
        assert_eq!(store.calls(), ["insert"]);
    }
    assert_eq!(Handle::current().metrics().num_alive_tasks(), tasks);
}

#[tokio::test(start_paused = true)]
async fn renewals_come_every_third_of_the_lease_and_end_with_the_run() {
    let Shop { store, handler, app, .. } = shop(|layer| layer);
    let run = keyed().doing("hold").spawn(&app);
    sleep(95 * SECOND).await;
    assert_eq!(store.calls().len(), 1 + 9);
    handler.release();
    run.await.unwrap();
    sleep(95 * SECOND).await;
    assert_eq!(store.calls(), ["swap"]);
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_reply_is_lost_or_late_is_withdrawn() {
    for fault in [Fault::LoseReply, Fault::Delay(2 * SECOND), Fault::Delay(200 * SECOND)] {
        for after_a_failure in [false, true] {
            let Shop { store, handler, app, .. } = shop(|layer| layer);
            if after_a_failure {
                keyed().doing("400").send(&app).await;
            }
            store.set(fault);
            let refusal = keyed().send(&app).await;
            assert_eq!(refusal, "503 store-unavailable");
            assert_eq!(refusal.headers["retry-after"], "1");
            sleep(250 * SECOND).await;
            assert_eq!(keyed().send(&app).await.status, 201);
            assert_eq!(handler.runs(), 1 + usize::from(after_a_failure));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_meets_its_own_write_carries_on() {
    for fault in [Fault::Repeat, Fault::LoseReply, Fault::Delay(3 * SECOND)] {
        let Shop { store, handler, layer, app } = shop(|layer| layer);
        store.set(Fault::Repeat);
        let run = keyed().doing("hold").spawn(&app);
        handler.has_started(1).await;
        store.set(fault);
        sleep(95 * SECOND).await;
        assert_eq!(keyed().send(&app).await, "409 in-flight");

        store.set(fault);
        handler.release();
        assert_eq!(run.await.unwrap(), "201 run 1");
        layer.drain().await;
        assert_eq!(keyed().send(&app).await, "201 run 1 again");
        assert!(!handler.attempt(1).is_lease_lost());
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_while_its_claim_is_on_the_way_still_gets_its_run() {
    let Shop { store, handler, layer, app } = shop(|layer| layer);
    store.set(Fault::Delay(SECOND / 2));
    let request = keyed().spawn(&app);
    sleep(SECOND / 4).await;
    request.abort();
    assert!(request.await.unwrap_err().is_cancelled());
    layer.drain().await;
    assert_eq!(handler.runs(), 1);
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[tokio::test(start_paused = true)]
async fn a_settle_that_fails_is_retried_and_the_client_gets_the_real_response() {
    let Shop { store, handler, layer, app } = shop(|layer| layer);
    let run = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;
    store.set(Fault::Down);
    sleep(60 * SECOND).await;
    assert!(handler.attempt(1).is_lease_lost());
    handler.release();
    assert_eq!(run.await.unwrap(), "201 run 1");
    sleep(60 * SECOND).await;
    store.set(Fault::None);
    layer.drain().await;
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[tokio::test(start_paused = true)]
async fn retries_end_and_leave_the_record_in_doubt() {
    let Shop { store, handler, layer, app } = shop(|layer| layer);
    let run = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;
    store.set(Fault::Frozen);
    handler.release();
    assert_eq!(run.await.unwrap(), "201 run 1");
    tokio::time::timeout(305 * SECOND, layer.drain()).await.unwrap();
    store.set(Fault::None);
    assert_eq!(keyed().send(&app).await, "500 in-doubt");
    assert_eq!(handler.runs(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_store_refuses_in_time_and_nothing_piles_up() {
    let Shop { store, handler, layer, app } = shop(|layer| layer.max_detached(10));
    store.set(Fault::Frozen);
    let start = Instant::now();
    let replies = order().copies(100, std::slice::from_ref(&app)).join_all().await;
    assert_eq!((count(&replies, "503 store-unavailable"), start.elapsed()), (100, SECOND));
    for key in 0..1000 {
        assert_eq!(order().key(key.to_string()).send(&app).await, "503 store-unavailable");
    }
    assert_eq!(start.elapsed(), 10 * SECOND, "at the cap, requests are refused at once");
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 10);

    store.set(Fault::None);
    layer.drain().await;
    assert_eq!(handler.runs(), 0);
    assert_eq!(order().key("0").send(&app).await, "201 run 1");
}

#[tokio::test(start_paused = true)]
async fn at_the_cap_of_detached_runs_new_work_is_refused_before_claiming() {
    let Shop { store, handler, layer, app } = shop(|layer| layer.max_detached(2));
    for run in 1..=2 {
        let request = order().key(run.to_string()).doing("hold").spawn(&app);
        handler.has_started(run).await;
        request.abort();
        assert!(request.await.is_err());
    }
    store.calls();
    assert_eq!(keyed().send(&app).await, "503 store-unavailable");
    assert!(store.calls().is_empty());
    handler.release();
    layer.to_builder().build().unwrap().drain().await;
    assert_eq!(keyed().send(&app).await, "201 run 3");
}

#[tokio::test]
async fn bypass_runs_unprotected_only_while_the_store_fails() {
    let Shop { store, handler, app, .. } = shop(|layer| layer.on_store_error(OnStoreError::Bypass));
    store.set(Fault::Down);
    assert_eq!(keyed().send(&app).await, "201 run 1");
    assert_eq!(keyed().send(&app).await, "201 run 2");
    store.set(Fault::None);
    assert_eq!(keyed().send(&app).await, "201 run 3");
    assert_eq!(keyed().send(&app).await, "201 run 3 again");
    assert_eq!(handler.attempt(1).downstream_id(), handler.attempt(3).downstream_id());
}

#[tokio::test]
async fn a_full_store_refuses_new_work_and_replays_what_it_holds() {
    let handler = Handler::default();
    let app = handler.behind(OnceLayer::builder(MemoryStore::with_max_bytes(8192), users()));
    let send = async |key: usize| order().key(key.to_string()).send(&app).await;
    while send(handler.runs() + 1).await.status == 201 {}
    assert_eq!(send(0).await, "503 store-unavailable");
    assert!(handler.runs() > 10);
    for run in 1..=handler.runs() {
        assert_eq!(send(run).await, &*format!("201 run {run} again"));
    }
}

#[tokio::test]
async fn a_response_with_no_room_in_the_store_leaves_its_status() {
    let layer = OnceLayer::builder(MemoryStore::with_max_bytes(8192), users()).build().unwrap();
    let app = Router::new().fallback(|| async { vec![0; 10_000] }).layer(layer);
    assert_eq!(keyed().send(&app).await.body.len(), 10_000);
    assert_eq!(keyed().send(&app).await, "409 duplicate");
}

#[tokio::test(start_paused = true)]
async fn bypass_runs_no_duplicate_that_the_store_could_have_stopped() {
    let bypassing =
        |layer: OnceBuilder<_>| layer.on_store_error(OnStoreError::Bypass).max_detached(1);
    let Shop { store, handler, app, .. } = shop(bypassing);
    let first = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;

    // The insert finds the first run, and then the store goes down.
    store.set(Fault::Delay(SECOND / 2));
    let duplicate = keyed().spawn(&app);
    sleep(SECOND / 4).await;
    store.set(Fault::Down);
    assert_eq!(duplicate.await.unwrap(), "503 store-unavailable");

    store.set(Fault::None);
    first.abort();
    assert!(first.await.is_err());
    assert_eq!(keyed().send(&app).await, "503 store-unavailable");
    assert_eq!(handler.runs(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_success_is_recorded_although_an_operator_freed_it_too_early() {
    let Shop { store, handler, layer, app } = shop(|layer| layer);
    let run = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;
    store.set(Fault::Down);
    // The lease and the grace pass, and the handler outlasts both.
    sleep(61 * SECOND).await;
    store.set(Fault::None);
    layer.resolve(&handler.attempt(1).record_id(), Resolution::NoEffect).await.unwrap();
    handler.release();
    assert_eq!(run.await.unwrap(), "201 run 1");
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_withdrawals_calls_the_store_a_few_at_a_time() {
    let Shop { store, layer, app, .. } = shop(|layer| layer);
    store.set(Fault::Frozen);
    for request in Vec::from_iter((0..200).map(|key| order().key(key.to_string()).spawn(&app))) {
        assert_eq!(request.await.unwrap(), "503 store-unavailable");
    }
    sleep(SECOND / 2).await;
    assert_eq!(store.calls().len(), 200 + 16);
    tokio::time::timeout(305 * SECOND, layer.drain()).await.unwrap();
}
