//! Refusals in the application's own form.

use axum::body::Body;
use axum::{Router, routing};
use bytes::Bytes;
use http::{Request, Response};
use http_body::Body as _;
use tower::ServiceExt;
use tower_once::Identity;

use crate::support::{code, once};

#[cfg(feature = "axum")]
#[tokio::test]
async fn on_reject_with_sends_the_applications_error() {
    use std::time::Duration;

    use axum::response::IntoResponse;
    use futures_util::stream;
    use http::StatusCode;
    use tower_once::store::MemoryStore;
    use tower_once::{Attempt, LockLayer, Rejection, Scope};

    use crate::support::{header, post, send, serve};

    struct AppError(Rejection);

    impl IntoResponse for AppError {
        /// Its body is not ready at once, as with a template that streams.
        fn into_response(self) -> axum::response::Response {
            let body = Body::from_stream(stream::once(async move {
                tokio::task::yield_now().await;
                std::io::Result::Ok(format!("sorry: {}", self.0.code()))
            }));
            (StatusCode::IM_A_TEAPOT, [("x-app", "yes")], body).into_response()
        }
    }

    let once = once().identity(Identity::Key).on_reject_with(|rejection, _| AppError(rejection));
    let lock = LockLayer::builder(MemoryStore::new(), Scope::shared())
        .cooldown(Duration::from_mins(5))
        .on_reject_with(|rejection, _| AppError(rejection));
    let guarded = routing::post(async || ()).put(async |_: Attempt| ());
    let once = once.skip(|head| head.method == "PUT").build().unwrap();
    let app = Router::new()
        .route("/once", guarded.layer(once))
        .route("/lock", routing::post(async || ()).layer(lock.build().unwrap()));
    let address = serve(app).await;
    send(post(address, "/lock"), "").await;
    for (request, expected) in [
        (post(address, "/once"), "key-missing"),
        (post(address, "/once").method("PUT"), "misconfigured"),
        (post(address, "/lock"), "cooling-down"),
    ] {
        let response = send(request, "").await;
        assert_eq!((response.status().as_u16(), code(&response)), (418, Some(expected)));
        assert_eq!(response.body(), &format!("sorry: {expected}"));
        assert_eq!(header(&response, "x-app"), Some("yes"));
        assert_eq!(header(&response, "retry-after").is_some(), expected == "cooling-down");
    }
}

/// None of these closures names a type.
#[tokio::test]
async fn on_reject_infers_its_closures_types() {
    for (builder, length) in [
        (once().on_reject(|_, _| None).on_reject(|_, _| Some(Response::default())), 0),
        (once().on_reject(|rejection, _| Some(Response::new(rejection.code().into()))), 11),
        (once().on_reject(|_, _| Response::builder().body(Bytes::from("no")).ok()), 2),
    ] {
        let layer = builder.identity(Identity::Key).build().unwrap();
        let app = Router::new().route("/", routing::post(async || ())).layer(layer);
        let response = app.oneshot(Request::post("/").body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(code(&response), Some("key-missing"));
        assert_eq!(response.body().size_hint().exact(), Some(length));
        assert_eq!(response.body().is_end_stream(), length == 0);
    }
}
