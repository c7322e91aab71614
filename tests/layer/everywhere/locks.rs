//! The per-user lock.

mod overlap;

use std::time::Duration;

use axum::Router;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower_once::LockBuilder;

use crate::kit::{Handler, SECOND, Stores, count, keyed, order};

fn locked(handler: &Handler, lock: LockBuilder) -> Router {
    handler.router().layer(lock.build().unwrap())
}

pub async fn no_two_handlers_of_one_user_overlap(stores: Stores) {
    let runs = Handler::default();
    let handler = overlap::counting_overlaps(&runs);
    let lock = |instance| stores.lock(instance).wait(100 * SECOND).build().unwrap();
    let apps = [0, 1].map(|instance| handler.clone().layer(lock(instance)));
    let replies = order().copies(200, &apps).join_all().await;
    assert_eq!((count(&replies, "200 beside 0"), runs.runs()), (200, 200));
}

pub async fn a_lock_is_renewed_while_held(stores: Stores) {
    let (handler, lease) = (Handler::default(), 3 * SECOND / 2);
    let apps = [0, 1].map(|instance| locked(&handler, stores.lock(instance).lease(lease)));
    let holder = order().doing("hold").spawn(&apps[0]);
    handler.has_started(1).await;
    let end = Instant::now() + 2 * lease;
    while Instant::now() < end {
        assert_eq!(order().json("{}").to("PUT", "/other").send(&apps[1]).await, "409 busy");
        sleep(lease / 5).await;
    }
    assert_eq!(order().user("bob").send(&apps[1]).await, "201 run 2");
    assert_eq!(order().send(&locked(&handler, stores.lock(1).name("deposit"))).await, "201 run 3");
    handler.release();
    assert_eq!(holder.await.unwrap(), "201 run 1");
    assert_eq!(order().send(&apps[1]).await, "201 run 4");
}

pub async fn the_cooldown_follows_the_lock_with_no_gap(stores: Stores) {
    let handler = Handler::default();
    let lock = |instance| stores.lock(instance).wait(60 * SECOND).cooldown(300 * SECOND);
    let apps = [0, 1].map(|instance| locked(&handler, lock(instance)));
    assert_eq!(order().doing("422").send(&apps[0]).await, "422 run 1");

    let replies = order().copies(50, &apps).join_all().await;
    assert_eq!((count(&replies, "201 run 2"), count(&replies, "429 cooling-down")), (1, 49));
    let retry_after = order().send(&apps[1]).await.headers["retry-after"].to_str().unwrap().parse();
    assert!((240..=300).contains(&retry_after.unwrap()));
    assert_eq!(handler.runs(), 2);
}

pub async fn aborted_requests_leave_no_lock_behind(stores: Stores) {
    let handler = Handler::default();
    let lock = stores.lock(0).wait(SECOND).lease(600 * SECOND).build().unwrap();
    let counted = handler.clone();
    let slow = move || async move {
        counted.count(None);
        sleep(Duration::from_millis(2)).await;
    };
    let app = Router::new().fallback(slow).layer(lock.clone());
    let mut random = StdRng::seed_from_u64(4);
    for _ in 0..100 {
        let request = order().spawn(&app);
        sleep(Duration::from_micros(random.random_range(0..3000))).await;
        request.abort();
        let _ = request.await;
    }
    lock.drain().await;
    assert!(handler.runs() > 0);
    assert_eq!(order().send(&locked(&handler, stores.lock(1))).await.status, 201);
}

pub async fn a_replay_skips_the_lock_and_its_refusal_spends_no_key(stores: Stores) {
    let handler = Handler::default();
    let app = locked(&handler, stores.lock(0)).layer(stores.once(0).build().unwrap());
    assert_eq!(keyed().send(&app).await, "201 run 1");
    let holder = order().key("second").doing("hold").spawn(&app);
    handler.has_started(2).await;
    assert_eq!(handler.attempt(2).key(), Some("second"));

    assert_eq!(keyed().send(&app).await, "201 run 1 again");
    assert_eq!(order().key("third").send(&app).await, "409 busy");
    handler.release();
    assert_eq!(holder.await.unwrap(), "201 run 2");
    assert_eq!(order().key("third").send(&app).await, "201 run 3");
}
