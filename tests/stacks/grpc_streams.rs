//! Streams, trailers and compression, between a real tonic client and server.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use http::uri::PathAndQuery;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::client::Grpc;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic::{Code, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;
use tower_once::store::MemoryStore;
use tower_once::{Body, OnceBuilder, Payload};

use crate::grpc::{call, channel, refusal};
use crate::support::{PATIENCE, Runs, listen, once};

const PATH: &str = "/test.Echo/Talk";

/// Serves a two-way stream that echoes each number. A negative one ends it with that status.
async fn start(once: OnceBuilder<MemoryStore>) -> (Grpc<Channel>, Runs) {
    let ((listener, address), runs) = (listen().await, Runs::default());
    let counter = runs.clone();
    let echo = service_fn(move |request: tonic::Request<Streaming<i32>>| {
        counter.add();
        let replies = request.into_inner().map(|number| match number? {
            number @ 0.. => Ok(number),
            code => Err(Status::with_details(Code::from(-code), "stopped", "details".into())),
        });
        async { Ok::<_, Status>(Response::new(replies)) }
    });
    let service = service_fn(move |request: http::Request<Body<tonic::body::Body>>| {
        let echo = echo.clone();
        async move {
            let grpc = tonic::server::Grpc::new(ProstCodec::<i32, i32>::default());
            let mut grpc = grpc.accept_compressed(Gzip).send_compressed(Gzip);
            Ok::<_, Infallible>(grpc.streaming(echo, request).await)
        }
    });
    let server = Server::builder().layer(once.build().unwrap());
    tokio::spawn(server.serve_with_incoming(service, TcpIncoming::from(listener)));
    (Grpc::new(channel(address)), runs)
}

async fn open(
    client: &Grpc<Channel>,
    numbers: impl Stream<Item = i32> + Send + 'static,
    key: Option<&str>,
) -> Result<Response<Streaming<i32>>, Status> {
    let (mut client, path) = (client.clone(), PathAndQuery::from_static(PATH));
    client.ready().await.unwrap();
    let opened = client.streaming(call(numbers, key), path, ProstCodec::default());
    timeout(PATIENCE, opened).await.unwrap()
}

/// Sends everything at once, and returns the replies and the status.
async fn send_all(client: &Grpc<Channel>, numbers: &[i32], key: &str) -> (Vec<i32>, Status) {
    let mut replies = match open(client, stream::iter(numbers.to_vec()), Some(key)).await {
        Ok(response) => response.into_inner(),
        Err(status) => return (Vec::new(), status),
    };
    let mut received = Vec::new();
    loop {
        match replies.message().await {
            Ok(Some(number)) => received.push(number),
            Ok(None) => {
                assert_eq!(
                    replies.trailers().await.unwrap().unwrap().get("grpc-status").unwrap(),
                    "0"
                );
                return (received, Status::ok(""));
            }
            Err(status) => return (received, status),
        }
    }
}

/// Sends each number only after the reply to the one before.
async fn take_turns(client: &Grpc<Channel>, key: Option<&str>) -> Result<(), Status> {
    let (sender, mut receiver) = mpsc::channel(1);
    let numbers = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    let mut replies = open(client, numbers, key).await?.into_inner();
    for number in 1..=3 {
        sender.send(number).await.unwrap();
        assert_eq!(timeout(PATIENCE, replies.message()).await.unwrap()?, Some(number));
    }
    drop(sender);
    assert_eq!(replies.message().await?, None);
    Ok(())
}

#[tokio::test]
async fn a_keyless_two_way_stream_passes_untouched() {
    let (client, runs) = start(once()).await;
    take_turns(&client, None).await.unwrap();
    take_turns(&client, None).await.unwrap();
    assert_eq!(runs.count(), 2);
}

#[tokio::test]
async fn a_keyed_stream_that_ends_is_compared_and_replayed_whole() {
    let (client, runs) = start(once()).await;
    for _ in 0..2 {
        let (replies, status) = send_all(&client, &[1, 2, 3], "k").await;
        assert_eq!((replies, status.code()), (vec![1, 2, 3], Code::Ok));
    }
    assert_eq!(refusal(&send_all(&client, &[1, 2], "k").await.1).1, Some("key-reused"));
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn a_keyed_stream_that_waits_for_replies_is_soon_told_why() {
    let (client, runs) = start(once().max_stream_pause(Duration::from_millis(200))).await;
    let status = take_turns(&client, Some("k")).await.unwrap_err();
    assert_eq!(refusal(&status), (Code::InvalidArgument, Some("body-unreadable")));
    assert!(status.message().contains("before it waits for a reply"), "{status}");
    assert_eq!(runs.count(), 0);
}

#[tokio::test]
async fn a_skipped_stream_passes_with_its_key() {
    let (client, runs) = start(once().skip(|head| head.uri.path() == PATH)).await;
    take_turns(&client, Some("k")).await.unwrap();
    take_turns(&client, Some("k")).await.unwrap();
    assert_eq!(runs.count(), 2);
}

#[tokio::test]
async fn with_the_payload_ignored_a_keyed_stream_takes_turns_and_is_replayed() {
    let (client, runs) = start(once().payload(Payload::Ignore)).await;
    take_turns(&client, Some("k")).await.unwrap();
    let (replies, status) = send_all(&client, &[9], "k").await;
    assert_eq!((replies, status.code(), runs.count()), (vec![1, 2, 3], Code::Ok, 1));
}

#[tokio::test]
async fn a_status_in_the_trailers_decides_the_outcome() {
    let (client, runs) = start(once()).await;
    let stop = |code: Code| -(code as i32);
    let in_doubt = (Code::Unknown, Some("in-doubt"));
    for (numbers, expected, expected_runs) in [
        (vec![stop(Code::FailedPrecondition)], (Code::FailedPrecondition, None), 1),
        (vec![stop(Code::Aborted)], (Code::Aborted, None), 2),
        (vec![stop(Code::Unavailable)], in_doubt, 1),
        (vec![stop(Code::Internal)], in_doubt, 1),
        (vec![stop(Code::OutOfRange)], in_doubt, 1),
        (vec![stop(Code::ResourceExhausted)], in_doubt, 1),
        (vec![1, stop(Code::Aborted)], in_doubt, 1),
    ] {
        let (before, key) = (runs.count(), format!("{numbers:?}"));
        assert_eq!(send_all(&client, &numbers, &key).await.1.message(), "stopped");
        let (_, retry) = send_all(&client, &numbers, &key).await;
        assert_eq!((refusal(&retry), runs.count() - before), (expected, expected_runs), "{key}");
        if expected != in_doubt {
            assert_eq!((retry.message(), retry.details()), ("stopped", &b"details"[..]));
        }
    }
}

#[tokio::test]
async fn replies_too_large_to_keep_are_sent_once() {
    let (client, runs) = start(once().max_response_body(8)).await;
    assert_eq!(send_all(&client, &[1, 2, 3], "k").await.0, [1, 2, 3]);
    let (_, retry) = send_all(&client, &[1, 2, 3], "k").await;
    assert_eq!((refusal(&retry), runs.count()), ((Code::AlreadyExists, Some("duplicate")), 1));
}

#[tokio::test]
async fn a_compressed_reply_is_replayed_only_to_a_client_that_reads_it() {
    let (plain, runs) = start(once()).await;
    let zipping = plain.clone().accept_compressed(Gzip);
    assert_eq!(send_all(&zipping, &[1, 2], "k").await.0, [1, 2]);
    let replay = open(&zipping, stream::iter([1, 2]), Some("k")).await.unwrap();
    assert_eq!(replay.metadata().get("grpc-encoding").unwrap(), "gzip");
    assert_eq!(send_all(&zipping, &[1, 2], "k").await.0, [1, 2]);
    let (_, status) = send_all(&plain, &[1, 2], "k").await;
    assert_eq!((refusal(&status), runs.count()), ((Code::AlreadyExists, Some("duplicate")), 1));
}

#[tokio::test]
async fn a_retry_must_compress_its_request_as_the_first_did() {
    let (plain, runs) = start(once()).await;
    let zipping = plain.clone().send_compressed(Gzip);
    for _ in 0..2 {
        assert_eq!(send_all(&zipping, &[1], "k").await.0, [1]);
    }
    assert_eq!(refusal(&send_all(&plain, &[1], "k").await.1).1, Some("key-reused"));
    assert_eq!(runs.count(), 1);
}
