//! The digest of a job's payload. It is stored, so its value can never change.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::digest::Digest;
use crate::request::payload;

/// The digest of a request with this JSON body, which sorts members and keeps every digit.
pub(super) fn digest(payload: &(impl Serialize + ?Sized)) -> serde_json::Result<Option<Digest>> {
    let mut json = Vec::new();
    payload.serialize(&mut Serializer::with_formatter(&mut json, PlainFloats))?;
    Ok(Some(payload::json_digest(&json.into())))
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
