//! A request that passes untouched costs no allocation. It has no runtime here, so no task either.

use std::convert::Infallible;

use futures_util::FutureExt;
use http::{Request, Response};
use tower::{Layer, Service, service_fn};
use tower_once::store::MemoryStore;
use tower_once::{Identity, LockLayer, OnceLayer, Scope};

#[test]
fn an_untouched_request_allocates_nothing() {
    let skip = |head: &http::request::Parts| head.method != "PUT" || head.uri == "/skipped";
    let lock = LockLayer::builder(MemoryStore::new(), Scope::shared()).skip(skip).build().unwrap();
    let once =
        OnceLayer::builder(MemoryStore::new(), Scope::shared()).identity(Identity::KeyIfPresent);
    let once = once.skip(|head| head.uri == "/skipped").build().unwrap();
    let handler = service_fn(|_| async { Ok::<_, Infallible>(Response::new(String::new())) });
    let mut service = once.layer(lock.layer(handler));

    for request in [
        Request::get("/orders").header("idempotency-key", "k"),
        Request::post("/orders"),
        Request::put("/skipped").header("idempotency-key", "k"),
    ] {
        let request = request.body(String::new()).unwrap();
        let measured = allocation_counter::measure(|| {
            assert_eq!(service.call(request).now_or_never().unwrap().unwrap().status(), 200);
        });
        assert_eq!(measured.count_total, 0);
    }
}
