//! What a handler says of its own effects.

use axum::Router;
use axum::extract::Request;
use tower_once::store::MemoryStore;
use tower_once::{Attempt, LockLayer, Outcome};

use crate::kit::{Handler, SECOND, keyed, once, order, users};

fn with_effect(handler: &Handler) -> Router {
    let handler = handler.clone();
    Router::new().fallback(async move |attempt: Attempt, request: Request| {
        attempt.effect_begins();
        handler.handle(request).await
    })
}

#[tokio::test]
async fn after_an_effect_begins_only_a_stated_failure_frees_the_key() {
    for (orders, retry) in [
        ("400", "500 in-doubt"),
        ("404", "500 in-doubt"),
        ("429", "500 in-doubt"),
        ("503", "500 in-doubt"),
        ("402", "402 run 1 again"),
        ("201", "201 run 1 again"),
        ("503 failed", "201 run 2"),
    ] {
        for has_lock in [false, true] {
            let mut app = with_effect(&Handler::default());
            if has_lock {
                app = app.layer(LockLayer::builder(MemoryStore::new(), users()).build().unwrap());
            }
            let app = app.layer(once().build().unwrap());
            keyed().doing(orders).send(&app).await;
            assert_eq!(keyed().send(&app).await, retry, "after {orders}");
        }
    }
}

#[tokio::test]
async fn a_status_after_the_downstream_id_frees_the_key_only_for_the_same_payload() {
    for (orders, changed) in
        [("404", "422 key-reused"), ("429", "422 key-reused"), ("404 failed", "201 run 2")]
    {
        let handler = Handler::default();
        let app = Router::new().fallback(async move |attempt: Attempt, request: Request| {
            attempt.downstream_id();
            handler.handle(request).await
        });
        let app = app.layer(once().build().unwrap());
        keyed().doing(orders).send(&app).await;
        assert_eq!(keyed().json("{}").send(&app).await, changed, "after {orders}");

        keyed().key("same").doing(orders).send(&app).await;
        assert!(keyed().key("same").send(&app).await.summary().starts_with("201"));
    }
}

#[tokio::test]
async fn a_classifier_judges_a_status_so_it_frees_nothing_after_an_effect() {
    let layer = once().classify(|_| Some(Outcome::Failed)).build().unwrap();
    let app = with_effect(&Handler::default()).layer(layer);
    assert_eq!(keyed().doing("502").send(&app).await, "502 run 1");
    assert_eq!(keyed().send(&app).await, "500 in-doubt");
}

#[tokio::test]
async fn a_relayed_grpc_refusal_after_an_effect_is_in_doubt() {
    for (has_effect, runs) in [(false, 2), (true, 1)] {
        let handler = Handler::default();
        let counted = handler.clone();
        let relay = async move |attempt: Attempt| {
            if has_effect {
                attempt.effect_begins();
            }
            counted.count(None);
            [("content-type", "application/grpc"), ("grpc-status", "8")]
        };
        let app = Router::new().fallback(relay).layer(once().build().unwrap());
        for _ in 0..2 {
            keyed().send(&app).await;
        }
        assert_eq!(handler.runs(), runs);
    }
}

#[tokio::test]
async fn a_failure_after_an_effect_starts_the_cooldown() {
    let lock = LockLayer::builder(MemoryStore::new(), users()).cooldown(60 * SECOND);
    let app = with_effect(&Handler::default()).layer(lock.build().unwrap());
    assert_eq!(order().doing("429").send(&app).await, "429 run 1");
    assert_eq!(order().send(&app).await, "429 cooling-down");
}

#[tokio::test]
async fn under_a_lock_alone_the_downstream_id_follows_the_key() {
    let handler = Handler::default();
    let app =
        handler.router().layer(LockLayer::builder(MemoryStore::new(), users()).build().unwrap());
    let others = [
        order().key("other"),
        keyed().user("bob"),
        keyed().to("POST", "/refunds"),
        order(),
        order(),
    ];
    for submit in [keyed(), order().key("\"k\"")].iter().chain(&others) {
        assert_eq!(submit.send(&app).await.status, 201);
    }
    let ids: Vec<_> = (1..=7).map(|run| handler.attempt(run).downstream_id()).collect();
    assert_eq!(ids[0], ids[1]);
    assert_eq!(ids.iter().collect::<std::collections::HashSet<_>>().len(), 6);
    assert_eq!(handler.attempt(1).key(), Some("k"));
}
