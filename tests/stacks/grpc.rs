//! Unary calls between a real tonic client and server.

use std::future::pending;
use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use tonic::body::Body;
use tonic::service::InterceptorLayer;
use tonic::transport::{Channel, Endpoint, Server, server::TcpIncoming};
use tonic::{Code, Request, Response, Status};
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_once::client::{KeyLayer, RetryPolicy};
use tower_once::store::MemoryStore;
use tower_once::{Attempt, BoxError, OnceLayer, RecordId, RecordState, Scope};

use self::bank::{BankServer, Receipt, Withdrawal};
use crate::examples::grpc::{self as example, bank};
use crate::faulty::Faulty;
use crate::support::{Gate, Runs, listen, once};

pub fn channel(address: SocketAddr) -> Channel {
    Endpoint::try_from(format!("http://{address}")).unwrap().connect_lazy()
}

pub fn call<T>(message: T, key: Option<&str>) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", "Bearer secret".parse().unwrap());
    if let Some(key) = key {
        request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
    }
    request
}

pub fn refusal(status: &Status) -> (Code, Option<&str>) {
    (status.code(), status.metadata().get("once-code").map(|code| code.to_str().unwrap()))
}

async fn withdraw(channel: &Channel, cents: u64, key: &str) -> Result<Response<Receipt>, Status> {
    bank::withdraw(channel.clone(), call(Withdrawal { cents }, Some(key))).await
}

async fn start_example() -> (Channel, Runs) {
    let ((listener, address), runs) = (listen().await, Runs::default());
    let users = example::sign_in::Users::new(&[("7", "secret")]);
    tokio::spawn(example::serve(listener, users, runs.0.clone(), pending::<()>()));
    (channel(address), runs)
}

/// A bank that waits for `gate`, and then ends with the status whose number is the amount.
async fn start(once: OnceLayer, gate: Gate) -> (Channel, Runs) {
    let ((listener, address), runs) = (listen().await, Runs::default());
    let counter = runs.clone();
    let bank = BankServer(move |request: Request<Withdrawal>| {
        let (number, gate) = (counter.add() as u64, gate.clone());
        async move {
            gate.passed().await;
            match Code::from(request.get_ref().cents as i32) {
                Code::Ok => Ok(Response::new(Receipt { number, cents: 0 })),
                code => Err(Status::with_details(code, "50% short", "details".into())),
            }
        }
    });
    let server = Server::builder().layer(once).add_service(bank);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    (channel(address), runs)
}

fn open() -> Gate {
    let gate = Gate::default();
    gate.open();
    gate
}

#[tokio::test]
async fn a_retried_call_runs_once() {
    let (channel, runs) = start_example().await;
    for is_replay in [false, true, true] {
        let response = withdraw(&channel, 500, "k").await.unwrap();
        assert_eq!(response.get_ref(), &Receipt { number: 1, cents: 500 });
        assert_eq!(response.metadata().contains_key("idempotent-replayed"), is_replay);
    }
    let reused = withdraw(&channel, 600, "k").await.unwrap_err();
    assert_eq!(refusal(&reused), (Code::FailedPrecondition, Some("key-reused")));
    assert!(reused.message().starts_with("key-reused: This key"), "{reused}");
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn a_corrected_call_may_keep_its_key() {
    let (channel, runs) = start_example().await;
    let invalid = withdraw(&channel, 0, "k").await.unwrap_err();
    assert_eq!(refusal(&invalid), (Code::InvalidArgument, None));
    withdraw(&channel, 500, "k").await.unwrap();
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn the_example_refuses_a_call_with_no_token() {
    let (channel, runs) = start_example().await;
    let status =
        bank::withdraw(channel, Request::new(Withdrawal { cents: 500 })).await.unwrap_err();
    assert_eq!((status.code(), runs.count()), (Code::Unauthenticated, 0));
}

#[tokio::test]
async fn keyless_calls_pass_untouched() {
    let user = Scope::extension(|user: &example::sign_in::User| user.0.clone());
    let once = OnceLayer::builder(MemoryStore::new(), user).build().unwrap();
    let (channel, runs) = start(once, open()).await;
    for number in [1, 2] {
        // It names no user either, which a guarded call would be refused for.
        let request = Request::new(Withdrawal { cents: 0 });
        assert_eq!(
            bank::withdraw(channel.clone(), request).await.unwrap().get_ref().number,
            number
        );
    }
    assert_eq!(runs.count(), 2);
}

#[tokio::test]
async fn a_status_in_the_headers_decides_the_outcome() {
    use Code::*;
    let (channel, runs) = start(once().build().unwrap(), open()).await;
    for code in (1..=16).map(Code::from) {
        let (before, key) = (runs.count(), format!("{code:?}"));
        assert_eq!(withdraw(&channel, code as u64, &key).await.unwrap_err().code(), code);
        let retry = withdraw(&channel, code as u64, &key).await.unwrap_err();
        let (expected, expected_runs) = match code {
            AlreadyExists | FailedPrecondition => {
                assert_eq!((retry.message(), retry.details()), ("50% short", &b"details"[..]));
                ((code, None), 1)
            }
            Cancelled | Unknown | DeadlineExceeded | Internal | Unavailable | DataLoss => {
                ((Unknown, Some("in-doubt")), 1)
            }
            _ => ((code, None), 2),
        };
        assert_eq!((refusal(&retry), runs.count() - before), (expected, expected_runs), "{key}");
    }
}

#[tokio::test]
async fn a_refusal_in_doubt_names_its_record() {
    let once = once().build().unwrap();
    let (channel, _) = start(once.clone(), open()).await;
    withdraw(&channel, Code::Internal as u64, "k").await.unwrap_err();
    let status = withdraw(&channel, Code::Internal as u64, "k").await.unwrap_err();
    let id = status.metadata().get("once-record-id").unwrap().to_str().unwrap();
    let record = once.inspect(&id.parse::<RecordId>().unwrap()).await.unwrap();
    assert_eq!(record.state, RecordState::InDoubt);
}

#[tokio::test]
async fn a_call_past_its_deadline_finishes_for_the_retry() {
    let (once, gate) = (once().build().unwrap(), Gate::default());
    let (channel, runs) = start(once.clone(), gate.clone()).await;
    let mut hasty = call(Withdrawal { cents: 0 }, Some("k"));
    hasty.set_timeout(Duration::from_millis(500));
    assert_eq!(bank::withdraw(channel.clone(), hasty).await.unwrap_err().code(), Code::Cancelled);
    runs.reach(1).await;

    let early = withdraw(&channel, 0, "k").await.unwrap_err();
    assert_eq!(refusal(&early), (Code::Aborted, Some("in-flight")));
    gate.open();
    once.drain().await;
    assert_eq!(withdraw(&channel, 0, "k").await.unwrap().get_ref().number, 1);
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn the_retry_policy_outlasts_an_outage_of_the_store() {
    let (store, attempts) = (Faulty::memory(), Runs::default());
    let once = OnceLayer::builder(store.clone(), Scope::shared()).build().unwrap();
    let (channel, runs) = start(once, open()).await;
    store.set_down(true);
    let refused = withdraw(&channel, 0, "k").await.unwrap_err();
    assert_eq!(refusal(&refused), (Code::Unavailable, Some("store-unavailable")));

    let counter = attempts.clone();
    let retrying = ServiceBuilder::new()
        .layer(KeyLayer::new())
        .retry(RetryPolicy::new().max_retry_after(Duration::ZERO))
        .map_request(move |request: http::Request<Full<_>>| {
            store.set_down(counter.add() < 3);
            request.map(Body::new)
        })
        .service(channel);
    // tonic's body cannot be cloned, so it is read before the first attempt.
    let unary = service_fn(move |request: http::Request<Body>| {
        let retrying = retrying.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = Full::new(body.collect().await?.to_bytes());
            Ok::<_, BoxError>(retrying.oneshot(http::Request::from_parts(head, body)).await?)
        }
    });
    let unary = unary.boxed_clone();
    tokio::spawn(bank::withdraw(unary, call(Withdrawal { cents: 0 }, None)))
        .await
        .unwrap()
        .unwrap();
    assert_eq!((attempts.count(), runs.count()), (3, 1));
}

#[tokio::test]
async fn an_interceptor_outside_gives_the_scope_and_the_handler_finds_its_attempt() {
    #[derive(Clone)]
    struct User(u64);

    let (listener, address) = listen().await;
    let authenticate = InterceptorLayer::new(|mut request: Request<()>| {
        if request.metadata().contains_key("authorization") {
            request.extensions_mut().insert(User(7));
        }
        Ok(request)
    });
    let once = OnceLayer::builder(MemoryStore::new(), Scope::extension(|user: &User| user.0));
    let bank = BankServer(async |request: Request<Withdrawal>| {
        assert_eq!(request.extensions().get::<Attempt>().unwrap().key(), Some("k"));
        Ok(Response::new(Receipt::default()))
    });
    let mut server = Server::builder().layer(authenticate).layer(once.build().unwrap());
    tokio::spawn(server.add_service(bank).serve_with_incoming(TcpIncoming::from(listener)));

    withdraw(&channel(address), 1, "k").await.unwrap();
    let mut nobody = call(Withdrawal { cents: 1 }, Some("k"));
    nobody.metadata_mut().remove("authorization");
    let status = bank::withdraw(channel(address), nobody).await.unwrap_err();
    assert_eq!(refusal(&status), (Code::Unauthenticated, Some("scope-missing")));
}
