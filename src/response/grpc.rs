//! The little of gRPC that the layers need.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use sfv::{BareItem, Item, Parser};

pub(super) const STATUS: HeaderName = HeaderName::from_static("grpc-status");

pub(super) const OK: u8 = 0;
pub(super) const UNKNOWN: u8 = 2;
pub(super) const INVALID_ARGUMENT: u8 = 3;
pub(super) const NOT_FOUND: u8 = 5;
pub(super) const ALREADY_EXISTS: u8 = 6;
pub(super) const PERMISSION_DENIED: u8 = 7;
pub(super) const RESOURCE_EXHAUSTED: u8 = 8;
pub(super) const FAILED_PRECONDITION: u8 = 9;
pub(super) const ABORTED: u8 = 10;
pub(super) const OUT_OF_RANGE: u8 = 11;
pub(super) const UNIMPLEMENTED: u8 = 12;
pub(super) const INTERNAL: u8 = 13;
pub(super) const UNAVAILABLE: u8 = 14;
pub(super) const UNAUTHENTICATED: u8 = 16;

/// gRPC-Web counts too.
pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    has_type(headers, b"application/grpc")
}

/// The type of a gRPC call, such as `application/grpc-web+proto`, which its client expects back.
pub(crate) fn content_type(headers: &HeaderMap) -> Option<HeaderValue> {
    is_grpc(headers).then(|| headers.get(CONTENT_TYPE).cloned()).flatten()
}

/// Its trailers travel inside the body.
pub(super) fn is_web(headers: &HeaderMap) -> bool {
    has_type(headers, b"application/grpc-web")
}

/// gRPC-Web in base64.
pub(super) fn is_web_text(headers: &HeaderMap) -> bool {
    has_type(headers, b"application/grpc-web-text")
}

pub(super) fn has_type(headers: &HeaderMap, family: &[u8]) -> bool {
    let value = headers.get(CONTENT_TYPE).map(|value| value.as_bytes()).unwrap_or_default();
    value.split_at_checked(family.len()).is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(family) && matches!(rest, [] | [b'+' | b'-' | b';' | b' ', ..])
    })
}

pub(super) fn status(fields: &HeaderMap) -> Option<u8> {
    fields.get(STATUS)?.to_str().ok()?.parse().ok()
}

/// A gRPC-Web frame starts with a byte of flags and four of length.
const PREFIX: usize = 5;
const IS_TRAILERS: u8 = 0x80;
/// Trailers past this length are not searched for the status.
const MAX_TRAILERS: usize = 64 << 10;

/// Finds the status of a gRPC-Web response, whose trailers are the last frame of its body. It
/// follows the frames as the body passes, and keeps only the trailers.
#[derive(Default)]
pub(super) struct Frames {
    /// In the text form, what is left over from the last whole group of four characters.
    text: Option<Vec<u8>>,
    prefix: Vec<u8>,
    /// The bytes of the current frame that are still to come.
    left: usize,
    trailers: Option<Vec<u8>>,
    pub(super) had_message: bool,
}

impl Frames {
    pub(super) fn new(is_text: bool) -> Self {
        Self { text: is_text.then(Vec::new), ..Self::default() }
    }

    pub(super) fn read(&mut self, chunk: &[u8]) {
        let Some(text) = &mut self.text else { return self.follow(chunk) };
        text.extend(chunk.iter().filter(|byte| !byte.is_ascii_whitespace()));
        let rest = text.split_off(text.len() - text.len() % 4);
        let whole = std::mem::replace(text, rest);
        // A server may pad each piece that it sends.
        for piece in whole.split(|&byte| byte == b'=').filter(|piece| !piece.is_empty()) {
            self.follow(&from_base64(piece).unwrap_or_default());
        }
    }

    fn follow(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && (self.left > 0 || self.trailers.is_none()) {
            let wanted = if self.left > 0 { self.left } else { PREFIX - self.prefix.len() };
            let (part, rest) = bytes.split_at(wanted.min(bytes.len()));
            bytes = rest;
            if self.left > 0 {
                self.left -= part.len();
                if let Some(trailers) = &mut self.trailers {
                    trailers.extend(part.iter().take(MAX_TRAILERS - trailers.len()));
                }
                continue;
            }
            self.prefix.extend(part);
            if let [flags, a, b, c, d] = self.prefix[..] {
                self.prefix.clear();
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                self.trailers = (flags & IS_TRAILERS != 0).then(Vec::new);
                self.had_message |= self.trailers.is_none();
            }
        }
    }

    pub(super) fn status(&self) -> Option<u8> {
        let trailers = self.trailers.as_ref().filter(|_| self.left == 0)?;
        String::from_utf8_lossy(trailers).lines().find_map(|line| {
            let (name, value) = line.split_once(':')?;
            (STATUS == name.trim()).then(|| value.trim().parse().ok())?
        })
    }
}

/// A Structured Field's byte sequence is base64 between colons, with or without its padding.
fn from_base64(text: &[u8]) -> Option<Vec<u8>> {
    match Parser::new(&[b":", text, b":"].concat()).parse::<Item>().ok()?.bare_item {
        BareItem::ByteSequence(bytes) => Some(bytes),
        _ => None,
    }
}
