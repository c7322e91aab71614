//! The `reqwest` middleware against the real layer, over real connections.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;
use axum::{Router, routing};
use http::{Extensions, HeaderMap, HeaderName, StatusCode};
use http_body_util::Full;
use reqwest_middleware::reqwest::{Body, Client, Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next, Result};
use tower_once::Identity;
use tower_once::client::{ReqwestMiddleware, RetryPolicy};

use crate::examples::client::proxy;
use crate::support::{PATIENCE, Runs, listen, once, serve};

#[async_trait::async_trait]
impl Middleware for Runs {
    async fn handle(
        &self,
        request: Request,
        more: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        self.add();
        next.run(request, more).await
    }
}

fn quick() -> RetryPolicy {
    let pause = Duration::from_millis(20);
    RetryPolicy::new().deadline(2 * PATIENCE).backoff(pause, pause).max_retry_after(pause)
}

/// The client, and the count of its attempts.
fn client(middleware: ReqwestMiddleware) -> (ClientWithMiddleware, Runs) {
    let (client, attempts) = (Client::builder().no_proxy().build().unwrap(), Runs::default());
    (ClientBuilder::new(client).with(middleware).with(attempts.clone()).build(), attempts)
}

/// The URL of a route that answers with its key, behind a proxy that loses responses.
async fn payments(status: StatusCode, losses: usize) -> (String, Runs) {
    let runs = Runs::default();
    let counter = runs.clone();
    let pay = routing::post(async move |headers: HeaderMap| {
        counter.add();
        (status, headers["x-key"].as_bytes().to_vec())
    });
    let app = Router::new().route("/", pay).layer(once().key_header("x-key").build().unwrap());
    let (listener, address): (_, SocketAddr) = listen().await;
    tokio::spawn(proxy::run(listener, serve(app).await, losses, 0));
    (format!("http://{address}/"), runs)
}

fn with_x_key() -> ReqwestMiddleware {
    ReqwestMiddleware::new(quick().key_header(HeaderName::from_static("x-key")))
}

#[tokio::test]
async fn lost_responses_end_in_one_effect_and_each_call_has_its_own_key() {
    let ((url, runs), (client, attempts)) =
        (payments(StatusCode::OK, 3).await, client(with_x_key()));
    let response = client.post(&url).body("500").send().await.unwrap();
    assert_eq!(response.headers()["idempotent-replayed"], "true");
    assert_eq!((attempts.count(), runs.count()), (4, 1));

    let next = client.post(&url).body("500").send().await.unwrap();
    assert_ne!(next.text().await.unwrap(), response.text().await.unwrap());
    let own = client.post(&url).header("x-key", "mine").send().await.unwrap();
    assert_eq!((&*own.text().await.unwrap(), runs.count()), ("mine", 3));
}

#[tokio::test]
async fn a_500_and_a_doubt_are_not_retried() {
    for (losses, code) in [(0, None), (1, Some("in-doubt"))] {
        let (url, runs) = payments(StatusCode::INTERNAL_SERVER_ERROR, losses).await;
        let (client, attempts) = client(with_x_key());
        let response = client.post(url).send().await.unwrap();
        assert_eq!(response.headers().get("once-code").map(|code| code.to_str().unwrap()), code);
        assert_eq!((attempts.count(), runs.count()), (losses + 1, 1));
    }
}

#[tokio::test]
async fn a_stream_has_a_key_but_is_sent_once_as_is_a_bad_url() {
    let (url, runs) = payments(StatusCode::OK, 1).await;
    let (client, attempts) = client(with_x_key().quoted());
    let stream = || client.post(&url).body(Body::wrap(Full::<bytes::Bytes>::from("500")));
    stream().send().await.unwrap_err();
    assert_eq!((attempts.count(), runs.count()), (1, 1));
    assert!(stream().send().await.unwrap().text().await.unwrap().starts_with('"'));

    assert!(client.post(url.replace("http", "ftp")).send().await.unwrap_err().is_builder());
    assert_eq!(attempts.count(), 3);
}

#[tokio::test]
async fn a_request_with_only_x_idempotency_key_runs_once_on_a_server_that_ignores_that_header() {
    let runs = Runs::default();
    let counter = runs.clone();
    let pay = routing::post(async move |headers: HeaderMap| {
        counter.add();
        headers.get("idempotency-key").map(|key| key.as_bytes().to_vec()).unwrap_or_default()
    });
    let once = once().identity(Identity::KeyIfPresent).build().unwrap();
    let (listener, address) = listen().await;
    tokio::spawn(proxy::run(
        listener,
        serve(Router::new().route("/", pay).layer(once)).await,
        2,
        0,
    ));
    let (client, attempts) = client(ReqwestMiddleware::new(quick()));
    let request = client.post(format!("http://{address}/")).header("x-idempotency-key", "mine");
    let key = request.send().await.unwrap().text().await.unwrap();
    assert_eq!((&*key, attempts.count(), runs.count()), ("mine", 3, 1));
}

/// The ways in which a middleware inside ours can fail.
#[derive(Clone, Copy, Debug)]
enum Failing {
    CannotSign,
    LacksAFile,
    RejectsTheStatus,
    RejectsTheBody,
    TimesOut,
    ReadsTheBody,
    AddsContext,
}

#[async_trait::async_trait]
impl Middleware for Failing {
    async fn handle(
        &self,
        request: Request,
        more: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let response = next.run(request, more);
        Err(match self {
            Self::CannotSign => anyhow!("there is no signing key").into(),
            Self::LacksAFile => Error::middleware(io::Error::from(io::ErrorKind::NotFound)),
            Self::RejectsTheStatus => response.await?.error_for_status().unwrap_err().into(),
            Self::RejectsTheBody => {
                let body = response.await?.bytes().await?;
                Error::middleware(serde_json::from_slice::<u8>(&body).unwrap_err())
            }
            Self::TimesOut => {
                let silence = tokio::time::timeout(Duration::ZERO, pending::<()>());
                Error::middleware(silence.await.unwrap_err())
            }
            Self::ReadsTheBody => response.await?.bytes().await.unwrap_err().into(),
            Self::AddsContext => anyhow!(response.await.unwrap_err()).context("paying").into(),
        })
    }
}

#[tokio::test]
async fn another_middlewares_error_is_retried_only_after_a_network_failure_or_a_timeout() {
    // The proxy cuts its first `losses` responses off after `let_through` bytes.
    for (failing, losses, let_through, expected_attempts) in [
        (Failing::CannotSign, 0, 0, 1),
        (Failing::LacksAFile, 0, 0, 1),
        (Failing::RejectsTheStatus, 0, 0, 1),
        (Failing::RejectsTheBody, 0, 0, 1),
        (Failing::TimesOut, 0, 0, 3),
        (Failing::ReadsTheBody, 3, 1000, 3),
        (Failing::AddsContext, 3, 0, 3),
    ] {
        let forbid = routing::post(async || (StatusCode::FORBIDDEN, "x".repeat(100_000)));
        let server = serve(Router::new().route("/", forbid)).await;
        let (listener, address) = listen().await;
        tokio::spawn(proxy::run(listener, server, losses, let_through));
        let (client, attempts) = client(ReqwestMiddleware::new(quick().max_retries(2)));
        let client = ClientBuilder::from_client(client).with(failing).build();
        client.post(format!("http://{address}/")).send().await.unwrap_err();
        assert_eq!(attempts.count(), expected_attempts, "{failing:?}");
    }
}

#[cfg(feature = "redis")]
mod crash {
    use std::process::{Command, Stdio};
    use std::{env, thread};

    use testbed::{Process, Redis, eventually, free_port};
    use tokio::net::TcpListener;
    use tower_once::store::RedisStore;
    use tower_once::{Attempt, OnDoubt, OnceLayer, Scope};

    use super::*;

    /// Tells a copy of the test that it is a server: its port, and then Redis's URL.
    const SERVER: &str = "SERVER_PORT_AND_REDIS_URL";

    /// Pays at a provider that knows downstream ids. The first run never answers.
    async fn run_server(port: &str, url: &str) {
        let provider = redis::Client::open(url).unwrap();
        let pay = routing::post(async move |attempt: Attempt| {
            let mut provider = provider.get_connection().unwrap();
            redis::cmd("SADD")
                .arg("payments")
                .arg(attempt.downstream_id())
                .exec(&mut provider)
                .unwrap();
            if redis::cmd("INCR").arg("runs").query::<u32>(&mut provider).unwrap() == 1 {
                std::future::pending::<()>().await;
            }
        });
        let once = OnceLayer::builder(RedisStore::connect(url).await.unwrap(), Scope::shared());
        let once =
            once.lease(Duration::from_secs(3)).store_timeout(PATIENCE).on_doubt(OnDoubt::Rerun);
        let app = Router::new().route("/", pay).layer(once.build().unwrap());
        let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap();
        let _ = tokio::time::timeout(4 * PATIENCE, axum::serve(listener, app)).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs redis-server"]
    async fn one_call_outlasts_a_servers_crash_and_pays_once() {
        if let Ok(settings) = env::var(SERVER) {
            let (port, url) = settings.split_once(' ').unwrap();
            return run_server(port, url).await;
        }
        let (redis, port) = (Redis::start().await, free_port());
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
        command.env(SERVER, format!("{port} {}", redis.url())).stdout(Stdio::null());
        let mut server = Process::start(&mut command);

        let (client, _) = client(ReqwestMiddleware::new(RetryPolicy::new()));
        let call =
            tokio::spawn(client.post(format!("http://127.0.0.1:{port}/")).body("500").send());
        let has_paid = || async { (redis.run(&["GET", "runs"]).await == "1").then_some(()) };
        eventually("the first server has paid", has_paid).await;
        server.kill();
        let _restarted = Process::start(&mut command);

        assert_eq!(call.await.unwrap().unwrap().status(), 200);
        assert_eq!(redis.run(&["GET", "runs"]).await, "2");
        assert_eq!(redis.run(&["SCARD", "payments"]).await, "1");
    }
}
