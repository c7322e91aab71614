//! Comparing a multipart body takes a small multiple of its size, whatever its headers are.

use std::convert::Infallible;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_once::store::MemoryStore;
use tower_once::{Attempt, Body, OnceLayer, Scope};

const DISPOSITION: &str = "Content-Disposition: form-data; name=f";
const WITH_TYPE: &str = "Content-Disposition: form-data; name=f\r\nCONTENT-type: \t Text/Plain";

/// The refusal's code or the start of the record's id, which holds the payload's digest, and the
/// peak over the body's size.
fn submit(headers: &str, content: &str) -> (String, f64) {
    let body = Bytes::from(format!("--X\r\n{headers}\r\n\r\n{content}\r\n--X--\r\n"));
    let handler = service_fn(async |request: Request<Body<Full<Bytes>>>| {
        let id = request.extensions().get::<Attempt>().unwrap().record_id();
        Ok::<_, Infallible>(Response::new(id.to_string()))
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let request = Request::post("/").header("content-type", "multipart/form-data; boundary=X");
    let request = request.body(Full::new(body.clone())).unwrap();
    let mut id = Bytes::new();
    let measured = allocation_counter::measure(|| {
        id = runtime.block_on(async {
            let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
            let response = once.layer(handler).oneshot(request).await.unwrap();
            match response.headers().get("once-code") {
                Some(code) => Bytes::copy_from_slice(code.as_bytes()),
                None => response.collect().await.unwrap().to_bytes().slice(..16),
            }
        });
    });
    (String::from_utf8_lossy(&id).into(), measured.bytes_max as f64 / body.len() as f64)
}

#[test]
fn a_header_of_countless_parameters_is_refused_within_three_times_the_body() {
    for (start, parameter, count, end) in [
        (DISPOSITION, ";a=b", 500_000, ""),
        (WITH_TYPE, ";a=b", 100_000, ""),
        (WITH_TYPE, ";b=;A=", 50_000, ";"),
        (WITH_TYPE, ";a=b", 100_000, ";malformed"),
    ] {
        let (code, ratio) = submit(&format!("{start}{}{end}", parameter.repeat(count)), "x");
        assert_eq!(code, "body-unreadable");
        assert!(ratio < 3.0, "{start:?} {parameter}: {ratio:.2}");
    }
}

/// Records outlive releases, so these ids can never change.
#[test]
fn a_header_of_64_parameters_keeps_its_digest_and_one_more_is_refused() {
    for (start, parameter, count, end, id) in [
        (DISPOSITION, ";a=b", 63, "", "a03d448f79f634f4"),
        (WITH_TYPE, ";a=b", 64, "", "8dd9160e79624862"),
        (WITH_TYPE, ";a=b", 63, ";malformed", "066cfc9b8755517a"),
    ] {
        let headers = format!("{start}{}{end}", parameter.repeat(count));
        assert_eq!(submit(&headers, "x").0, id, "{headers}");
        assert_eq!(submit(&format!("{headers};c=d"), "x").0, "body-unreadable");
    }
}

#[test]
fn content_that_looks_like_such_a_header_keeps_its_digest() {
    let line = format!("Content-Type: a/b{}\r\n", ";a=b".repeat(100));
    let content = format!("{line}content-type:@\n{line} content-type:\ncontent-type:");
    assert_eq!(submit(WITH_TYPE, &content).0, "d5ed86674eaf57de");
}
