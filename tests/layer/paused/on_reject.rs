//! Refusals that a handler or its extractors make, on their way through `on_reject`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::body::Bytes;
use http::Response;
use http::request::Parts;
use tower_once::{Attempt, Identity, OnceLayer, Outcome, Rejection};

use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, Stores, keyed, once, order, users};

/// Makes a page with the status 418, and counts its calls.
#[derive(Clone, Default)]
struct Pages(Arc<AtomicUsize>);

impl Pages {
    fn maker(&self) -> impl Fn(&Rejection, &Parts) -> Option<Response<Bytes>> + use<> {
        let calls = Arc::clone(&self.0);
        move |rejection, head| {
            calls.fetch_add(1, Ordering::SeqCst);
            let page = format!("{} at {}", rejection.code(), head.uri);
            Response::builder().status(418).body(page.into()).ok()
        }
    }

    fn calls(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

#[tokio::test]
async fn a_missing_attempt_is_refused_through_on_reject_once() {
    let stores = Stores::memory();
    let skipped = |_: &Parts| true;
    let once = || stores.once(0).identity(Identity::KeyIfPresent);
    let (inner, outer) = (Pages::default(), Pages::default());
    let lock = || stores.lock(0).skip(skipped);
    for (lock, once) in [
        (lock().on_reject(inner.maker()), once().on_reject(outer.maker())),
        (lock(), once().on_reject(outer.maker())),
        (lock(), once().on_reject(outer.maker()).key_from(|_, _| None)),
    ] {
        let app = Router::new().fallback(async |_: Attempt| ());
        let app = app.layer(lock.build().unwrap()).layer(once.build().unwrap());
        let reply = order().send(&app).await;
        assert_eq!(
            (reply.status.as_u16(), &reply.body[..]),
            (418, &b"misconfigured at /orders"[..])
        );
        assert_eq!(reply.headers["once-code"], "misconfigured");
    }
    assert_eq!((inner.calls(), outer.calls()), (1, 2));
}

#[tokio::test]
async fn a_handlers_rejection_keeps_its_outcome_under_any_page() {
    let store = Faulty::memory();
    store.set(Fault::Down);
    let forms = OnceLayer::builder(store, users()).build().unwrap();
    let (handler, stores, pages) = (Handler::default(), Stores::memory(), Pages::default());
    let counted = handler.clone();
    let order_and_show_a_form = async move |head: Parts| {
        counted.count(None);
        forms.issue_token(&head).await.map(|token| token.to_string())
    };
    let app = Router::new()
        .fallback(order_and_show_a_form)
        .layer(stores.lock(0).on_reject(pages.maker()).build().unwrap())
        .layer(stores.once(0).on_reject(pages.maker()).build().unwrap());
    let first = keyed().open(&app).await;
    assert_eq!((first.status().as_u16(), first.extensions().get()), (418, Some(&Outcome::Unknown)));
    assert_eq!((first.headers().get("retry-after"), pages.calls()), (None, 1));
    assert_eq!(keyed().send(&app).await.body, "in-doubt at /orders");
    assert_eq!(handler.runs(), 1);
}

#[tokio::test]
async fn an_inner_layers_own_refusal_stays_as_that_layer_made_it() {
    let (stores, pages) = (Stores::memory(), Pages::default());
    let lock = stores.lock(0).cooldown(std::time::Duration::from_hours(1)).build().unwrap();
    let once = stores.once(0).on_reject(pages.maker()).build().unwrap();
    let app = Handler::default().router().layer(lock).layer(once);
    assert_eq!(keyed().send(&app).await, "201 run 1");
    assert_eq!(keyed().key("next").send(&app).await, "429 cooling-down");
}

#[tokio::test]
async fn a_401_keeps_the_challenge_that_on_reject_gives_it() {
    let challenge = |_: &Rejection, _: &Parts| {
        let response = Response::builder().status(401).header("www-authenticate", "Negotiate");
        response.body(Bytes::new()).ok()
    };
    let app = Handler::default().behind(once().on_reject(challenge));
    assert_eq!(order().without("x-user").send(&app).await.headers["www-authenticate"], "Negotiate");
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_missing_transaction_is_refused_through_on_reject_and_frees_the_key() {
    let app = Router::new().fallback(async |_: tower_once::Tx<sqlx::Sqlite>| ());
    let app = app.layer(once().on_reject(Pages::default().maker()).build().unwrap());
    for _ in 0..2 {
        assert_eq!(keyed().send(&app).await.body, "misconfigured at /orders");
    }
}
