//! The client's decisions and pauses, against scripted answers and in paused time.

use std::collections::BTreeSet;
use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{Service, ServiceBuilder, ServiceExt, service_fn};
use tower_once::client::{KeyLayer, RetryPolicy};

type Answer = Result<Response<()>, &'static str>;

const BROKEN: Answer = Err("the connection broke");
const SECOND: Duration = Duration::from_secs(1);

/// Gives every attempt the same answer, and notes its time and headers.
#[derive(Clone, Default)]
struct Server(Arc<Mutex<Vec<(Instant, HeaderMap)>>>);

impl Server {
    fn answering(
        &self,
        answer: Answer,
    ) -> impl Service<Request<()>, Response = Response<()>, Error = &'static str> + Clone + use<>
    {
        let attempts = Arc::clone(&self.0);
        service_fn(move |request: Request<()>| {
            attempts.lock().push((Instant::now(), request.headers().clone()));
            ready(answer.clone())
        })
    }

    fn keys(&self, name: &str) -> Vec<Option<String>> {
        let key = |headers: &HeaderMap| Some(headers.get(name)?.to_str().unwrap().to_owned());
        self.0.lock().iter().map(|(_, headers)| key(headers)).collect()
    }
}

fn eight_retries() -> RetryPolicy {
    RetryPolicy::new().max_retries(8)
}

fn request(method: Method) -> Request<()> {
    Request::builder().method(method).body(()).unwrap()
}

fn answer(status: u16, headers: &[(&str, &str)]) -> Answer {
    let response = Response::builder().status(status);
    Ok(headers.iter().fold(response, |r, (name, value)| r.header(*name, *value)).body(()).unwrap())
}

/// The pauses between the attempts of one POST. There is one for each retry.
async fn pauses(policy: RetryPolicy, answer: Answer) -> Vec<Duration> {
    let server = Server::default();
    let client = ServiceBuilder::new().layer(KeyLayer::new()).retry(policy);
    let result = client.service(server.answering(answer.clone())).oneshot(request(Method::POST));
    assert_eq!(result.await.map(|last| last.status()), answer.map(|answer| answer.status()));
    server.0.lock().windows(2).map(|pair| pair[1].0 - pair[0].0).collect()
}

#[tokio::test(start_paused = true)]
async fn attempts_share_a_key_and_calls_do_not() {
    let server = Server::default();
    let client = ServiceBuilder::new().layer(KeyLayer::new()).retry(eight_retries());
    let mut client = client.service(server.answering(BROKEN));
    for _ in 0..2 {
        client.ready().await.unwrap().call(request(Method::POST)).await.unwrap_err();
    }
    let keys: Vec<_> = server.keys("idempotency-key").into_iter().map(Option::unwrap).collect();
    assert_eq!(keys.chunk_by(|a, b| a == b).map(<[_]>::len).collect::<Vec<_>>(), [9, 9]);
    assert_eq!(hex::decode(&keys[0]).unwrap().len(), 16);
}

#[tokio::test]
async fn only_an_unsafe_request_with_no_key_gets_one() {
    let server = Server::default();
    let client = ServiceBuilder::new().layer(KeyLayer::new()).service(server.answering(BROKEN));
    let own = Request::post("/").header("Idempotency-Key", "mine").body(()).unwrap();
    client.clone().oneshot(own).await.unwrap_err();
    for method in [Method::GET, Method::HEAD, Method::PUT, Method::PATCH, Method::DELETE] {
        client.clone().oneshot(request(method)).await.unwrap_err();
    }
    let keys = server.keys("idempotency-key");
    assert_eq!(keys[..3], [Some("mine".to_owned()), None, None]);
    assert!(keys[3..].iter().all(Option::is_some));
}

#[tokio::test(start_paused = true)]
async fn an_unsafe_request_with_no_key_is_never_retried() {
    for answer in [BROKEN, answer(409, &[("once-code", "busy")])] {
        for (method, attempts) in [(Method::POST, 1), (Method::DELETE, 1), (Method::GET, 9)] {
            // The wrong order: each attempt would get a key of its own.
            let client = ServiceBuilder::new().retry(eight_retries()).layer(KeyLayer::new());
            let server = Server::default();
            let _ = client.service(server.answering(answer.clone())).oneshot(request(method)).await;
            assert_eq!(server.0.lock().len(), attempts);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn another_header_counts_only_if_both_know_it() {
    let name = HeaderName::from_static("x-request-id");
    let named = eight_retries().key_header(name.clone());
    for (policy, attempts) in [(named, 9), (eight_retries(), 1)] {
        let server = Server::default();
        let client = ServiceBuilder::new().layer(KeyLayer::new().key_header(name.clone()));
        let client = client.retry(policy).service(server.answering(BROKEN));
        client.oneshot(request(Method::POST)).await.unwrap_err();
        assert_eq!(server.keys("x-request-id").iter().flatten().count(), attempts);
        assert_eq!(server.keys("idempotency-key").iter().flatten().count(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn x_idempotency_key_is_copied_unless_a_header_is_named() {
    let name = HeaderName::from_static("idempotency-key");
    let named = || eight_retries().key_header(name.clone());
    let own = || Request::post("/").header("X-Idempotency-Key", "mine").body(()).unwrap();
    for (keys, policy, is_copied) in [
        (KeyLayer::new(), eight_retries(), true),
        (KeyLayer::new().key_header(name.clone()), named(), false),
        (KeyLayer::new(), named(), true),
    ] {
        let server = Server::default();
        let client = ServiceBuilder::new().layer(keys).retry(policy);
        client.service(server.answering(BROKEN)).oneshot(own()).await.unwrap_err();
        assert_eq!(server.keys("x-idempotency-key"), vec![Some("mine".to_owned()); 9]);
        let sent = server.keys("idempotency-key").into_iter().map(Option::unwrap);
        assert_eq!(Vec::from_iter(sent.map(|key| key == "mine")), [is_copied; 9]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_policy_alone_does_not_retry_on_x_idempotency_key() {
    let server = Server::default();
    let client = ServiceBuilder::new().retry(eight_retries()).service(server.answering(BROKEN));
    let own = Request::post("/").header("X-Idempotency-Key", "mine").body(()).unwrap();
    client.oneshot(own).await.unwrap_err();
    assert_eq!(server.0.lock().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn only_passing_refusals_are_retried() {
    for (status, code, retries) in [
        (409, "in-flight", 8),
        (409, "busy", 8),
        (503, "store-unavailable", 8),
        (200, "in-flight", 8), // as gRPC sends it
        (500, "in-doubt", 8),
        (500, "commit-refused", 0),
        (422, "key-reused", 0),
        (409, "duplicate", 0),
        (429, "cooling-down", 0),
        (503, "from-a-later-release", 0),
    ] {
        let policy = eight_retries().retry_status(StatusCode::from_u16(status).unwrap());
        let refusal = answer(status, &[("once-code", code), ("retry-after", "1")]);
        assert_eq!(pauses(policy, refusal).await.len(), retries, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn other_responses_are_retried_only_by_choice() {
    for status in [200, 409, 500, 502, 503, 504] {
        assert!(pauses(eight_retries(), answer(status, &[])).await.is_empty());
        assert!(pauses(eight_retries(), answer(status, &[("retry-after", "1")])).await.is_empty());
        let policy = eight_retries().retry_status(StatusCode::BAD_GATEWAY);
        assert_eq!(pauses(policy, answer(status, &[])).await.is_empty(), status != 502);
    }
}

#[tokio::test(start_paused = true)]
async fn pauses_double_up_to_their_limit_with_jitter() {
    let mut totals = BTreeSet::<Duration>::new();
    for _ in 0..20 {
        let pauses = pauses(eight_retries(), BROKEN).await;
        let limits = [100, 200, 400, 800, 1600, 3200, 5000, 5000].map(Duration::from_millis);
        assert_eq!(pauses.len(), limits.len());
        for (pause, limit) in pauses.iter().zip(limits) {
            assert!((limit / 2..=limit).contains(pause), "{pause:?} for {limit:?}");
        }
        totals.insert(pauses.iter().sum());
    }
    assert!(totals.len() > 1);
    assert!(pauses(eight_retries().max_retries(0), BROKEN).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_heeded_up_to_its_cap() {
    let hour = 3600 * SECOND;
    let in_half_an_hour = httpdate::fmt_http_date(SystemTime::now() + hour / 2);
    for (value, least, most) in [
        ("3", 3 * SECOND, 3 * SECOND),
        ("86400", hour, hour),
        ("99999999999999999999999", hour, hour),
        (&in_half_an_hour, hour / 3, hour / 2),
        ("Sun, 06 Nov 1994 08:49:37 GMT", Duration::ZERO, Duration::ZERO),
        ("-1", Duration::ZERO, Duration::ZERO),
        ("soon", Duration::ZERO, Duration::ZERO),
    ] {
        let policy = eight_retries().max_retry_after(hour).backoff(SECOND, SECOND);
        let refusal = answer(409, &[("once-code", "in-flight"), ("retry-after", value)]);
        let pause = pauses(policy, refusal).await[0];
        assert!((least + SECOND / 2..=most + SECOND).contains(&pause), "{pause:?} for {value}");
    }
}

#[tokio::test]
async fn extreme_settings_do_not_panic() {
    use tower::retry::Policy;
    for limit in [Duration::ZERO, Duration::MAX] {
        let mut policy = eight_retries().backoff(Duration::MAX, limit).max_retry_after(limit);
        let mut refusal = answer(409, &[("once-code", "busy"), ("retry-after", &"9".repeat(30))]);
        let retries = (0..10).filter_map(|_| policy.retry(&mut request(Method::GET), &mut refusal));
        assert_eq!(retries.count(), 8);
    }
}

#[tokio::test(start_paused = true)]
async fn a_doubt_with_no_retry_after_is_not_retried() {
    let doubt = answer(500, &[("once-code", "in-doubt")]);
    let policy = RetryPolicy::new().retry_status(StatusCode::INTERNAL_SERVER_ERROR);
    assert!(pauses(policy, doubt).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_default_outlasts_a_lease_and_the_grace_and_then_ends() {
    let in_flight = |seconds| answer(409, &[("once-code", "in-flight"), ("retry-after", seconds)]);
    for answer in [BROKEN, in_flight("1"), in_flight("30")] {
        let total: Duration = pauses(RetryPolicy::new(), answer).await.iter().sum();
        assert!((100 * SECOND..=121 * SECOND).contains(&total), "{total:?}");
    }
    let eager = RetryPolicy::new().backoff(Duration::ZERO, Duration::ZERO);
    assert_eq!(pauses(eager, BROKEN).await.len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_stated_limit_is_cut_short_only_by_another_stated_one() {
    let policy = || RetryPolicy::new().backoff(2 * SECOND, 2 * SECOND);
    assert_eq!(pauses(policy().max_retries(500), BROKEN).await.len(), 500);
    let total: Duration = pauses(policy().deadline(600 * SECOND), BROKEN).await.iter().sum();
    assert!((598 * SECOND..=601 * SECOND).contains(&total), "{total:?}");
    assert_eq!(pauses(policy().deadline(600 * SECOND).max_retries(3), BROKEN).await.len(), 3);
    assert!(pauses(policy().deadline(SECOND / 2).max_retries(3), BROKEN).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn each_call_has_its_own_deadline_which_counts_its_first_attempt() {
    let server = Server::default();
    let policy = RetryPolicy::new().backoff(SECOND, SECOND).deadline(15 * SECOND);
    let slow = server.answering(BROKEN).then(async |result| {
        tokio::time::sleep(10 * SECOND).await;
        result
    });
    let mut client = ServiceBuilder::new().retry(policy).service(slow);
    for attempts in [2, 4] {
        client.ready().await.unwrap().call(request(Method::GET)).await.unwrap_err();
        assert_eq!(server.0.lock().len(), attempts);
    }
}

#[tokio::test]
async fn a_key_can_be_quoted_as_in_the_ietf_draft() {
    let server = Server::default();
    let client = ServiceBuilder::new().layer(KeyLayer::new().quoted());
    client.service(server.answering(BROKEN)).oneshot(request(Method::POST)).await.unwrap_err();
    let key = server.keys("idempotency-key").remove(0).unwrap();
    let item: sfv::Item = sfv::Parser::new(&key).parse().unwrap();
    assert_eq!(item.bare_item.as_string().unwrap().as_str().len(), 32);
}
