//! The lock's timing, and its place among other layers.

use tokio::time::{Instant, sleep};
use tower_once::{LockBuilder, LockLayer};

use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, SECOND, Stores, keyed, once, order, users};

fn lock() -> LockBuilder {
    Stores::memory().lock(0)
}

#[tokio::test]
async fn an_uncontended_lock_costs_two_calls_and_a_read_none() {
    let store = Faulty::memory();
    let lock = LockLayer::builder(store.clone(), users()).wait(SECOND).build().unwrap();
    let app = Handler::default().router().layer(lock);
    assert_eq!(order().to("GET", "/").without("x-user").send(&app).await, "201 run 1");
    assert_eq!(order().without("x-user").send(&app).await, "401 scope-missing");
    assert_eq!(order().send(&app).await, "201 run 2");
    assert_eq!(store.calls(), ["insert", "swap"]);
}

#[tokio::test(start_paused = true)]
async fn the_cooldown_follows_what_may_be_a_success_with_a_true_retry_after() {
    for (ending, cools) in
        [("201", true), ("500", true), ("hang", true), ("402", false), ("200 failed", false)]
    {
        let handler = Handler::default();
        let app = handler.router().layer(lock().cooldown(30 * SECOND).build().unwrap());
        order().doing(ending).send(&app).await;
        if cools {
            for (elapsed, retry_after) in [(0, "30"), (10_500, "20"), (19_400, "1")] {
                sleep(elapsed * SECOND / 1000).await;
                let refusal = order().send(&app).await;
                assert_eq!(refusal, "429 cooling-down");
                assert_eq!(refusal.headers["retry-after"], retry_after);
            }
            sleep(SECOND / 10).await;
        }
        assert_eq!(order().send(&app).await, "201 run 2", "after {ending}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_enter_in_order_or_give_up_at_their_deadline() {
    let handler = Handler::default();
    let app = handler.router().layer(lock().wait(5 * SECOND).build().unwrap());
    let _holder = order().doing("hold").spawn(&app);
    handler.has_started(1).await;
    let start = Instant::now();
    assert_eq!(order().send(&app).await, "409 busy");
    assert_eq!(start.elapsed(), 5 * SECOND);

    let waiters = [2, 3, 4].map(|run| (run, order().spawn(&app)));
    sleep(SECOND).await;
    handler.release();
    for (run, waiter) in waiters {
        assert_eq!(waiter.await.unwrap(), &*format!("201 run {run}"));
    }
    assert_eq!(start.elapsed(), 6 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_is_cut_off_hears_so_first_and_cannot_release_the_next() {
    let (stores, handler, next) = (Stores::memory(), Handler::default(), Handler::default());
    let cut_off = Faulty::over(stores.handles[0].clone());
    let lock = LockLayer::builder(cut_off.clone(), users()).build().unwrap();
    let app = handler.router().layer(lock).layer(once().build().unwrap());
    let other = next.router().layer(stores.lock(1).build().unwrap());
    let holder = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;

    cut_off.set(Fault::Frozen);
    handler.attempt(1).lease_lost().await;
    assert_eq!(order().send(&other).await, "409 busy");
    sleep(SECOND).await;
    let _next = order().doing("hold").spawn(&other);
    next.has_started(1).await;
    cut_off.set(Fault::None);
    handler.release();
    assert_eq!(holder.await.unwrap(), "201 run 1");
    assert_eq!(order().send(&other).await, "409 busy");
}

#[tokio::test(start_paused = true)]
async fn the_outer_max_run_drops_the_handler_and_frees_the_lock() {
    let (handler, lock) = (Handler::default(), lock().build().unwrap());
    let app = handler.router().layer(lock.clone()).layer(once().max_run(SECOND).build().unwrap());
    let start = Instant::now();
    let refusal = keyed().doing("hang").send(&app).await;
    assert_eq!(refusal, "500 in-doubt");
    assert_eq!(refusal.record_id(), handler.attempt(1).record_id());
    lock.drain().await;
    assert_eq!(order().send(&app).await, "201 run 2");
    assert_eq!(start.elapsed(), SECOND);
}

#[tokio::test]
async fn a_panic_frees_the_lock() {
    let app = Handler::default().router().layer(lock().build().unwrap());
    assert!(order().doing("panic").spawn(&app).await.unwrap_err().is_panic());
    assert_eq!(order().send(&app).await, "201 run 2");
}

#[tokio::test(start_paused = true)]
async fn a_lock_that_took_its_whole_lease_to_get_is_not_used() {
    let (store, handler) = (Faulty::memory(), Handler::default());
    let lock = LockLayer::builder(store.clone(), users()).lease(SECOND / 2).build().unwrap();
    store.set(Fault::Delay(SECOND / 2));
    assert_eq!(order().send(&handler.router().layer(lock)).await, "503 store-unavailable");
    assert_eq!(handler.runs(), 0);
}

#[tokio::test]
async fn locks_nest_only_under_different_names() {
    let (handler, lock) = (Handler::default(), lock().build().unwrap());
    let app = handler.router().layer(lock.clone());
    assert_eq!(order().send(&app.clone().layer(lock.clone())).await, "500 misconfigured");
    assert_eq!(
        order().send(&app.layer(lock.to_builder().name("outer").build().unwrap())).await,
        "201 run 1"
    );
}

#[tokio::test]
async fn on_reject_and_skip_work_on_the_lock() {
    let lock = lock()
        .cooldown(60 * SECOND)
        .skip(|head| head.uri.path() == "/quote")
        .on_reject(|rejection, _| Some(http::Response::new(rejection.code().into())));
    let app =
        Handler::default().router().layer(lock.build().unwrap()).layer(once().build().unwrap());
    assert_eq!(keyed().send(&app).await, "201 run 1");
    for _ in 0..2 {
        let page = order().key("next").send(&app).await;
        assert_eq!((page.status.as_u16(), &page.body[..]), (200, &b"cooling-down"[..]));
        assert!(!page.headers.contains_key("idempotent-replayed"), "the refusal spent the key");
    }
    assert_eq!(order().to("POST", "/quote").send(&app).await, "201 run 2");
}

#[tokio::test(start_paused = true)]
async fn a_cooldown_is_no_record_in_doubt() {
    let (stores, handler) = (Stores::memory(), Handler::default());
    let lock = stores.lock(0).max_run(SECOND).cooldown(30 * SECOND).build().unwrap();
    let id = order().doing("hang").send(&handler.router().layer(lock)).await.record_id();
    let record = stores.once(0).build().unwrap().inspect(&id).await.unwrap();
    assert_eq!(record.state, tower_once::RecordState::Done);
}
