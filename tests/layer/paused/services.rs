//! The layers among other Tower services, and on more than one runtime.

use std::convert::Infallible;

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tower::util::option_layer;
use tower::{ServiceBuilder, ServiceExt};
use tower_once::store::MemoryStore;
use tower_once::{
    Attempt, Body, LockLayer, LockService, OnceLayer, OnceService, Rejection, ResponseFuture,
};

use crate::kit::{Handler, Reply, SECOND, Stores, Submit, count, keyed, once, order};

#[tokio::test(start_paused = true)]
async fn works_above_a_buffer_and_a_limit_that_waiters_do_not_use_up() {
    let handler = Handler::default();
    let service = ServiceBuilder::new()
        .layer(once().build().unwrap())
        .concurrency_limit(2)
        .buffer(2)
        .service(handler.router());
    let send = |submit: Submit| {
        let response = service.clone().oneshot(submit.request());
        async { Reply::read(response.await.unwrap()).await }
    };
    let first = tokio::spawn(send(order().doing("hold 429")));
    handler.has_started(1).await;
    let waiters: JoinSet<_> = (0..10).map(|_| send(order())).collect();
    sleep(SECOND).await;
    assert_eq!(tokio::time::timeout(SECOND, send(keyed())).await.unwrap(), "201 run 2");

    handler.release();
    assert_eq!(first.await.unwrap(), "429 run 1");
    let replies = waiters.join_all().await;
    assert_eq!((count(&replies, "201 run 3"), count(&replies, "201 run 3 again")), (1, 9));
}

#[tokio::test(start_paused = true)]
async fn is_not_ready_while_the_inner_service_is_not() {
    let handler = Handler::default();
    let mut service = ServiceBuilder::new()
        .layer(once().build().unwrap())
        .concurrency_limit(1)
        .service(handler.router());
    let _first = tokio::spawn(service.clone().oneshot(keyed().doing("hold").request()));
    handler.has_started(1).await;
    let ready = ServiceExt::<Request>::ready(&mut service);
    assert!(tokio::time::timeout(SECOND, ready).await.is_err());
}

#[tokio::test]
async fn the_axum_form_fits_from_fn_and_option_layer() {
    let (handler, stores) = (Handler::default(), Stores::memory());
    let pass = || from_fn(|request: Request, next: Next| next.run(request));
    let layers = ServiceBuilder::new()
        .layer(pass())
        .layer(option_layer(Some(stores.once(0).build().unwrap().axum())))
        .layer(stores.lock(0).build().unwrap().axum())
        .layer(pass());
    let app = handler.router().layer(layers);
    assert_eq!(keyed().send(&app).await, "201 run 1");
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
    assert_eq!(keyed().to("GET", "/").send(&app).await, "201 run 2");
}

#[test]
fn a_runtime_that_ends_mid_run_leaves_doubt_and_the_layer_works_on_the_next() {
    let runtime =
        || Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let handler = Handler::default();
    let app = handler.behind(once());
    runtime().block_on(async {
        drop(keyed().doing("hang").spawn(&app));
        handler.has_started(1).await;
    });
    runtime().block_on(async {
        let _slow = order().key("slow").doing("hang").spawn(&app);
        sleep(100 * SECOND).await;
        assert_eq!(order().key("slow").send(&app).await, "409 in-flight");
        assert_eq!(keyed().send(&app).await, "500 in-doubt");
    });
    assert_eq!(handler.runs(), 2);
}

const _: () = {
    const fn shareable<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}
    const fn sendable<T: Send + Unpin + 'static>() {}
    shareable::<(
        OnceLayer,
        LockLayer,
        OnceService<()>,
        LockService<()>,
        MemoryStore,
        Attempt,
        Rejection,
    )>();
    sendable::<(ResponseFuture<(), String, Infallible>, Body<String>)>();
};
