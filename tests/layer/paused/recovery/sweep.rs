//! Doubts whose clients never come back.

use tokio::task::JoinSet;
use tokio::time::sleep;
use tower_once::store::MemoryStore;

use super::{DAY, GRACE, Lookup, MOMENT, Says, listed, on};
use crate::kit::{Handler, SECOND, keyed, order};

#[tokio::test(start_paused = true)]
async fn a_sweep_settles_what_it_can_and_counts_the_rest() {
    let (handler, lookup) = (Handler::default(), Lookup::saying(Says::NoEffect));
    let once = lookup.on(on(&MemoryStore::new())).build().unwrap();
    let app = handler.router().layer(once.clone());
    order().key("old").doing("500").send(&app).await;
    sleep(GRACE).await;
    order().key("new").doing("500").send(&app).await;

    let first = once.sweep().await.unwrap();
    assert_eq!((first.found, first.no_effect, first.done, first.left), (2, 1, 0, 1));
    lookup.say(Says::Done, 0);
    sleep(SECOND).await;
    let second = once.sweep().await.unwrap();
    assert_eq!((second.found, second.done, second.left), (1, 1, 0));
    assert_eq!(order().key("old").send(&app).await, "201 run 3");
    assert_eq!(order().key("new").send(&app).await, "200 found again");
}

#[tokio::test(start_paused = true)]
async fn a_sweep_makes_a_bounded_number_of_calls_at_a_time() {
    let (handler, lookup) = (Handler::default(), Lookup::saying(Says::Done));
    lookup.say(Says::Done, 1);
    let once = lookup.on(on(&MemoryStore::new())).build().unwrap();
    for key in 0..100 {
        order().key(key.to_string()).doing("500").send(&handler.router().layer(once.clone())).await;
    }
    let sweep = tokio::spawn(async move { once.sweep().await.unwrap() });
    sleep(SECOND / 2).await;
    assert_eq!(lookup.calls(), 16);
    assert_eq!((sweep.await.unwrap().done, lookup.calls()), (100, 100));
}

#[tokio::test(start_paused = true)]
async fn a_sweep_with_no_reconciler_reports_age_and_expiry() {
    let once = on(&MemoryStore::new()).doubt_retention(DAY / 24).build().unwrap();
    keyed().doing("500").send(&Handler::default().router().layer(once.clone())).await;
    sleep(50 * 60 * SECOND).await;
    let counts = once.sweep().await.unwrap();
    assert_eq!((counts.left, counts.expiring, counts.oldest), (1, 0, 50 * 60 * SECOND));
    sleep(5 * 60 * SECOND).await;
    assert_eq!(once.sweep().await.unwrap().expiring, 1);
}

#[tokio::test(start_paused = true)]
async fn instances_take_turns_and_another_carries_on_when_one_stops() {
    let (store, handler, every) = (MemoryStore::new(), Handler::default(), 100 * SECOND);
    let lookup = Lookup::saying(Says::CannotTell);
    let once = lookup.on(on(&store)).grace(SECOND).build().unwrap();
    keyed().doing("500").send(&handler.router().layer(once.clone())).await;

    let first = tokio::spawn(once.sweep_every(every));
    let mut others = JoinSet::new();
    for _ in 0..3 {
        sleep(20 * SECOND).await;
        others.spawn(lookup.on(on(&store)).build().unwrap().sweep_every(every));
    }
    sleep(4 * every).await;
    assert_eq!(lookup.calls(), 5);
    first.abort();
    lookup.say(Says::Done, 0);
    sleep(every + MOMENT).await;
    assert!(listed(&once).await.is_empty());
}
