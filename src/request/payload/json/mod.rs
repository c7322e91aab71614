//! One spelling for each JSON document, made in a single pass.
//!
//! JSON libraries round numbers and drop repeated names, which would make different requests
//! equal. This scanner keeps both. Its output is compact JSON, except that:
//!
//! - a string is unescaped, and ends with [`STRING_END`];
//! - members are sorted by name, and those of one name keep their order;
//! - a long object is replaced by its hash, so the objects around it never move its bytes again.

mod lexical;
mod object;

use lexical::{number_len, plain_len, unescape};
use object::finish_object;

/// UTF-8 never holds this byte, so nothing inside a string needs an escape.
const STRING_END: u8 = 0xFF;
/// Bounds the recursion. `serde_json` gives up one level sooner.
const MAX_DEPTH: usize = 128;
/// The length of `"":0,`.
const SHORTEST_MEMBER: usize = 5;

/// The canonical form of `body`, or `None` if it is not JSON.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    str::from_utf8(body).ok()?;
    // Room for the most members there can be and for their order, so it is not copied to grow.
    let members = Vec::with_capacity(2 * (body.len() / SHORTEST_MEMBER + 1));
    let mut scanner = Scanner { body, at: 0, out: body.to_vec(), written: 0, run: 0, members };
    scanner.value(0)?;
    if scanner.token().is_some() {
        return None;
    }
    scanner.skip(0);
    scanner.out.truncate(scanner.written);
    Some(scanner.out)
}

/// Edits a copy of the body in place, which works since the output is never longer. The output so
/// far is `out[..written]`, then `out[run..at]`: text that needs no change moves a run at a time.
struct Scanner<'a> {
    body: &'a [u8],
    at: usize,
    out: Vec<u8>,
    written: usize,
    run: usize,
    /// Where in the output each member of the open objects starts.
    members: Vec<u32>,
}

impl Scanner<'_> {
    fn output_len(&self) -> usize {
        self.written + (self.at - self.run)
    }

    /// Ends the run, and leaves the next `len` bytes out of the output.
    #[inline]
    fn skip(&mut self, len: usize) {
        if self.written != self.run && self.run != self.at {
            self.out.copy_within(self.run..self.at, self.written);
        }
        self.written = self.output_len();
        self.at += len;
        self.run = self.at;
    }

    /// Skips whitespace, and gives the next byte without taking it.
    #[inline(always)]
    fn token(&mut self) -> Option<u8> {
        match *self.body.get(self.at)? {
            ..=b' ' => self.token_after_whitespace(),
            byte => Some(byte),
        }
    }

    #[inline(never)]
    fn token_after_whitespace(&mut self) -> Option<u8> {
        let rest = self.body[self.at..].iter();
        self.skip(rest.take_while(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r')).count());
        self.body.get(self.at).copied()
    }

    /// Takes the next token if it is `byte`.
    #[inline(always)]
    fn accept(&mut self, byte: u8) -> bool {
        let found = self.token() == Some(byte);
        if found {
            self.at += 1;
        }
        found
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Option<()> {
        self.accept(byte).then_some(())
    }

    #[inline(always)]
    fn value(&mut self, depth: usize) -> Option<()> {
        match self.token()? {
            b'"' => self.string(),
            b'{' if depth < MAX_DEPTH => self.object(depth + 1),
            b'[' if depth < MAX_DEPTH => self.array(depth + 1),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => number_len(&self.body[self.at..]).map(|len| self.at += len),
        }
    }

    #[inline]
    fn word(&mut self, word: &[u8]) -> Option<()> {
        self.body[self.at..].starts_with(word).then(|| self.at += word.len())
    }

    #[inline(always)]
    fn string(&mut self) -> Option<()> {
        self.expect(b'"')?;
        loop {
            self.at += plain_len(&self.body[self.at..]);
            match self.body.get(self.at)? {
                b'"' => {
                    self.out[self.at] = STRING_END;
                    self.at += 1;
                    return Some(());
                }
                b'\\' => self.escapes()?,
                _ => return None,
            }
        }
    }

    #[inline(never)]
    fn escapes(&mut self) -> Option<()> {
        while let [b'\\', escape @ ..] = &self.body[self.at..] {
            let (character, rest) = unescape(escape)?;
            self.skip(1 + escape.len() - rest.len());
            self.written += character.encode_utf8(&mut self.out[self.written..]).len();
        }
        Some(())
    }

    fn array(&mut self, depth: usize) -> Option<()> {
        self.expect(b'[')?;
        if self.accept(b']') {
            return Some(());
        }
        loop {
            self.value(depth)?;
            if !self.accept(b',') {
                return self.expect(b']');
            }
        }
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        let (start, first) = (self.output_len(), self.members.len());
        self.expect(b'{')?;
        if self.accept(b'}') {
            return Some(());
        }
        loop {
            self.members.push(self.output_len() as u32);
            self.string()?;
            self.expect(b':')?;
            self.value(depth)?;
            if !self.accept(b',') {
                break;
            }
        }
        self.expect(b'}')?;
        self.skip(0);
        self.written =
            finish_object(&mut self.out[..self.written], start, &mut self.members, first);
        self.members.truncate(first);
        Some(())
    }
}
