//! `result_of` tells a client what a retry would be told, and only reads.
#![cfg(feature = "axum")]

#[path = "doubles/faulty.rs"]
mod faulty;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use http::{Method, StatusCode, request::Parts};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_once::{
    BoxError, DoNotStore, Identity, OnDoubt, OnDuplicate, OnStoreError, OnceBuilder, OnceLayer,
    Rejection, RejectionKind, Resolution, Scope, StepError, Steps,
};

use self::faulty::Faulty;

const REPORTS: &str = "/reports";
const REPORT_RESULT: &str = "/reports/result";

fn reports(make_report: MethodRouter<OnceLayer>, once: OnceLayer) -> Router {
    let make_report = make_report
        .route_layer(once.clone())
        .route_layer(from_fn_with_state(once.clone(), accept_if_slow));
    Router::new().route(REPORTS, make_report).route(REPORT_RESULT, get(result)).with_state(once)
}

async fn result(State(once): State<OnceLayer>, head: Parts) -> Response {
    once.result_of(&head, &Method::POST, REPORTS).await
}

/// Answers 202 if the request is still running after two seconds.
async fn accept_if_slow(state: State<OnceLayer>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let response = next.run(Request::from_parts(head.clone(), body));
    let refusal_by_then = async {
        sleep(Duration::from_secs(2)).await;
        result(state, head).await.extensions().get().map(Rejection::kind)
    };
    tokio::select! {
        response = response => response,
        Some(RejectionKind::InFlight) = refusal_by_then => {
            (StatusCode::ACCEPTED, [("location", REPORT_RESULT)]).into_response()
        }
    }
}

const SECOND: Duration = Duration::from_secs(1);
const ANN: (&str, &str) = ("x-user", "ann");
const KEY: (&str, &str) = ("idempotency-key", "k");

type Headers<'a> = &'a [(&'a str, &'a str)];
type Answer = http::Response<String>;

/// The manual's recipe around a handler, on a store that lists its calls.
struct Site {
    app: Router,
    once: OnceLayer,
    store: Faulty,
}

impl Site {
    fn new<T: 'static>(
        set_up: impl FnOnce(OnceBuilder<Faulty>) -> OnceBuilder<Faulty>,
        handler: impl Handler<T, OnceLayer>,
    ) -> Self {
        let (store, scope) = (Faulty::memory(), Scope::header("x-user").or(Scope::shared()));
        let once = set_up(OnceLayer::builder(store.clone(), scope)).build().unwrap();
        Self { app: reports(post(handler), once.clone()), once, store }
    }

    async fn send(&self, method: Method, path: &str, headers: Headers<'_>, body: Body) -> Answer {
        let request = http::Request::builder().method(method).uri(path);
        let request =
            headers.iter().fold(request, |request, (name, it)| request.header(*name, *it));
        let response = self.app.clone().oneshot(request.body(body).unwrap()).await.unwrap();
        let (head, body) = response.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        Answer::from_parts(head, String::from_utf8(body.into()).unwrap())
    }

    async fn submit(&self, headers: Headers<'_>) -> Answer {
        self.send(Method::POST, REPORTS, headers, r#"{"id":"k"}"#.into()).await
    }

    /// Also checks that asking only reads, and that no answer can be cached.
    async fn ask(&self, headers: Headers<'_>) -> Answer {
        self.store.calls();
        let answer = self.send(Method::GET, REPORT_RESULT, headers, Body::empty()).await;
        let calls = self.store.calls();
        assert!(calls.iter().all(|call| *call == "read"), "{calls:?}");
        assert_eq!(Vec::from_iter(answer.headers().get_all("cache-control")), ["no-store"]);
        answer
    }

    /// The refusal's code, or else the body.
    async fn told(&self, headers: Headers<'_>) -> String {
        let answer = self.ask(headers).await;
        header(&answer, "once-code").unwrap_or(answer.body()).to_owned()
    }
}

fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name).map(|value| value.to_str().unwrap())
}

async fn report() -> impl IntoResponse {
    let caching = [("cache-control", "public, max-age=60"), ("cdn-cache-control", "max-age=60")];
    (StatusCode::CREATED, [("location", "/reports/1")], caching, "report")
}

async fn broken() -> StatusCode {
    StatusCode::BAD_GATEWAY
}

#[test]
fn the_manual_has_this_recipe() {
    let tested = include_str!("results.rs");
    let recipe =
        &tested[tested.find("const REPORTS").unwrap()..tested.find("\nconst SECOND").unwrap()];
    assert!(include_str!("../docs/results.md").contains(recipe));
}

#[tokio::test(start_paused = true)]
async fn a_slow_handler_answers_202_and_is_polled() {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&runs);
    let slow = async move || {
        counter.fetch_add(1, SeqCst);
        sleep(60 * SECOND).await;
        report().await
    };
    let site = Site::new(|once| once, slow);
    let accepted = site.submit(&[ANN, KEY]).await;
    assert_eq!(accepted.status(), 202);
    assert_eq!(header(&accepted, "location"), Some(REPORT_RESULT));
    for _ in 0..3 {
        let running = site.ask(&[ANN, KEY]).await;
        assert_eq!(header(&running, "once-code"), Some("in-flight"));
        assert_eq!(header(&running, "retry-after"), Some("1"));
        sleep(20 * SECOND + SECOND / 7).await;
    }
    let done = site.ask(&[ANN, KEY]).await;
    assert_eq!((done.status().as_u16(), &**done.body()), (201, "report"));
    assert_eq!(header(&done, "location"), Some("/reports/1"));
    assert_eq!(header(&done, "idempotent-replayed"), Some("true"));
    assert_eq!(header(&done, "cdn-cache-control"), None);
    assert_eq!(runs.load(SeqCst), 1);

    assert_eq!(site.submit(&[ANN]).await.status(), 201, "nobody could poll without a key");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_still_being_uploaded_is_not_accepted() {
    let site = Site::new(|once| once, report);
    let body = Body::from_stream(futures_util::stream::once(async {
        sleep(5 * SECOND).await;
        Ok::<_, BoxError>("late")
    }));
    assert_eq!(site.send(Method::POST, REPORTS, &[ANN, KEY], body).await.status(), 201);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_or_expired_submit_is_not_found() {
    let site = Site::new(|once| once.retention(60 * SECOND), report);
    let unknown = site.ask(&[ANN, KEY]).await;
    assert_eq!(
        (unknown.status().as_u16(), header(&unknown, "once-code")),
        (404, Some("not-found"))
    );
    assert!(unknown.body().contains("may still be on its way"), "{unknown:?}");

    assert_eq!(header(&site.submit(&[ANN, KEY]).await, "idempotent-replayed"), None);
    assert_eq!(site.told(&[ANN, ("x-idempotency-key", "\"k\"")]).await, "report");
    sleep(61 * SECOND).await;
    assert_eq!(site.told(&[ANN, KEY]).await, "not-found");
}

#[tokio::test]
async fn a_submit_with_no_effect_is_not_found() {
    let site = Site::new(|once| once, async || StatusCode::BAD_REQUEST);
    site.submit(&[ANN, KEY]).await;
    assert_eq!(site.told(&[ANN, KEY]).await, "not-found");
}

#[tokio::test]
async fn it_never_shows_another_users_submit() {
    let site = Site::new(|once| once, report);
    site.submit(&[ANN, KEY]).await;
    assert_eq!(site.told(&[("x-user", "bob"), KEY]).await, "not-found");
    assert_eq!(site.told(&[KEY]).await, "not-found");

    site.submit(&[KEY]).await;
    assert_eq!(site.told(&[KEY]).await, "duplicate", "visitors share one scope");
}

#[tokio::test]
async fn the_method_and_path_name_the_submit() {
    let site = Site::new(|once| once, report);
    site.submit(&[ANN, KEY]).await;
    let request = http::Request::get("/").header(ANN.0, ANN.1).header(KEY.0, KEY.1);
    let (head, ()) = request.body(()).unwrap().into_parts();
    for (method, path, status) in [
        (Method::POST, "/reports?draft=1", 201),
        (Method::PUT, REPORTS, 404),
        (Method::POST, "/refunds", 404),
    ] {
        assert_eq!(site.once.result_of(&head, &method, path).await.status(), status);
    }
}

#[tokio::test]
async fn another_host_name_is_refused_as_a_retry_is() {
    let (here, there) = ([ANN, KEY, ("host", "a.example")], [ANN, KEY, ("host", "b.example")]);
    let site = Site::new(|once| once, report);
    site.submit(&here).await;
    assert_eq!(site.told(&here).await, "report");
    let refused = site.ask(&there).await;
    assert_eq!(refused.body(), site.submit(&there).await.body());
    assert!(refused.body().contains("duplicate") && !refused.body().contains("first_status"));

    let site = Site::new(OnceBuilder::any_host, report);
    site.submit(&here).await;
    assert_eq!(site.told(&there).await, "report");
}

#[tokio::test]
async fn a_response_that_cannot_be_sent_again_is_a_duplicate() {
    let gzip = Site::new(|once| once, async || ([("content-encoding", "gzip")], "packed"));
    let sites = [
        &gzip,
        &Site::new(|once| once.on_duplicate(OnDuplicate::Reject), report),
        &Site::new(|once| once, async || (DoNotStore, "secret")),
    ];
    for site in sites {
        let status = site.submit(&[ANN, KEY]).await.status();
        let answer = site.ask(&[ANN, KEY]).await;
        let rejection: &Rejection = answer.extensions().get().unwrap();
        assert_eq!((rejection.code(), rejection.first_status()), ("duplicate", Some(status)));
    }
    assert_eq!(gzip.told(&[ANN, KEY, ("accept-encoding", "gzip")]).await, "packed");
}

#[tokio::test]
async fn reject_also_withholds_a_response_that_was_stored_before() {
    let mut site = Site::new(|once| once, report);
    site.submit(&[ANN, KEY]).await;
    let once = site.once.to_builder().on_duplicate(OnDuplicate::Reject).build().unwrap();
    site.app = reports(post(report), once);
    assert_eq!(site.told(&[ANN, KEY]).await, "duplicate");
}

#[tokio::test]
async fn a_doubt_says_whether_a_retry_can_finish_it() {
    let step = async |steps: Steps| -> Result<(), StepError> {
        steps.step("mail").repeatable().run(|_| async { Err::<(), BoxError>("down".into()) }).await
    };
    for (site, can_retry) in [
        (Site::new(|once| once, broken), false),
        (Site::new(|once| once.on_doubt(OnDoubt::Rerun), broken), true),
        (Site::new(OnceBuilder::resumable, step), true),
    ] {
        site.submit(&[ANN, KEY]).await;
        let answer = site.ask(&[ANN, KEY]).await;
        assert_eq!(header(&answer, "once-code"), Some("in-doubt"));
        assert_eq!(header(&answer, "retry-after").is_some(), can_retry);
    }
}

#[tokio::test(start_paused = true)]
async fn it_follows_the_grace_and_never_calls_the_reconciler() {
    let lookups = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&lookups);
    let find = move |_| {
        counter.fetch_add(1, SeqCst);
        async { Ok(Resolution::NoEffect) }
    };
    let site = Site::new(|once| once.grace(30 * SECOND).reconcile("reports", find), broken);
    site.submit(&[ANN, KEY]).await;
    assert_eq!(site.told(&[ANN, KEY]).await, "in-doubt");
    assert_eq!(lookups.load(SeqCst), 0);

    assert_eq!(header(&site.submit(&[ANN, KEY]).await, "once-code"), Some("in-flight"));
    assert_eq!(site.told(&[ANN, KEY]).await, "in-flight");
    sleep(20 * SECOND).await;
    let in_grace = site.ask(&[ANN, KEY]).await;
    assert_eq!(header(&in_grace, "once-code"), Some("in-flight"));
    assert_eq!(header(&in_grace, "retry-after"), Some("10"));

    // Only a lookup after the grace can show that there was no effect.
    sleep(11 * SECOND).await;
    assert_eq!(site.told(&[ANN, KEY]).await, "in-doubt");
    assert_eq!(lookups.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_run_whose_lease_has_lapsed_is_in_doubt() {
    let site = Site::new(|once| once.lease(10 * SECOND), std::future::pending::<()>);
    assert_eq!(site.submit(&[ANN, KEY]).await.status(), 202);
    site.store.set(faulty::Fault::SwapsFrozen);
    sleep(60 * SECOND + SECOND / 7).await;
    assert_eq!(site.told(&[ANN, KEY]).await, "in-doubt");
}

#[tokio::test(start_paused = true)]
async fn it_does_not_wait_for_a_run() {
    let site = Site::new(|once| once.wait(60 * SECOND), || sleep(30 * SECOND));
    site.submit(&[ANN, KEY]).await;
    assert_eq!(timeout(SECOND / 7, site.told(&[ANN, KEY])).await.unwrap(), "in-flight");
}

#[cfg(feature = "encryption")]
#[tokio::test]
async fn an_encrypted_response_needs_its_encryption_key() {
    use tower_once::Keyring;

    let mut site = Site::new(|once| once.encrypt(Keyring::new([1; 32])), report);
    site.submit(&[ANN, KEY]).await;
    assert_eq!(site.told(&[ANN, KEY]).await, "report");
    let once = site.once.to_builder().encrypt(Keyring::new([2; 32])).build().unwrap();
    site.app = reports(post(report), once);
    assert_eq!(site.told(&[ANN, KEY]).await, "in-doubt");
}

#[tokio::test]
async fn a_key_from_the_body_and_a_token_come_in_the_header() {
    let id = |_: &Parts, body: &[u8]| {
        Some(serde_json::from_slice::<serde_json::Value>(body).ok()?["id"].as_str()?.to_owned())
    };
    let site = Site::new(|once| once.key_from(id), report);
    site.submit(&[ANN]).await;
    assert_eq!(site.told(&[ANN, KEY]).await, "report");

    let site = Site::new(|once| once.identity(Identity::Token), report);
    let (head, ()) = http::Request::get("/").header(ANN.0, ANN.1).body(()).unwrap().into_parts();
    let token = site.once.issue_token(&head).await.unwrap();
    let headers = [ANN, (KEY.0, token.as_str())];
    assert_eq!(site.told(&headers).await, "not-found");
    site.submit(&headers).await;
    assert_eq!(site.told(&headers).await, "report");
}

#[tokio::test]
async fn a_question_that_cannot_be_answered_is_never_not_found() {
    let site = Site::new(|once| once.on_store_error(OnStoreError::Bypass), report);
    assert_eq!(site.told(&[ANN]).await, "key-missing");
    assert_eq!(site.told(&[ANN, (KEY.0, "\"")]).await, "key-invalid");
    assert_eq!(site.told(&[ANN, ("x-user", "bob"), KEY]).await, "scope-missing");
    site.store.set_down(true);
    assert_eq!(site.told(&[ANN, KEY]).await, "store-unavailable");

    let site = Site::new(|once| once.identity(Identity::Content), report);
    assert_eq!(site.told(&[ANN, KEY]).await, "misconfigured");
}

#[tokio::test]
async fn its_refusals_go_through_on_reject() {
    let page = |rejection: Rejection, _: &Parts| {
        (StatusCode::GONE, [("cache-control", "max-age=60")], rejection.code())
    };
    let answer = Site::new(|once| once.on_reject_with(page), report).ask(&[ANN, KEY]).await;
    assert_eq!((answer.status().as_u16(), &**answer.body()), (410, "not-found"));
}
