//! Both ways: respelled payloads share a digest, and different ones never do.

mod cases;
mod fuzz;
mod properties;
mod vectors;

use bytes::Bytes;
use http::Request;
use http::request::Parts;

use super::Payload;

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data; boundary=X";

impl Payload {
    fn digest(&self, head: &Parts, body: &Bytes) -> Option<[u8; 32]> {
        self.fingerprint(head, body).unwrap().digest
    }
}

fn head(query: &str, headers: &[(&str, &str)]) -> Parts {
    let mut request = Request::post(format!("/?{query}"));
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    request.body(()).unwrap().into_parts().0
}

fn digest_of(head: &Parts, body: impl AsRef<[u8]>) -> [u8; 32] {
    Payload::Canonical.digest(head, &Bytes::copy_from_slice(body.as_ref())).unwrap()
}

fn digest(content_type: &str, body: impl AsRef<[u8]>) -> [u8; 32] {
    digest_of(&head("", &[("content-type", content_type)]), body)
}

/// A multipart body with the boundary `X`, from each part's disposition parameters and content.
fn multipart(parts: &[(&str, &str)]) -> String {
    let part = |(rest, content): &(&str, &str)| {
        format!("--X\r\nContent-Disposition: form-data; {rest}\r\n\r\n{content}\r\n")
    };
    parts.iter().map(part).collect::<String>() + "--X--\r\n"
}
