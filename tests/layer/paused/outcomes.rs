//! What a run's ending means for the next duplicate.

use std::io;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::response::Response;
use axum::routing::post;
use http::StatusCode;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_once::store::{MemoryStore, Store, Write};
use tower_once::{
    Attempt, Body, Identity, OnDoubt, OnDuplicate, OnceLayer, Outcome, RecordState, Resolution,
    ResolveError,
};

use crate::faulty::Faulty;
use crate::kit::{Handler, Reply, SECOND, keyed, once, order, users};

#[tokio::test]
async fn the_status_or_the_handler_decides() {
    let (replays, refused, runs, in_doubt) =
        ("again", "409 duplicate", "201 run 2", "500 in-doubt");
    let cases = [
        ("200 201 204 301 307", replays, refused),
        ("302 303", replays, replays),
        ("402 409 410 422", replays, runs),
        ("400 401 403 404 412 429 501", runs, runs),
        ("408 499 500 502 503 504 599", in_doubt, in_doubt),
        ("500+done 404+done", replays, refused),
        ("500+failed 503+failed 200+failed", runs, runs),
        ("200+unknown 400+unknown", in_doubt, in_doubt),
    ];
    for (endings, with_key, without_key) in cases {
        for ending in endings.split(' ') {
            for (submit, expected) in [(keyed(), with_key), (order(), without_key)] {
                let handler = Handler::default();
                let app = handler.behind(once());
                let first = submit.clone().doing(&ending.replace('+', " ")).send(&app).await;
                assert_eq!(first, &*format!("{} run 1", &ending[..3]));
                let retry = submit.send(&app).await.summary();
                assert!(retry.ends_with(expected), "after {ending}: {retry}");
                assert_eq!(handler.runs(), if expected == runs { 2 } else { 1 });
            }
        }
    }
}

#[tokio::test]
async fn classify_overrides_the_status_and_yields_to_the_handler() {
    let harmless = |head: &http::response::Parts| (head.status == 502).then_some(Outcome::Failed);
    let app = Handler::default().behind(once().classify(harmless));
    assert_eq!(keyed().doing("502").send(&app).await, "502 run 1");
    assert_eq!(keyed().doing("502 done").send(&app).await, "502 run 2");
    assert_eq!(keyed().send(&app).await, "502 run 2 again");
    assert_eq!(order().doing("500").send(&app).await, "500 run 3");
    assert_eq!(order().send(&app).await, "500 in-doubt");
}

#[tokio::test]
async fn a_panic_goes_on_and_leaves_the_record_in_doubt() {
    let handler = Handler::default();
    let app = handler.behind(once());
    assert!(keyed().doing("panic").spawn(&app).await.unwrap_err().is_panic());
    assert_eq!(keyed().send(&app).await, "500 in-doubt");
    assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");
    assert_eq!(handler.runs(), 1);
}

#[tokio::test]
async fn an_inner_error_or_a_panic_in_call_leaves_the_record_in_doubt() {
    let (handler, layer) = (Handler::default(), once().build().unwrap());
    let service = layer.layer(service_fn(|request: Request<Body<axum::body::Body>>| {
        assert!(!request.headers().contains_key("x-do"), "as the test asked");
        async { Err::<Response, _>(io::Error::other("the inner error")) }
    }));
    let error = service.clone().oneshot(keyed().request()).await.unwrap_err();
    assert_eq!(error.to_string(), "the inner error");
    let panicked = tokio::spawn(service.oneshot(order().doing("panic").request()));
    assert!(panicked.await.unwrap_err().is_panic());

    let app = handler.router().layer(layer);
    assert_eq!(keyed().send(&app).await, "500 in-doubt");
    assert_eq!(order().send(&app).await, "500 in-doubt");
    assert_eq!(handler.runs(), 0);
}

#[tokio::test(start_paused = true)]
async fn past_max_run_the_handler_is_dropped_and_the_answer_is_in_doubt() {
    for max_run in [SECOND, 600 * SECOND] {
        let handler = Handler::default();
        let app = handler.behind(once().max_run(max_run));
        let start = Instant::now();
        let reply = keyed().doing("hang").send(&app).await;
        assert_eq!(start.elapsed(), max_run);
        assert_eq!(reply, "500 in-doubt");
        assert_eq!(keyed().send(&app).await.record_id(), reply.record_id());
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn retention_never_shortens_a_doubt() {
    let day = 86_400 * SECOND;
    for (retention, lasts) in [(3600 * SECOND, 30 * day), (60 * day, 60 * day)] {
        let (handler, layer) = (Handler::default(), once().retention(retention).build().unwrap());
        let app = handler.router().layer(layer.clone());
        assert_eq!(keyed().doing("500").send(&app).await, "500 run 1");
        let doubt = layer.inspect(&handler.attempt(1).record_id()).await.unwrap();
        assert_eq!(doubt.time_left, lasts);
        sleep(3601 * SECOND).await;
        assert_eq!(keyed().send(&app).await, "500 in-doubt");
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn no_effect_is_refused_while_the_effect_can_still_land() {
    for (submit, has_crashed) in
        [(keyed(), true), (keyed(), false), (order(), true), (order(), false)]
    {
        let (store, handler) = (MemoryStore::new(), Handler::default());
        let link = Faulty::over(Arc::new(store.clone()));
        let operator = OnceLayer::builder(store, users()).build().unwrap();
        let app = handler.behind(OnceLayer::builder(link.clone(), users()));
        let _run = submit.clone().doing(if has_crashed { "hang" } else { "500" }).spawn(&app);
        sleep(SECOND).await;
        link.set_down(true);
        if has_crashed {
            sleep(30 * SECOND).await;
        }

        let (id, app) = (handler.attempt(1).record_id(), handler.router().layer(operator.clone()));
        let early = operator.resolve(&id, Resolution::NoEffect).await;
        let Err(ResolveError::WithinGrace { time_left, .. }) = early else { panic!("{early:?}") };
        assert_eq!(time_left, 29 * SECOND);
        assert_eq!(submit.send(&app).await, "500 in-doubt");
        sleep(time_left).await;
        operator.resolve(&id, Resolution::NoEffect).await.unwrap();
        assert_eq!(submit.send(&app).await, "201 run 2");
    }
}

#[tokio::test]
async fn a_rerun_that_fails_leaves_the_doubt_standing() {
    let (handler, layer) = (Handler::default(), once().build().unwrap());
    let refusing = handler.router().layer(layer.clone());
    let rerunning = handler.behind(layer.to_builder().on_doubt(OnDoubt::Rerun));
    assert_eq!(keyed().doing("500").send(&rerunning).await, "500 run 1");
    assert_eq!(keyed().doing("400").send(&rerunning).await, "400 run 2");
    assert_eq!(keyed().send(&refusing).await, "500 in-doubt");
    assert_eq!(keyed().send(&rerunning).await, "201 run 3");
    assert_eq!(
        [1, 2, 3].map(|run| handler.attempt(run).earlier_run_in_doubt()),
        [false, true, true]
    );
}

#[tokio::test(start_paused = true)]
async fn rejecting_answers_at_once_and_stores_no_response() {
    let (handler, layer) = (Handler::default(), once().build().unwrap());
    let app = handler.behind(layer.to_builder().on_duplicate(OnDuplicate::Reject));
    let (start, first) = (Instant::now(), order().doing("hold").spawn(&app));
    handler.has_started(1).await;
    assert_eq!(order().send(&app).await, "409 in-flight");
    assert!(start.elapsed().is_zero());
    handler.release();
    assert_eq!(first.await.unwrap(), "201 run 1");
    assert_eq!(order().send(&app).await.problem()["first_status"], 201);
    assert_eq!(order().send(&handler.router().layer(layer)).await, "409 duplicate");
    assert_eq!(handler.runs(), 1);
}

#[tokio::test]
async fn a_value_that_cannot_be_read_is_in_doubt_and_never_rerun() {
    let handler = Handler::default();
    keyed().send(&handler.behind(once())).await;
    let id = handler.attempt(1).record_id();
    let done_with_a_cut_answer = [&[1, 16][..], &[0; 16], b"\x01\x00\x00\xc9\x05ab"].concat();
    for value in [b"\x02from a later release".to_vec(), Vec::new(), done_with_a_cut_answer] {
        let store = MemoryStore::new();
        store.insert(Write::new(id, value.into(), 60 * SECOND)).await.unwrap();
        let layer = OnceLayer::builder(store, users()).on_doubt(OnDoubt::Rerun).build().unwrap();
        let handler = Handler::default();
        let app = handler.router().layer(layer.clone());
        assert_eq!(keyed().send(&app).await, "500 in-doubt");
        assert_eq!(layer.inspect(&id).await.unwrap().state, RecordState::InDoubt);
        // It may be done, so nobody can find that it had no effect.
        let freed = layer.resolve(&id, Resolution::NoEffect).await;
        assert!(matches!(freed, Err(ResolveError::Unreadable)), "{freed:?}");
        assert_eq!(keyed().send(&app).await, "500 in-doubt");
        assert_eq!(handler.runs(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn inspect_follows_a_record_through_its_life() {
    let (handler, layer) = (Handler::default(), once().build().unwrap());
    let app = handler.router().layer(layer.clone());
    keyed().doing("400").send(&app).await;
    let id = handler.attempt(1).record_id();
    let state = async || layer.inspect(&id).await.unwrap().state;
    assert_eq!(state().await, RecordState::Free);
    let run = keyed().doing("hold").spawn(&app);
    sleep(100 * SECOND).await;
    assert_eq!(state().await, RecordState::Pending);
    assert!(layer.resolve(&id, Resolution::NoEffect).await.is_err());
    handler.release();
    run.await.unwrap();
    let done = layer.inspect(&id).await.unwrap();
    assert_eq!((done.state, done.time_left), (RecordState::Done, 86_400 * SECOND));
    sleep(done.time_left).await;
    assert_eq!(state().await, RecordState::Absent);
    assert!(!handler.attempt(2).is_lease_lost());
}

#[tokio::test]
async fn axum_handlers_take_an_attempt_and_return_an_outcome() {
    let required = |attempt: Attempt| async move {
        (Outcome::Done, (StatusCode::BAD_GATEWAY, attempt.key().unwrap().to_owned()))
    };
    let optional = |attempt: Option<Attempt>| async move { attempt.is_some().to_string() };
    let app = Router::new().route("/orders", post(required)).route("/optional", post(optional));
    let app = app.layer(once().identity(Identity::KeyIfPresent).build().unwrap());
    assert_eq!(keyed().send(&app).await, "502 k");
    assert_eq!(keyed().send(&app).await, "502 k again");
    assert_eq!(order().send(&app).await, "500 misconfigured");
    assert_eq!(Reply::read(order().to("POST", "/optional").open(&app).await).await, "200 false");
}

#[tokio::test(start_paused = true)]
async fn on_reject_answers_in_the_users_words() {
    let layer = once().max_run(SECOND).on_reject(|rejection, head| {
        let page =
            format!("{} for {}", rejection.code(), head.headers.get("accept")?.to_str().ok()?);
        http::Response::builder().status(rejection.status()).body(page.into()).ok()
    });
    let handler = Handler::default();
    let app = handler.behind(layer);
    let browser = keyed().header("accept", "text/html");
    let first = browser.clone().doing("hang").spawn(&app);
    handler.has_started(1).await;
    let page = browser.send(&app).await;
    assert_eq!(
        (&page.body[..], &page.headers["retry-after"]),
        (&b"in-flight for text/html"[..], &1.into())
    );
    assert_eq!(keyed().send(&app).await, "409 in-flight");
    assert_eq!(first.await.unwrap().body, "in-doubt for text/html");
}

#[tokio::test]
async fn another_services_in_flight_is_not_stored_as_final() {
    let handler = Handler::default();
    let counted = handler.clone();
    let forward = move || async move {
        counted.count(None);
        (StatusCode::CONFLICT, [("once-code", "in-flight"), ("retry-after", "1")])
    };
    let app = Router::new().fallback(forward).layer(once().build().unwrap());
    keyed().send(&app).await;
    keyed().send(&app).await;
    assert_eq!(handler.runs(), 2);
}

#[tokio::test]
async fn a_grpc_web_error_is_judged_by_its_status_and_a_keyless_call_passes() {
    let handler = Handler::default();
    let counted = handler.clone();
    let call = move || async move {
        let status = if counted.count(None) == 1 { "8" } else { "0" };
        [("content-type", "application/grpc-web+proto"), ("grpc-status", status)]
    };
    let app = Router::new().fallback(call).layer(once().build().unwrap());
    let web = order().body("application/grpc-web+proto", "call");
    for (submit, runs) in [(web.clone().key("k"), [1, 2, 2]), (web, [3, 4, 5])] {
        for runs in runs {
            submit.send(&app).await;
            assert_eq!(handler.runs(), runs);
        }
    }
}
