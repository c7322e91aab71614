//! The digest of a job's payload. It is stored, so its value can never change.

use std::io::{self, Write};

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::Payload;
use crate::digest::Digest;

/// The digest of a request with this JSON body, which sorts members and keeps every digit.
pub(super) fn digest(payload: &(impl Serialize + ?Sized)) -> serde_json::Result<Option<Digest>> {
    let mut json = Vec::new();
    payload.serialize(&mut Serializer::with_formatter(&mut json, PlainFloats))?;
    let (mut head, ()) = Request::new(()).into_parts();
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(Payload::Canonical.digest(&head, &json.into()))
}

/// Writes floats with no exponent, since releases of `serde_json` differ in how they spell one.
/// Adding zero drops the sign of a negative zero.
struct PlainFloats;

impl Formatter for PlainFloats {
    fn write_f32<W: Write + ?Sized>(&mut self, writer: &mut W, value: f32) -> io::Result<()> {
        write!(writer, "{}", value + 0.0)
    }

    fn write_f64<W: Write + ?Sized>(&mut self, writer: &mut W, value: f64) -> io::Result<()> {
        write!(writer, "{}", value + 0.0)
    }
}
