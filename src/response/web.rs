//! Finding the status of a gRPC-Web response, whose trailers are the last frame of its body.

use sfv::{BareItem, Item, Parser};

use super::grpc;

/// A frame starts with a byte of flags and four of length.
const PREFIX: usize = 5;
const IS_TRAILERS: u8 = 0x80;
/// Trailers past this length are not searched for the status.
const MAX_TRAILERS: usize = 64 << 10;

/// Follows the frames as the body passes, and keeps only the trailers.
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
            (grpc::STATUS == name.trim()).then(|| value.trim().parse().ok())?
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
