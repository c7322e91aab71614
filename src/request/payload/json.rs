//! One spelling for each JSON document, made in a single pass.
//!
//! JSON libraries round numbers and drop repeated names, which would make different requests
//! equal. This scanner keeps both. Its output is compact JSON, except that:
//!
//! - a string is unescaped, and ends with [`STRING_END`];
//! - members are sorted by name, and those of one name keep their order;
//! - a long object is replaced by its hash, so the objects around it never move its bytes again.

use std::cmp::Ordering;

use sha2::{Digest, Sha256};

/// UTF-8 never holds this byte, so nothing inside a string needs an escape.
const STRING_END: u8 = 0xFF;
/// Stands before the hash of a long object.
const HASHED: u8 = b'#';
/// An object whose output is longer than this is replaced by its hash.
const MAX_INLINE_OBJECT: usize = 512;
/// Bounds the recursion. `serde_json` gives up one level sooner.
const MAX_DEPTH: usize = 128;
/// The length of `"":0,`.
const SHORTEST_MEMBER: usize = 5;

/// The canonical form of `body`, or `None` if it is not JSON.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    str::from_utf8(body).ok()?;
    // Both buffers have room for the worst case, so neither is ever copied to grow.
    let mut scanner = Scanner {
        rest: body,
        out: Vec::with_capacity(body.len()),
        members: Vec::with_capacity(2 * (body.len() / SHORTEST_MEMBER + 1)),
    };
    scanner.value(0)?;
    scanner.token().is_none().then_some(scanner.out)
}

struct Scanner<'a> {
    rest: &'a [u8],
    out: Vec<u8>,
    /// Where in `out` each member of the open objects starts.
    members: Vec<u32>,
}

impl Scanner<'_> {
    /// Skips whitespace, and gives the next byte without taking it.
    #[inline]
    fn token(&mut self) -> Option<u8> {
        while let [b' ' | b'\t' | b'\n' | b'\r', rest @ ..] = self.rest {
            self.rest = rest;
        }
        self.rest.first().copied()
    }

    /// Copies the next token to the output if it is `byte`.
    #[inline]
    fn accept(&mut self, byte: u8) -> bool {
        let found = self.token() == Some(byte);
        if found {
            self.rest = &self.rest[1..];
            self.out.push(byte);
        }
        found
    }

    #[inline]
    fn expect(&mut self, byte: u8) -> Option<()> {
        self.accept(byte).then_some(())
    }

    #[inline]
    fn copy(&mut self, len: usize) {
        let (taken, rest) = self.rest.split_at(len);
        self.out.extend_from_slice(taken);
        self.rest = rest;
    }

    #[inline]
    fn value(&mut self, depth: usize) -> Option<()> {
        match self.token()? {
            b'"' => self.string(),
            b'{' if depth < MAX_DEPTH => self.object(depth + 1),
            b'[' if depth < MAX_DEPTH => self.array(depth + 1),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => number_len(self.rest).map(|len| self.copy(len)),
        }
    }

    #[inline]
    fn word(&mut self, word: &[u8]) -> Option<()> {
        self.rest.starts_with(word).then(|| self.copy(word.len()))
    }

    fn string(&mut self) -> Option<()> {
        self.expect(b'"')?;
        loop {
            self.copy(plain_len(self.rest));
            match self.rest {
                [b'"', rest @ ..] => {
                    self.rest = rest;
                    self.out.push(STRING_END);
                    return Some(());
                }
                [b'\\', rest @ ..] => {
                    let (character, rest) = unescape(rest)?;
                    self.rest = rest;
                    self.out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                }
                _ => return None,
            }
        }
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
        let (start, first) = (self.out.len(), self.members.len());
        self.expect(b'{')?;
        if self.accept(b'}') {
            return Some(());
        }
        loop {
            self.members.push(self.out.len() as u32);
            self.string()?;
            self.expect(b':')?;
            self.value(depth)?;
            if !self.accept(b',') {
                break;
            }
        }
        self.expect(b'}')?;
        self.rewrite_object(start, first);
        self.members.truncate(first);
        Some(())
    }

    /// Sorts, and if it is long hashes, the object that runs from `out[start]` to the end. Its
    /// members are `members[first..]`.
    fn rewrite_object(&mut self, start: usize, first: usize) {
        let Self { out, members, .. } = self;
        let len = out.len() - start;
        let in_order = members[first..].is_sorted_by(|&a, &b| compare_names(out, a, b).is_le());
        if len > MAX_INLINE_OBJECT {
            let mut hasher = Sha256::new();
            if in_order {
                hasher.update(&out[start..]);
            } else {
                write_sorted(out, members, first, |piece| hasher.update(piece));
            }
            out.truncate(start);
            out.push(HASHED);
            out.extend_from_slice(&hasher.finalize());
        } else if !in_order {
            let (mut sorted, mut filled) = ([0; MAX_INLINE_OBJECT], 0);
            write_sorted(out, members, first, |piece| {
                sorted[filled..][..piece.len()].copy_from_slice(piece);
                filled += piece.len();
            });
            out[start..].copy_from_slice(&sorted[..len]);
        }
    }
}

/// Writes the object at the end of `out`, whose members are `members[first..]`, in order of name.
fn write_sorted(out: &[u8], members: &mut Vec<u32>, first: usize, mut write: impl FnMut(&[u8])) {
    // The order is worked out in the spare room of `members`, which saves an allocation.
    let count = members.len() - first;
    members.push(out.len() as u32);
    members.extend(0..count as u32);
    let (starts, order) = members[first..].split_at_mut(count + 1);
    order.sort_unstable_by(|&a, &b| {
        compare_names(out, starts[a as usize], starts[b as usize]).then(a.cmp(&b))
    });
    for (position, &index) in order.iter().enumerate() {
        let (start, next) = (starts[index as usize], starts[index as usize + 1]);
        write(&[if position == 0 { b'{' } else { b',' }]);
        write(&out[start as usize..next as usize - 1]);
    }
    write(b"}");
}

/// Compares the names of the members at two offsets, each up to and with its [`STRING_END`].
#[inline]
fn compare_names(out: &[u8], a: u32, b: u32) -> Ordering {
    let mut pairs = out[a as usize + 1..].iter().zip(&out[b as usize + 1..]);
    pairs.find(|&(a, b)| a != b || *a == STRING_END).map_or(Ordering::Equal, |(a, b)| a.cmp(b))
}

/// How many bytes of `text` come before a quote, a backslash or a control character.
#[inline]
fn plain_len(text: &[u8]) -> usize {
    let (words, tail) = text.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let special = bytes_equal(word, b'"') | bytes_equal(word, b'\\') | bytes_below(word, b' ');
        if special != 0 {
            return index * 8 + special.trailing_zeros() as usize / 8;
        }
    }
    words.len() * 8 + tail.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..b' ')).count()
}

/// A mask whose lowest set bit is in the lowest byte of `word` that is below `limit`.
#[inline]
fn bytes_below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(u64::from_le_bytes([limit; 8])) & !word & u64::from_le_bytes([0x80; 8])
}

#[inline]
fn bytes_equal(word: u64, byte: u8) -> u64 {
    bytes_below(word ^ u64::from_le_bytes([byte; 8]), 1)
}

/// The length of the number at the start of `text`.
#[inline]
fn number_len(text: &[u8]) -> Option<usize> {
    let after_digits = |from: usize| {
        let count = text[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    let mut len = usize::from(text.first() == Some(&b'-'));
    len = if text.get(len) == Some(&b'0') { len + 1 } else { after_digits(len)? };
    if text.get(len) == Some(&b'.') {
        len = after_digits(len + 1)?;
    }
    if let Some(b'e' | b'E') = text.get(len) {
        let sign = usize::from(matches!(text.get(len + 1), Some(b'+' | b'-')));
        len = after_digits(len + 1 + sign)?;
    }
    Some(len)
}

/// Reads what follows a backslash. A lone surrogate is no character, and gives `None`.
#[inline]
fn unescape(text: &[u8]) -> Option<(char, &[u8])> {
    let (&letter, rest) = text.split_first()?;
    let character = match letter {
        b'"' | b'\\' | b'/' => char::from(letter),
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        b'u' => {
            let (high, rest) = code_unit(rest)?;
            if let Some(character) = char::from_u32(high.into()) {
                return Some((character, rest));
            }
            let (low, rest) = code_unit(rest.strip_prefix(b"\\u")?)?;
            return Some((char::decode_utf16([high, low]).next()?.ok()?, rest));
        }
        _ => return None,
    };
    Some((character, rest))
}

#[inline]
fn code_unit(text: &[u8]) -> Option<(u16, &[u8])> {
    let (digits, rest) = text.split_first_chunk::<4>()?;
    let mut unit = [0; 2];
    hex::decode_to_slice(digits, &mut unit).ok()?;
    Some((u16::from_be_bytes(unit), rest))
}
